//! Runs a stage without keeping its activations, and again in the backward pass.
//!
//! The first pass is an ordinary one, whose graph is dropped. One autograd node takes its place. That
//! saves the tensors that the pass began with, and rebuilds the module and the inputs around them.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::{Inputs, Lend, Pass, Replayable, call};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::{ToDevice, copy_in_place};
use crate::sys::autograd::{is_recording, recording};
use crate::sys::{draws::Draws, inspect::inspect, node};
use crate::tree::{Moves, Tree, each_tensor_mut, rebuild_with};

pub(super) fn run<M: Replayable, X: Inputs, Y: ToDevice>(
    pass: Pass,
    module: &RefCell<M>,
    inputs: &X::Own,
    forward: impl for<'a> Fn(&'a M, <X as Lend<'a>>::Lent) -> Result<Y> + Send + 'static,
) -> Result<Y> {
    // The inputs are saved on the stage's own device, so that no device holds those of all.
    let inputs = &mut pass.conversion.without_cast().of_activations(inputs)?.0;
    let mut frame: (M::Erased, <X::Own as Replayable>::Erased) =
        (rebuild_with(&*module.borrow(), None)?, rebuild_with(inputs, None)?);
    let mut start = Tensors::default();
    start.cards.extend(pass.conversion.device.filter(|device| !device.is_cpu()));
    start.take_from(&mut frame.0, true)?;
    start.take_from(&mut frame.1, false)?;
    let before = start.copy_buffers()?;
    let versions = start.all.iter().map(|tensor| Ok(inspect(tensor)?.version));
    let versions = versions.collect::<Result<Vec<_>>>()?;

    let first_pass = || call::<M, X, Y>(&pass, module, inputs, &forward);
    let (draws, result) = Draws::record(&start.cards, first_pass)?;
    let (mut result, mut ends) = (result?, Tensors::default());
    let Tensors { all, places, buffers, .. } = start;
    let tracked = Vec::from_iter(all.iter().map(tch::Tensor::requires_grad));
    if !tracked.contains(&true) {
        return Ok(result);
    }
    ends.take_from(&mut result, false)?;
    let linked = Vec::from_iter(ends.all.iter().map(tch::Tensor::requires_grad));

    // A buffer that the pass has written is saved as it was before.
    let mut saved = Vec::with_capacity(all.len());
    for (((now, before), version), is_buffer) in all.iter().zip(&before).zip(versions).zip(&buffers)
    {
        let is_written = inspect(now)?.version != version;
        if is_written && !is_buffer {
            let message = "a recomputed stage has written a parameter, and would do so twice: make that a \
                           buffer, or write it between steps";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        saved.push(if is_written { before } else { now });
    }
    let (inputs, outputs) = (Vec::from_iter(those(&all, &tracked)), those(&ends.all, &linked));
    let outputs = Vec::from_iter(outputs);
    let was_linked = linked.clone();
    let pass = Pass { backward: true, ..pass };
    let backward = move |mut saved: Vec<tch::Tensor>, gradients: Vec<tch::Tensor>| {
        let keeps_history = is_recording();
        let (sources, mut result) = recording(true, || {
            // The second pass writes copies, so that running statistics are updated once.
            copy_in_place(those(&mut saved, &buffers))?;
            for tensor in those(&mut saved, &tracked) {
                *tensor = match keeps_history {
                    true => tensor.f_alias()?,
                    false => tensor.f_detach()?.f_set_requires_grad(true)?,
                };
            }
            let mut frame: (M, X::Own) = rebuild_with(&frame, None)?;
            put(&mut frame, &saved, &places)?;
            let (module, mut inputs) = (RefCell::new(frame.0), frame.1);
            let second_pass = || call::<M, X, Y>(&pass, &module, &mut inputs, &forward);
            let sources = those(&saved, &tracked).map(tch::Tensor::shallow_clone);
            Ok::<_, Error>((Vec::from_iter(sources), draws.replay(second_pass)??))
        })?;
        let mut again = Tensors::default();
        again.take_from(&mut result, false)?;
        if !again.all.iter().map(tch::Tensor::requires_grad).eq(was_linked.iter().copied()) {
            let message = "a recomputed stage gave other results the second time: it must depend \
                           only on its module and its inputs";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let pairs = those(again.all, &was_linked).zip(gradients).filter(|pair| pair.1.defined());
        node::differentiate(&Vec::from_iter(pairs), &sources)
    };
    let attached = node::attach(inputs, saved, outputs, backward)?;
    those(&mut ends.all, &linked).zip(attached).for_each(|(end, attached)| *end = attached);
    put(&mut result, &ends.all, &ends.places).map(|()| result)
}

/// The `items` whose marks are set.
fn those<T>(items: impl IntoIterator<Item = T>, marks: &[bool]) -> impl Iterator<Item = T> {
    items.into_iter().zip(marks).filter_map(|(item, &mark)| mark.then_some(item))
}

/// The distinct tensors that have been taken out of some values.
#[derive(Default)]
struct Tensors {
    all: Vec<tch::Tensor>,
    /// For each, whether a forward pass may write it.
    buffers: Vec<bool>,
    /// For each leaf, the position of its tensor, unless that is undefined.
    places: Vec<Option<usize>>,
    positions: FxHashMap<usize, usize>,
    cards: Vec<AnyDevice>,
}

impl Tensors {
    /// Leaves undefined tensors in `value`, which may be a module.
    fn take_from(&mut self, value: &mut impl Tree<Moves>, is_module: bool) -> Result<()> {
        each_tensor_mut(value, |at, leaf| {
            let tensor = std::mem::take(leaf.tch);
            let meta = inspect(&tensor)?;
            let place =
                meta.defined().then(|| *self.positions.entry(meta.id).or_insert(self.all.len()));
            self.places.push(place);
            if place == Some(self.all.len()) {
                let is_state = at.in_cell || !meta.is_parameter(leaf.declared.role);
                self.buffers.push(is_module && is_state && !tensor.requires_grad());
                let device = meta.device()?;
                self.cards
                    .extend((!device.is_cpu() && !self.cards.contains(&device)).then_some(device));
                self.all.push(tensor);
            }
            Ok(())
        })
    }

    /// The tensors, with a copy in the place of each buffer.
    fn copy_buffers(&self) -> Result<Vec<tch::Tensor>> {
        let mut copies = Vec::from_iter(self.all.iter().map(tch::Tensor::shallow_clone));
        copy_in_place(those(&mut copies, &self.buffers)).map(|()| copies)
    }
}

/// The reverse of [`Tensors::take_from`].
fn put(value: &mut impl Tree<Moves>, all: &[tch::Tensor], places: &[Option<usize>]) -> Result<()> {
    let mut places = places.iter();
    each_tensor_mut(value, |_, leaf| {
        places.next().copied().flatten().inspect(|&place| *leaf.tch = all[place].shallow_clone());
        Ok(())
    })
}
