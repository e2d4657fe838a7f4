//! What an optimizer remembers, as a tree: `lr`, `settings`, and `state.<path>.<name>` for each
//! parameter that has taken a step.

use std::{fmt, sync::Arc};

use rustc_hash::FxHashMap;
use tch::Kind;

use super::resume::Undo;
use super::widened::is_narrow;
use crate::device::AnyDevice;
use crate::moves::transfer;
use crate::sys::fused::{Method, Rule};
use crate::sys::inspect::{Dims, Facts, inspect};
use crate::tree::{
    Context, LeafRef, Moves, Names, NodeMut, Path, Request, Retag, Visit, VisitMut, Walk,
};
use crate::{Cpu, Elem, Parameters, Result, Tensor, ToDevice};

pub(super) struct State {
    pub lr: Number<f64>,
    /// One for each leaf that is a parameter or could become one, in the model's order.
    pub slots: Vec<Slot>,
    pub settings: Arc<Settings>,
    /// Set while a load is under way.
    pub undo: Option<Undo>,
}

/// What is fixed when an optimizer is built.
pub(super) struct Settings {
    /// Each distinct rule that the groups give. In each, `lr` is a factor.
    pub rules: Vec<Rule>,
    /// The position of each path among the slots.
    pub positions: FxHashMap<String, usize>,
    /// The builder's settings, as a checkpoint holds them.
    pub json: String,
}

pub(super) struct Slot {
    pub path: String,
    pub duty: Duty,
    /// It was a parameter to train when the optimizer was built, so the model must still have it.
    pub is_parameter: bool,
    /// What a load needs to know to make state for it.
    pub form: Form,
    pub history: Option<History>,
}

/// Where a parameter's state belongs, and how it is laid out.
#[derive(Clone)]
pub(super) struct Form {
    pub sizes: Dims,
    /// `None` for row-major order.
    strides: Option<Dims>,
    pub device: AnyDevice,
}

impl Form {
    pub fn of(parameter: LeafRef<'_>) -> Result<Self> {
        let facts = inspect(parameter.tch)?;
        let strides = facts.dense.then(|| facts.strides().into());
        Ok(Self {
            sizes: facts.sizes().into(),
            strides,
            device: parameter.location()?.unwrap_or_default(),
        })
    }

    fn zeros(&self, kind: Kind) -> Result<Tensor> {
        let place = (kind, self.device.into());
        let zeros = match &self.strides {
            Some(strides) => {
                tch::Tensor::f_empty_strided(&*self.sizes, &**strides, place)?.f_zero_()?
            }
            None => tch::Tensor::f_zeros(&*self.sizes, place)?,
        };
        Ok(Tensor::assume(zeros, self.device))
    }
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
    /// For a 16-bit parameter, what rounding took from its `f32` value.
    remainder: Option<Tensor>,
}

/// The dtype of a parameter's state, and whether that has a remainder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Precision {
    pub kind: Kind,
    pub remainder: bool,
}

impl Precision {
    fn for_parameter(kind: Kind) -> Self {
        Self {
            kind: if kind == Kind::Double { kind } else { Kind::Float },
            remainder: is_narrow(kind),
        }
    }
}

impl History {
    /// The state before a first step.
    pub fn new(form: &Form, rule: &Rule, Precision { kind, remainder }: Precision) -> Result<Self> {
        let zeros = |wanted: bool| wanted.then(|| form.zeros(kind)).transpose();
        let adam = rule.method != Method::Sgd;
        Ok(Self {
            step: 0.into(),
            momentum_buffer: zeros(!adam && rule.buffers() > 0)?,
            exp_avg: zeros(adam)?,
            exp_avg_sq: zeros(adam)?,
            remainder: zeros(remainder)?,
        })
    }

    /// State that suits `parameter`, and goes on from the `old` one if there is any.
    pub fn for_parameter(parameter: LeafRef<'_>, rule: &Rule, old: Option<&Self>) -> Result<Self> {
        let new = Self::new(
            &Form::of(parameter)?,
            rule,
            Precision::for_parameter(parameter.tch.f_kind()?),
        )?;
        if let Some(old) = old {
            new.step.set(old.step.get())?;
            for (to, from) in new.buffers().zip(old.buffers()).take(rule.buffers()) {
                to.as_tch().shallow_clone().f_copy_(from.as_tch())?;
            }
        }
        Ok(new)
    }

    pub fn has(&self, Precision { kind, remainder }: Precision) -> bool {
        self.remainder.is_some() == remainder
            && self.buffers().next().is_none_or(|first| first.dtype() == kind)
    }

    pub fn suits(&self, parameter: &Facts<'_>) -> bool {
        parameter.kind().is_ok_and(|kind| self.has(Precision::for_parameter(kind)))
    }

    /// The tensors that are shaped like the parameter: those of the kernel in its order, and then the
    /// remainder.
    pub fn buffers(&self) -> impl Iterator<Item = &Tensor> {
        [&self.momentum_buffer, &self.exp_avg, &self.exp_avg_sq, &self.remainder]
            .into_iter()
            .flatten()
    }

    /// Copies the state of small parameters on the host side by side, so that a step reads it in order.
    pub fn pack_small(mut histories: Vec<Option<Self>>) -> Result<Vec<Option<Self>>> {
        let is_small = |buffer: &Tensor| buffer.numel() <= 1 << 12 && buffer.device().is_cpu();
        if histories.iter().all(Option::is_none) {
            return Ok(histories);
        }
        let small = histories
            .iter_mut()
            .map(|history| history.take_if(|history| history.buffers().all(is_small)));
        let packed: Vec<Option<Self>> = transfer(&Vec::from_iter(small), Request::STAY)?;
        Ok(histories.into_iter().zip(packed).map(|(large, small)| large.or(small)).collect())
    }
}

/// A number that a checkpoint holds as a tensor, and that a move or a cast just copies.
///
/// It stays on the host, so reading it never waits for a GPU, and no cast rounds it.
pub(super) struct Number<T: Elem>(Tensor<(), T, Cpu>);

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl Number<$number> {
            pub fn get(&self) -> $number {
                let mut bytes = [0; 8];
                let read = inspect(self.0.as_tch()).and_then(|facts| facts.bytes()?.copy_to_slice(&mut bytes));
                read.map(|()| <$number>::from_ne_bytes(bytes)).expect("it is a number on the host")
            }

            pub fn set(&self, value: $number) -> Result<()> {
                inspect(self.0.as_tch())?.bytes()?.copy_from_slice(&value.to_ne_bytes())
            }
        }

        impl From<$number> for Number<$number> {
            fn from(value: $number) -> Self {
                Self(Tensor::assume(tch::Tensor::from(value), Cpu.into()))
            }
        }

        impl Retag<Self> for Number<$number> {
            fn retag(source: &Self, _: &Path<'_>, _: Context<'_>) -> Result<Self> {
                Ok(source.get().into())
            }
        }
    )*};
}
numbers!(i64 f64);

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

/// Where the state of the parameter at `path` is. A model that is one parameter adds no name.
pub(super) fn under<'a>(at: &'a Path<'a>, path: &'a str) -> Path<'a> {
    if path.is_empty() { *at } else { at.key(path) }
}

impl State {
    fn walk_slots<M>(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()>
    where
        History: Walk<M>,
    {
        let at = at.key("state");
        self.slots.iter().try_for_each(|slot| slot.history.walk(&under(&at, &slot.path), visit))
    }
}

impl Walk<Names> for State {
    fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
        Walk::<Names>::walk(&self.lr, &at.key("lr"), visit)?;
        if self.undo.as_ref().is_none_or(|undo| undo.file_has_settings) {
            let settings = tch::Tensor::f_from_slice(self.settings.json.as_bytes())?;
            Walk::<Names>::walk(
                &<Tensor>::assume(settings, Cpu.into()),
                &at.key("settings"),
                visit,
            )?;
        }
        self.walk_slots::<Names>(at, visit)
    }

    fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
        visit(at, NodeMut::Growing(self))
    }
}

impl Walk<Moves> for State {
    fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
        self.walk_slots::<Moves>(at, visit)
    }

    fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
        let at = at.key("state");
        let mut slots = self.slots.iter_mut();
        slots.try_for_each(|slot| {
            Walk::<Moves>::walk_mut(&mut slot.history, &under(&at, &slot.path), visit)
        })
    }
}

impl Retag<Self> for State {
    fn retag(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        cx.tally.borrow_mut().has_optimizer = true;
        // No cast reaches the state. The next step gives it the precision that its parameter needs.
        let (at, cx) =
            (at.key("state"), Context { request: &Request { dtype: None, ..*cx.request }, ..cx });
        let retag = |slot @ Slot { path, form, history, .. }: &Slot| {
            let at = under(&at, path);
            let form = Form { device: cx.device(form.device, &at)?, ..form.clone() };
            Ok(Slot {
                path: path.clone(),
                form,
                history: Option::retag(history, &at, cx)?,
                ..*slot
            })
        };
        let slots = source.slots.iter().map(retag).collect::<Result<_>>()?;
        Ok(Self {
            lr: source.lr.get().into(),
            slots,
            settings: Arc::clone(&source.settings),
            undo: None,
        })
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State")
            .field("learning_rate", &self.lr.get())
            .field("parameters", &self.slots.iter().filter(|slot| slot.history.is_some()).count())
            .finish()
    }
}
