//! The steps that will fill some tensors, in the order in which they were asked for.

use std::panic::{self, AssertUnwindSafe};

use rustc_hash::{FxHashMap, FxHashSet};
use tch::{Kind, TchError};

use super::arena::Arena;
use super::skip::skip;
use crate::device::AnyDevice;
use crate::dtype::Number;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::{Id, inspect};
use crate::sys::{generator, storages::storages};

pub(super) const HOST: AnyDevice = AnyDevice::Cpu(0);

/// What a random tensor is drawn from.
#[derive(Clone, Copy)]
pub(crate) enum Distribution {
    Uniform { low: f64, high: f64 },
    Normal { std: f64 },
}

impl Distribution {
    pub(super) fn fill(self, tensor: &mut tch::Tensor) -> Result<tch::Tensor, TchError> {
        match self {
            Self::Uniform { low, high } => tensor.f_uniform_(low, high),
            Self::Normal { std } => tensor.f_normal_(0.0, std),
        }
    }

    /// Whether libtorch accepts it in every dtype. Any other is drawn at once, to fail at once.
    fn is_ordinary(self) -> bool {
        match self {
            Self::Uniform { low, high } => -1e4 <= low && low <= high && high <= 1e4,
            Self::Normal { std } => (0.0..=1e4).contains(&std),
        }
    }
}

type Operator = fn(&tch::Tensor, Number) -> Result<tch::Tensor>;

/// Where a tensor's values come from.
enum Recipe {
    Draw(Distribution),
    /// The last is the position of the operand's step.
    Compute(Operator, tch::Tensor, Number, usize),
}

/// The log's tensors are vectors on the storages of the real ones, and unknown to autograd.
struct Step {
    result: tch::Tensor,
    recipe: Recipe,
    /// If not, a draw only advances the generator.
    is_needed: bool,
}

/// A storage that is yet to be filled.
struct Unfilled {
    step: usize,
    /// How many operators lie between it and a draw.
    depth: usize,
}

#[derive(Default)]
pub(super) struct Log {
    steps: Vec<Step>,
    unfilled: FxHashMap<Id, Unfilled>,
    /// The generator's seed and state at the first step.
    start: Option<(u64, tch::Tensor)>,
    /// One for each depth, so that a result shares no page with operands that are never filled.
    arenas: Vec<Arena>,
    failure: Option<Error>,
}

impl Log {
    /// An unfilled tensor of samples, or `None` if they must be drawn now.
    pub fn draw(&mut self, from: Distribution, sizes: &[i64], kind: Kind) -> Option<tch::Tensor> {
        if !from.is_ordinary() || sizes.iter().any(|&size| size <= 0) {
            return None;
        }
        let seed = generator::seed(HOST).ok()?;
        if self.start.as_ref().is_none_or(|start| start.0 != seed) {
            self.run();
            self.start = Some((seed, generator::state(HOST).ok()?));
        }
        self.add(Recipe::Draw(from), 0, sizes, kind).ok()
    }

    /// An unfilled result of `operator`, or `None` unless `tensor` is all of an unfilled one.
    pub fn compute(
        &mut self,
        operator: Operator,
        tensor: &tch::Tensor,
        number: Number,
    ) -> Option<tch::Tensor> {
        let meta = inspect(tensor).ok()?;
        let &Unfilled { step, depth, .. } = self.unfilled.get(&meta.storage)?;
        let operand = self.steps[step].result.shallow_clone();
        let (all, kind) = (inspect(&operand).ok()?, meta.kind().ok()?);
        let whole = meta.contiguous && (meta.elements, kind) == (all.elements, all.kind().ok()?);
        if !whole || tensor.requires_grad() {
            return None;
        }
        self.add(Recipe::Compute(operator, operand, number, step), depth + 1, meta.sizes(), kind)
            .ok()
    }

    fn add(
        &mut self,
        recipe: Recipe,
        depth: usize,
        sizes: &[i64],
        kind: Kind,
    ) -> Result<tch::Tensor> {
        if depth == self.arenas.len() {
            self.arenas.push(Arena::default());
        }
        let tensor = self.arenas[depth].allocate(sizes, kind)?;
        let meta = inspect(&tensor)?;
        let result = meta.flat()?;
        self.unfilled.insert(meta.storage, Unfilled { step: self.steps.len(), depth });
        self.steps.push(Step { result, recipe, is_needed: true });
        Ok(tensor)
    }

    /// Fills the storages that something outside the log holds, but for the `spared` ones. If there are
    /// none, the generator stays where it is. Else it ends where all the steps would leave it.
    pub fn run_needed(&mut self, spared: &FxHashSet<Id>) {
        let mut needed = vec![false; self.steps.len()];
        for (id, &Unfilled { step, .. }) in &self.unfilled {
            let only_here =
                storages(&self.steps[step].result).map(|mut all| all.all(|one| one.users == 1));
            needed[step] = !spared.contains(id) && !only_here.unwrap_or(false);
        }
        if !needed.contains(&true) {
            return;
        }
        for (position, step) in self.steps.iter_mut().enumerate().rev() {
            step.is_needed = needed[position];
            if let (&Recipe::Compute(.., operand), true) = (&step.recipe, step.is_needed) {
                needed[operand] = true;
            }
        }
        self.run();
    }

    pub fn run_if_any_of(&mut self, storages: &[Id]) {
        if storages.iter().any(|storage| self.unfilled.contains_key(storage)) {
            self.run();
        }
    }

    /// Carries out every step. It never panics: a failure is kept for the end of the constructor.
    pub fn run(&mut self) {
        let Some((seed, state)) = self.start.take() else { return };
        let steps = std::mem::take(&mut self.steps);
        self.unfilled.clear();
        let run = || {
            if generator::seed(HOST)? == seed {
                return steps.into_iter().try_for_each(Step::run);
            }
            // The generator has been seeded anew, and these draws belong before that.
            let reseeded = generator::state(HOST)?;
            generator::set_state(HOST, &state)?;
            let ran = steps.into_iter().try_for_each(Step::run);
            generator::set_state(HOST, &reseeded).and(ran)
        };
        let panicked = |_| Err(Error::new(ErrorKind::Torch, "a random tensor could not be filled"));
        if let Err(error) = panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked) {
            self.failure.get_or_insert(error);
        }
    }

    pub fn take_failure(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

impl Step {
    fn run(mut self) -> Result<()> {
        match self.recipe {
            Recipe::Draw(distribution) if !self.is_needed => skip(distribution, &self.result)?,
            Recipe::Compute(..) if !self.is_needed => {}
            Recipe::Draw(distribution) => drop(distribution.fill(&mut self.result)?),
            Recipe::Compute(operator, operand, number, _) => {
                self.result.f_copy_(&operator(&operand, number)?)?;
            }
        }
        Ok(())
    }
}
