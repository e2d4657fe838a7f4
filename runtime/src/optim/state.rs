//! What an optimizer remembers, as a tree: `lr`, and `state.<path>.<name>` for each parameter.

use std::{fmt, sync::Arc};

use rustc_hash::FxHashMap;

use crate::sys::fused::{Method, Rule};
use crate::tree::{Context, LeafRef, Moves, Names, Path, Retag, Visit, VisitMut, Walk};
use crate::{Cpu, Elem, Parameters, Result, Tensor, ToDevice};

#[derive(ToDevice, Parameters)]
pub(super) struct State {
    pub lr: Number<f64>,
    #[typetorch(rename = "state")]
    pub slots: Slots,
    #[typetorch(skip)]
    pub settings: Arc<Settings>,
}

/// What is fixed when an optimizer is built.
pub(super) struct Settings {
    /// Each distinct rule that the groups give. In each, `lr` is a factor.
    pub rules: Vec<Rule>,
    /// The position of each path among the slots.
    pub positions: FxHashMap<String, usize>,
}

/// One slot for each leaf that is a parameter or could become one, in the model's order.
pub(super) struct Slots(pub Vec<Slot>);

pub(super) struct Slot {
    pub path: String,
    pub duty: Duty,
    /// `None` unless the duty is to train and the leaf is a float parameter. A raw tensor that
    /// tch froze looks like a buffer, so it gets this with its first gradient.
    pub history: Option<History>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duty {
    /// Update it by the rule at this position.
    Train(usize),
    /// It is a second handle on the slot at this position.
    Tied(usize),
    /// The user left it out.
    Excluded,
}

/// A parameter's state, with PyTorch's names.
#[derive(ToDevice, Parameters)]
pub(super) struct History {
    pub step: Number<i64>,
    momentum_buffer: Option<Tensor>,
    exp_avg: Option<Tensor>,
    exp_avg_sq: Option<Tensor>,
}

impl History {
    /// The state of `parameter` before its first step.
    pub fn new(parameter: LeafRef<'_>, rule: &Rule) -> Result<Self> {
        let device = parameter.location()?.unwrap_or_default();
        let zeros = |wanted: bool| -> Result<_> {
            let zeros = wanted.then(|| parameter.tch.f_zeros_like()).transpose()?;
            Ok(zeros.map(|zeros| Tensor::assume(zeros, device)))
        };
        let adam = rule.method != Method::Sgd;
        Ok(Self {
            step: 0.into(),
            momentum_buffer: zeros(!adam && rule.buffers() > 0)?,
            exp_avg: zeros(adam)?,
            exp_avg_sq: zeros(adam)?,
        })
    }

    /// The tensors that are shaped like the parameter, in the order that the kernels take them.
    pub fn buffers(&self) -> impl Iterator<Item = &Tensor> {
        [&self.momentum_buffer, &self.exp_avg, &self.exp_avg_sq].into_iter().flatten()
    }
}

/// A number that a checkpoint holds as a tensor, and that a move or a cast just copies.
///
/// It stays on the host, so reading it never waits for a GPU, and no cast rounds it.
pub(super) struct Number<T: Elem>(pub Tensor<(), T, Cpu>);

impl<T: Elem> Number<T> {
    pub fn get(&self) -> T {
        self.0.item()
    }
}

impl<T: Elem> From<T> for Number<T> {
    fn from(value: T) -> Self {
        Self(Tensor::assume(tch::Tensor::from(value), Cpu.into()))
    }
}

impl<T: Elem> Walk<Names> for Number<T> {
    fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
        Walk::<Names>::walk(&self.0, at, visit)
    }

    fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
        Walk::<Names>::walk_mut(&mut self.0, at, visit)
    }
}

impl<T: Elem> Walk<Moves> for Number<T> {
    fn walk(&self, _: &Path<'_>, _: &mut Visit<'_>) -> Result<()> {
        Ok(())
    }

    fn walk_mut<'a>(&'a mut self, _: &Path<'_>, _: &mut VisitMut<'a, '_>) -> Result<()> {
        Ok(())
    }
}

impl<T: Elem> Retag<Self> for Number<T> {
    fn retag(source: &Self, _: &Path<'_>, _: Context<'_>) -> Result<Self> {
        Ok(source.get().into())
    }
}

/// Where the state of the parameter at `path` is. A model that is one parameter adds no name.
fn under<'a>(at: &'a Path<'a>, path: &'a str) -> Path<'a> {
    if path.is_empty() { *at } else { at.key(path) }
}

impl<M> Walk<M> for Slots
where
    History: Walk<M>,
{
    fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
        self.0.iter().try_for_each(|slot| slot.history.walk(&under(at, &slot.path), visit))
    }

    fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
        self.0.iter_mut().try_for_each(|slot| slot.history.walk_mut(&under(at, &slot.path), visit))
    }
}

impl Retag<Self> for Slots {
    fn retag(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        let retag = |Slot { path, duty, history }: &Slot| {
            let history = Option::retag(history, &under(at, path), cx)?;
            Ok(Slot { path: path.clone(), duty: *duty, history })
        };
        source.0.iter().map(retag).collect::<Result<_>>().map(Self)
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State")
            .field("learning_rate", &self.lr.get())
            .field("parameters", &self.slots.0.iter().filter(|slot| slot.history.is_some()).count())
            .finish()
    }
}
