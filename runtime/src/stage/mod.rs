//! Stages: sub-modules whose device, dtype and use of memory are chosen apart from their code.

mod conversion;
mod gathered;
mod inputs;
mod recompute;
mod shared;
mod weights;

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

pub(crate) use conversion::Conversion;
pub use inputs::{Inputs, Lend, Replayable};
pub(crate) use weights::announce;

use self::shared::SharedCopies;
use crate::device::Device;
use crate::dtype::Float;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::{Replicate, Rewrite, ToDevice};
use crate::sys::autograd::is_recording;
use crate::tree::{
    Choices, Context, Gather, Moves, Path, Rebuild, Site, Tree, TypeChange, each_tensor, walks,
};

/// A sub-module, such as a transformer's block, that is reached only inside [`run`](Self::run). It adds
/// nothing to paths.
///
/// That is a plain call, until [`recompute_stages`](crate::Parameters::recompute_stages),
/// [`set_stage_arithmetic`](crate::Parameters::set_stage_arithmetic) or a [`Plan`](crate::Plan) gives it
/// something to do.
///
/// ```
/// use typetorch::{nn::Linear, prelude::*};
///
/// let mut blocks = [(); 3].map(|()| Stage::new(Linear::<8, 8, Cpu>::new(Cpu)));
/// blocks.recompute_stages(true)?;
///
/// let mut x = Tensor::<S2<4, 8>, f32, _>::randn(Cpu);
/// for block in &blocks {
///     x = block.run(&x, |block, x| x + block.forward(x).relu().dropout(0.1, true))?;
/// }
/// x.sum().backward();
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// A stage that has something to do refuses a change to an input that was lent with `&`.
#[doc(alias("checkpoint", "CheckpointWrapper"))]
pub struct Stage<M> {
    /// For the length of a call, working copies take the place of its tensors.
    module: RefCell<M>,
    choices: Choices,
}

impl<M> Stage<M> {
    /// A stage that makes a plain call.
    pub fn new(module: M) -> Self {
        Self { module: RefCell::new(module), choices: Choices::default() }
    }

    /// A stage that computes its activations again for the backward pass.
    pub fn recomputed(module: M) -> Self {
        Self { choices: Choices { recompute: true, ..Choices::default() }, ..Self::new(module) }
    }

    /// The module itself.
    pub fn into_inner(self) -> M {
        self.module.into_inner()
    }
}

impl<M: Replayable> Stage<M> {
    /// Calls `forward` with the module and the [`inputs`](Inputs). It may return any tree.
    ///
    /// The backward pass may call it again, so it borrows nothing: give it each tensor as an input, and
    /// `move` any setting into it.
    #[inline]
    pub fn run<X: Inputs, Y: ToDevice>(
        &self,
        inputs: X,
        forward: impl for<'a> Fn(&'a M, <X as Lend<'a>>::Lent) -> Y + Send + Sync + 'static,
    ) -> Result<Y> {
        self.try_run(inputs, move |module, inputs| Ok(forward(module, inputs)))
    }

    /// As [`run`](Self::run), for a call that can fail, such as one that runs stages of its own.
    #[inline]
    pub fn try_run<X: Inputs, Y: ToDevice>(
        &self,
        mut inputs: X,
        forward: impl for<'a> Fn(&'a M, <X as Lend<'a>>::Lent) -> Result<Y> + Send + Sync + 'static,
    ) -> Result<Y> {
        let (Choices { recompute, arithmetic, site, gather }, module) =
            (&self.choices, &self.module);
        let conversion = Conversion::of(&self.choices);
        let fetches = conversion.moves_any(&*module.borrow())?;
        // Autograd would keep fetched weights until the backward pass, so that fetches them again. But what a
        // call leaves in a `&mut` input may need its activations, and those are kept.
        // The same goes for gathered weights that it casts.
        let copies = fetches || gather.is_some() && arithmetic.is_some();
        let recomputes = (*recompute || copies) && is_recording() && !inputs.is_mutable();
        let is_away = site.as_ref().is_some_and(|site| site.device != site.home);
        if !(fetches
            || recomputes
            || is_away
            || gather.is_some()
            || arithmetic.is_some()
            || inputs.must_move(conversion)?)
        {
            site.iter().try_for_each(|site| site.look_ahead(false))?;
            return forward(&module.borrow(), inputs.lend());
        }
        let pass = Pass {
            conversion,
            site: site.clone(),
            gather: gather.clone(),
            fetches,
            backward: false,
        };
        let mut shared = SharedCopies::default();
        let mut own = inputs.take(conversion, &mut shared)?;
        if fetches && is_recording() && !recomputes && (trains(&*module.borrow())? || trains(&own)?)
        {
            let message = "the stage's weights rest elsewhere, and with a `&mut` input its device would keep \
                           them until the backward pass: call it under `no_grad`, or return the new state";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let result = match recomputes {
            true => recompute::run::<_, X, _>(pass, module, &own, forward),
            false => call::<_, X, _>(&pass, module, &mut own, &forward),
        };
        let written = if shared.is_empty() { Ok(()) } else { shared.write_back(&mut own) };
        inputs.give_back(own);
        result.and_then(|result| written.map(|()| result))
    }
}

/// Whether any tensor of `value` takes a gradient.
fn trains(value: &impl Tree<Moves>) -> Result<bool> {
    let mut found = false;
    each_tensor(value, |_, leaf| {
        found |= leaf.tch.defined() && leaf.tch.requires_grad();
        Ok(())
    })?;
    Ok(found)
}

/// What a stage has to do for one run of its closure.
struct Pass {
    conversion: Conversion,
    site: Option<Site>,
    gather: Option<Arc<dyn Gather>>,
    /// Some of its weights are not on the device that it runs on.
    fetches: bool,
    /// It is the second run, for the backward pass.
    backward: bool,
}

/// One pass, with all its weights at hand.
fn call<M: Replayable, X: Inputs, Y: ToDevice>(
    pass: &Pass,
    module: &RefCell<M>,
    inputs: &mut X::Own,
    forward: &impl for<'a> Fn(&'a M, <X as Lend<'a>>::Lent) -> Result<Y>,
) -> Result<Y> {
    let call = |inputs: &mut X::Own| call_converted::<M, X, Y>(pass, module, inputs, forward);
    match &pass.gather {
        Some(gather) => gathered::run(&**gather, module, inputs, call),
        None => call(inputs),
    }
}

/// One pass, with working copies of the weights and the inputs that it converts.
fn call_converted<M: Replayable, X: Inputs, Y: ToDevice>(
    pass: &Pass,
    module: &RefCell<M>,
    inputs: &mut X::Own,
    forward: &impl for<'a> Fn(&'a M, <X as Lend<'a>>::Lent) -> Result<Y>,
) -> Result<Y> {
    let checked = |inputs: &mut X::Own| {
        pass.site.iter().try_for_each(|site| site.look_ahead(pass.backward))?;
        let before = inputs::fingerprint::<X>(inputs)?;
        let result = forward(&module.borrow(), X::lend_own(inputs))?;
        inputs::expect_unchanged::<X>(inputs, before).map(|()| result)
    };
    if pass.conversion.is_none() {
        return checked(inputs);
    }
    let (mut converted, of_inputs) = pass.conversion.of_activations(inputs)?;
    let outcome = match pass.fetches || pass.conversion.to.is_some() {
        true => weights::lend(module, pass, || checked(&mut converted)),
        false => checked(&mut converted).map(|result| (result, None)),
    };
    *inputs = converted;
    let ((result, of_weights), home) = (outcome?, pass.site.as_ref().map(|site| site.home));
    Ok(pass.conversion.back_to(home, of_inputs.or(of_weights)).of_activations(&result)?.0)
}

impl<W, M: Tree<W>> Tree<W> for Stage<M> {
    walks! {
        |self, at, visit|
        {
            Tree::<W>::walk(&self.choices, at, visit)?;
            self.module.borrow().walk(&at.in_stage(), visit)
        },
        {
            Tree::<W>::walk_mut(&mut self.choices, at, visit)?;
            self.module.get_mut().walk_mut(&at.in_stage(), visit)
        }
    }
}

impl<A, B: Rebuild<A>> Rebuild<Stage<A>> for Stage<B> {
    const CHANGE: TypeChange = B::CHANGE;

    fn rebuild(source: &Stage<A>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        let choices = Choices::rebuild(&source.choices, at, cx)?;
        let module = B::rebuild(&source.module.borrow(), &at.in_stage(), cx)?;
        Ok(Self { module: RefCell::new(module), choices })
    }
}

impl<M: ToDevice> ToDevice for Stage<M> {
    type On<D: Device> = Stage<M::On<D>>;
    type As<T: Float> = Stage<M::As<T>>;
    type DeviceList<Rest> = M::DeviceList<Rest>;
}

impl<M: ToDevice> Replicate for Stage<M> {}

impl<R, A: Rewrite<R, B>, B> Rewrite<R, Stage<B>> for Stage<A> {
    type Out = Stage<A::Out>;
}

impl<M> From<M> for Stage<M> {
    fn from(module: M) -> Self {
        Self::new(module)
    }
}

impl<M: fmt::Debug> fmt::Debug for Stage<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stage").field(&*self.module.borrow()).field(&self.choices).finish()
    }
}
