//! What an optimizer remembers, as a tree: `lr`, `settings`, and `state.<path>.<name>` for each
//! parameter that has taken a step.

use std::{fmt, sync::Arc};

use rustc_hash::FxHashMap;
use tch::Kind;

use super::widened::is_narrow;
use crate::device::AnyDevice;
use crate::sys::fused::{Hyperparameters, Method};
use crate::sys::hollow::{self, Elsewhere};
use crate::sys::inspect::{Dims, TensorMeta, inspect};
use crate::transfer::{Request, transfer};
use crate::tree::{Context, LeafRef, Moves, Names, NodeMut, Path, Rebuild, Tree, Visit, walks};
use crate::{Cpu, Elem, Parameters, Result, Tensor, ToDevice};

pub(super) struct OptimizerState {
    pub lr: HostScalar<f64>,
    /// One for each leaf that is a parameter or could become one, in the model's order.
    pub slots: Vec<ParamSlot>,
    pub settings: Arc<Settings>,
    /// Set while a load is under way.
    pub undo: Option<Undo>,
    /// It has been loaded, which must be so on all ranks or on none.
    pub is_loaded: bool,
}

/// What a load has changed before it writes.
pub(super) struct Undo {
    /// The position of each slot that was given other state or none, and what it had.
    pub replaced: Vec<(usize, Option<ParamState>)>,
    /// A file of version 0.1 has none, and a load can ignore them.
    pub file_has_settings: bool,
}

/// What is fixed when an optimizer is built.
pub(super) struct Settings {
    /// Each distinct rule that the groups give. In each, `lr` is a factor.
    pub rules: Vec<Hyperparameters>,
    /// The position of each path among the slots.
    pub positions: FxHashMap<String, usize>,
    /// The builder's settings, as a checkpoint holds them.
    pub json: String,
    /// It was built for a part of a model, and so passes over the parameters that it does not know.
    pub for_part: bool,
}

pub(super) struct ParamSlot {
    pub path: String,
    pub treatment: Treatment,
    /// It was a parameter to train when the optimizer was built, so the model must still have it.
    pub is_parameter: bool,
    /// What a load needs to know to make state for it.
    pub layout: StateLayout,
    pub state: Option<ParamState>,
}

/// Where a parameter's state belongs, and how it is laid out.
#[derive(Clone)]
pub(super) struct StateLayout {
    pub sizes: Dims,
    /// `None` for row-major order.
    strides: Option<Dims>,
    pub device: AnyDevice,
    /// The parameter is sharded, and another rank has it and its state.
    pub elsewhere: bool,
}

impl StateLayout {
    pub fn of(parameter: &TensorMeta<'_>, device: AnyDevice) -> Self {
        Self {
            sizes: parameter.sizes().into(),
            strides: parameter.dense.then(|| parameter.strides().into()),
            device,
            elsewhere: parameter.is_elsewhere(),
        }
    }

    pub fn of_leaf(parameter: LeafRef<'_>) -> Result<Self> {
        Ok(Self::of(&inspect(parameter.tch)?, parameter.location()?.unwrap_or_default()))
    }

    fn zeros(&self, kind: Kind) -> Result<Tensor> {
        let place = (kind, self.device.into());
        let zeros = match &self.strides {
            _ if self.elsewhere => hollow::sized(&self.sizes, kind, Arc::new(Elsewhere::RANK))?,
            Some(strides) => {
                tch::Tensor::f_empty_strided(&*self.sizes, &**strides, place)?.f_zero_()?
            }
            None => tch::Tensor::f_zeros(&*self.sizes, place)?,
        };
        Ok(Tensor::assume(zeros, self.device))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Treatment {
    /// Update it by the rule at this position.
    Train(usize),
    /// It is a second handle on the slot at this position.
    Tied(usize),
    /// The user left it out.
    Excluded,
}

/// A parameter's state, with PyTorch's names.
#[derive(ToDevice, Parameters)]
pub(super) struct ParamState {
    pub step: HostScalar<i64>,
    momentum_buffer: Option<Tensor>,
    exp_avg: Option<Tensor>,
    exp_avg_sq: Option<Tensor>,
    /// For a 16-bit parameter, what rounding took from its `f32` value.
    remainder: Option<Tensor>,
    #[typetorch(skip)]
    pub precision: Precision,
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

impl ParamState {
    /// The state before a first step.
    pub fn new(
        layout: &StateLayout,
        rule: &Hyperparameters,
        Precision { kind, remainder }: Precision,
    ) -> Result<Self> {
        let zeros = |wanted: bool| wanted.then(|| layout.zeros(kind)).transpose();
        let adam = rule.method != Method::Sgd;
        Ok(Self {
            step: 0.into(),
            momentum_buffer: zeros(!adam && rule.buffers() > 0)?,
            exp_avg: zeros(adam)?,
            exp_avg_sq: zeros(adam)?,
            remainder: zeros(remainder)?,
            precision: Precision { kind, remainder },
        })
    }

    /// State that suits `parameter`, and goes on from the `old` one if there is any.
    pub fn for_parameter(
        parameter: LeafRef<'_>,
        rule: &Hyperparameters,
        old: Option<&Self>,
    ) -> Result<Self> {
        let new = Self::new(
            &StateLayout::of_leaf(parameter)?,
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

    pub fn suits(&self, parameter: &TensorMeta<'_>) -> bool {
        parameter.kind().is_ok_and(|kind| self.precision == Precision::for_parameter(kind))
    }

    /// The tensors that are shaped like the parameter: those of the kernel in its order, and then the
    /// remainder.
    pub fn buffers(&self) -> impl Iterator<Item = &Tensor> {
        [&self.momentum_buffer, &self.exp_avg, &self.exp_avg_sq, &self.remainder]
            .into_iter()
            .flatten()
    }

    /// Copies the state of small parameters on the host side by side, so that a step reads it in order.
    pub fn pack_small(mut states: Vec<Option<Self>>) -> Result<Vec<Option<Self>>> {
        let is_small = |buffer: &Tensor| buffer.numel() <= 1 << 12 && buffer.device().is_cpu();
        if states.iter().all(Option::is_none) {
            return Ok(states);
        }
        let small =
            states.iter_mut().map(|state| state.take_if(|state| state.buffers().all(is_small)));
        let packed: Vec<Option<Self>> = transfer(&Vec::from_iter(small), Request::STAY)?;
        Ok(states.into_iter().zip(packed).map(|(large, small)| large.or(small)).collect())
    }
}

/// A number that a checkpoint holds as a tensor, and that a move or a cast just copies.
///
/// It stays on the host, so reading it never waits for a GPU, and no cast rounds it.
pub(super) struct HostScalar<T: Elem>(pub Tensor<(), T, Cpu>);

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl HostScalar<$number> {
            pub fn get(&self) -> $number {
                let mut bytes = [0; 8];
                let read = inspect(self.0.as_tch()).and_then(|meta| meta.bytes()?.copy_to_slice(&mut bytes));
                read.map(|()| <$number>::from_ne_bytes(bytes)).expect("it is a number on the host")
            }

            pub fn set(&self, value: $number) -> Result<()> {
                inspect(self.0.as_tch())?.bytes()?.copy_from_slice(&value.to_ne_bytes())
            }
        }

        impl From<$number> for HostScalar<$number> {
            fn from(value: $number) -> Self {
                Self(Tensor::assume(tch::Tensor::from(value), Cpu.into()))
            }
        }

        impl Rebuild<Self> for HostScalar<$number> {
            fn rebuild(source: &Self, _: &Path<'_>, _: Context<'_>) -> Result<Self> {
                Ok(source.get().into())
            }
        }
    )*};
}
numbers!(i64 f64);

impl<T: Elem> Tree<Names> for HostScalar<T> {
    walks! {
        |self, at, visit|
        Tree::<Names>::walk(&self.0, at, visit),
        Tree::<Names>::walk_mut(&mut self.0, at, visit)
    }
}

impl<T: Elem> Tree<Moves> for HostScalar<T> {
    walks! {
        |self, _at, _visit|
        Ok(()),
        Ok(())
    }
}

/// Where the state of the parameter at `path` is. A model that is one parameter adds no name.
pub(super) fn under<'a>(at: &'a Path<'a>, path: &'a str) -> Path<'a> {
    if path.is_empty() { *at } else { at.key(path) }
}

impl OptimizerState {
    /// Visits a hollow step count for each state that another rank has. A file that lacked those would say
    /// that their parameters had taken no step, so a save by this rank alone must fail.
    fn walk_absent(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
        let at = at.key("state");
        let is_absent = |slot: &&ParamSlot| {
            slot.layout.elsewhere
                && matches!(slot.treatment, Treatment::Train(_))
                && self.undo.is_none()
        };
        self.slots.iter().filter(is_absent).try_for_each(|slot| {
            let step = hollow::sized(&[], Kind::Int64, Arc::new(Elsewhere::RANK))?;
            let step = <Tensor>::assume(step, Cpu.into());
            Tree::<Names>::walk(&step, &under(&at, &slot.path).key("step"), visit)
        })
    }

    fn walk_slots<M>(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()>
    where
        ParamState: Tree<M>,
    {
        let at = at.key("state");
        self.slots.iter().try_for_each(|slot| slot.state.walk(&under(&at, &slot.path), visit))
    }
}

impl Tree<Names> for OptimizerState {
    walks! {
        |self, at, visit|
        {
            let at = &at.exact();
            Tree::<Names>::walk(&self.lr, &at.key("lr"), visit)?;
            if self.undo.as_ref().is_none_or(|undo| undo.file_has_settings) {
                let settings = tch::Tensor::f_from_slice(self.settings.json.as_bytes())?;
                Tree::<Names>::walk(
                    &<Tensor>::assume(settings, Cpu.into()),
                    &at.key("settings"),
                    visit,
                )?;
            }
            self.walk_absent(at, visit)?;
            self.walk_slots::<Names>(at, visit)
        },
        visit.node(at, NodeMut::LazyState(self))
    }
}

impl Tree<Moves> for OptimizerState {
    walks! {
        |self, at, visit|
        self.walk_slots::<Moves>(&at.exact(), visit),
        {
            let at = at.key("state");
            let mut slots = self.slots.iter_mut();
            slots.try_for_each(|slot| {
                Tree::<Moves>::walk_mut(&mut slot.state, &under(&at, &slot.path), visit)
            })
        }
    }
}

impl Rebuild<Self> for OptimizerState {
    fn rebuild(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        let (at, cx) = (at.key("state"), Context { in_optimizer: true, ..cx });
        let rebuild = |slot @ ParamSlot { path, layout, state, .. }: &ParamSlot| {
            let at = under(&at, path);
            let cx = Context { state_of: Some(path), ..cx };
            let layout = StateLayout { device: cx.device(layout.device, &at)?, ..layout.clone() };
            Ok(ParamSlot {
                path: path.clone(),
                layout,
                state: Option::rebuild(state, &at, cx)?,
                ..*slot
            })
        };
        let slots = source.slots.iter().map(rebuild).collect::<Result<_>>()?;
        Ok(Self {
            lr: source.lr.get().into(),
            slots,
            settings: Arc::clone(&source.settings),
            undo: None,
            is_loaded: source.is_loaded,
        })
    }
}

impl fmt::Debug for OptimizerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OptimizerState")
            .field("learning_rate", &self.lr.get())
            .field("parameters", &self.slots.iter().filter(|slot| slot.state.is_some()).count())
            .finish()
    }
}
