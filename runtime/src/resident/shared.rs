//! One model's weights, read by many threads.
//!
//! No model is `Sync`, and it may change itself through `&self`. So each thread gets a model of its
//! own, whose weights are further handles on the one set of storages.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::{Rejected, sites, transfer};
use crate::sys::inspect::{Id, inspect};
use crate::sys::read_only::ReadOnly;
use crate::sys::storages::storages;
use crate::tree::{
    Context, Mode, Moves, NodeMut, Path, Request, Retag, Walk, each_tensor, each_tensor_mut,
};

/// A value that derives `ToDevice` and can go to another thread.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be shared between threads",
    note = "it must derive `ToDevice` and be `Send`"
)]
pub trait Shareable: Retag<Self> + Send {}

#[diagnostic::do_not_recommend]
impl<M: Retag<M> + Send> Shareable for M {}

/// A frozen model from which any thread can take an [`Instance`]. A clone is another handle on it.
///
/// ```
/// use typetorch::prelude::*;
///
/// let weight = Parameter::new(Tensor::<S2<4, 2>, f32, _>::randn(Cpu));
/// let shared = Shared::new(weight)?;
/// std::thread::scope(|scope| {
///     for _ in 0..4 {
///         scope.spawn(|| {
///             let weight = shared.instance().unwrap();
///             Tensor::<S2<1, 4>, f32, _>::randn(Cpu).matmul(&*weight)
///         });
///     }
/// });
/// # Ok::<(), typetorch::Error>(())
/// ```
pub struct Shared<M>(Arc<Frozen<M>>);

struct Frozen<M> {
    /// First, so that it ends while the storages that it names still exist.
    _read_only: ReadOnly,
    model: Mutex<M>,
    /// For each tensor in walking order, its version if instances share it.
    weights: Vec<Option<u32>>,
}

const READ_ONLY: &str = "it is a weight of a `Shared` model, which other threads are reading: \
                         change a copy from `to_device`, and share that";

/// One thread's model. It dereferences to the model, but never mutably.
///
/// Its parameters, and views of them, are the shared ones. Everything else is its own copy: buffers,
/// caches, transient fields and plain data. A write to a shared weight, as through `tied()` or a cell,
/// is refused.
pub struct Instance<M> {
    model: M,
    _shared: Shared<M>,
}

impl<M: Shareable> Shared<M> {
    /// Freezes `model`'s parameters, drops their gradients, and sets its layers to evaluation.
    ///
    /// Nothing is copied, except a tensor that is still reachable from outside the model, such as
    /// through a `tied()` handle or a live loss, so that no later write can reach a running thread.
    /// If that copy fails, the error hands the model back, frozen. A model on MPS is refused as it is.
    pub fn new(mut model: M) -> Result<Self, Rejected<M>> {
        match refuse_mps(&model).and_then(|()| freeze(&mut model)) {
            Ok((weights, _read_only)) => {
                Ok(Self(Arc::new(Frozen { _read_only, model: Mutex::new(model), weights })))
            }
            Err(error) => Err(Rejected::new(model, error)),
        }
    }

    /// A model for one thread or one request, in the state that the model was shared in.
    pub fn instance(&self) -> Result<Instance<M>> {
        let template = self.0.model.lock().unwrap_or_else(PoisonError::into_inner);
        let cx = Context { request: &Request::STAY, tally: &RefCell::default() };
        let mut model = M::retag(&template, &Path::ROOT, cx)?;
        drop(template);

        let mut versions = self.0.weights.iter();
        each_tensor(&model, |_, leaf| match versions.next() {
            Some(&Some(version)) if version != inspect(leaf.tch)?.version => {
                Err(Error::new(ErrorKind::Invalid, "a raw tch call has written this shared weight"))
            }
            _ => Ok(()),
        })?;
        let mut leaves = leaves(&mut model)?;
        detach(&mut leaves)?;
        let state = leaves.into_iter().zip(&self.0.weights).filter(|(_, weight)| weight.is_none());
        copy(state.map(|(leaf, _)| leaf).collect())?;
        Ok(Instance { model, _shared: self.clone() })
    }
}

impl<M> Clone for Shared<M> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<M> Deref for Instance<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.model
    }
}

fn refuse_mps(model: &impl Walk<Moves>) -> Result<()> {
    let Some(site) = sites(model)?.into_iter().find(|site| site.device == AnyDevice::Mps) else {
        return Ok(());
    };
    let message = "libtorch crashes if several threads use MPS: keep the model on one thread and \
                   send it requests, or share it on the CPU";
    Err(Error::new(ErrorKind::Device, message).at(site.path))
}

/// Cuts `model` off from autograd and from every outside handle, and protects its weights.
fn freeze(model: &mut impl Walk<Moves>) -> Result<(Vec<Option<u32>>, ReadOnly)> {
    let (mut memories, mut parameters) = (Vec::new(), FxHashSet::default());
    each_tensor_mut(model, |at, leaf| {
        let facts = inspect(leaf.tch)?;
        let memory =
            (!at.transient).then_some(if facts.strided { facts.storage } else { facts.id });
        if leaf.as_ref().is_parameter()? {
            parameters.extend(memory);
        }
        memories.push(memory);
        Ok(())
    })?;
    model.walk_mut(&Path::ROOT, &mut |_, node| {
        if let NodeMut::Mode(mode) = node {
            *mode = Mode::Eval;
        }
        Ok(())
    })?;

    let mut leaves = leaves(model)?;
    detach(&mut leaves)?;
    copy(reachable_from_outside(leaves)?)?;
    let (mut memories, mut weights, mut storages) =
        (memories.iter(), Vec::new(), FxHashSet::default());
    each_tensor(model, |_, leaf| {
        let facts = inspect(leaf.tch)?;
        let shared = matches!(memories.next(), Some(Some(id)) if parameters.contains(id));
        weights.push(shared.then_some(facts.version));
        storages.extend(shared.then_some(facts.storage));
        Ok(())
    })?;
    Ok((weights, ReadOnly::new(Arc::new(storages), READ_ONLY)))
}

fn leaves(model: &mut impl Walk<Moves>) -> Result<Vec<&mut tch::Tensor>> {
    let mut leaves = Vec::new();
    each_tensor_mut(model, |_, leaf| {
        leaves.push(leaf.tch);
        Ok(())
    })?;
    Ok(leaves)
}

/// Replaces each tensor by a new one on the same elements, without history. Ties stay.
fn detach(leaves: &mut [&mut tch::Tensor]) -> Result<()> {
    // Every address is read before any tensor is dropped, which would free its address for reuse.
    let ids = leaves.iter().map(|leaf| Ok(inspect(leaf)?.id)).collect::<Result<Vec<Id>>>()?;
    let mut detached = FxHashMap::default();
    for (leaf, id) in leaves.iter_mut().zip(ids).filter(|&(_, id)| id != 0) {
        **leaf = match detached.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(leaf.f_detach()?),
        }
        .shallow_clone();
    }
    Ok(())
}

/// Those of the freshly detached `leaves` whose storage has a user that is not among them.
fn reachable_from_outside(leaves: Vec<&mut tch::Tensor>) -> Result<Vec<&mut tch::Tensor>> {
    let mut ours = FxHashMap::<Id, FxHashSet<Id>>::default();
    for leaf in &leaves {
        let facts = inspect(leaf)?;
        ours.entry(facts.storage).or_default().insert(facts.id);
    }
    let mut reachable = Vec::new();
    for leaf in leaves {
        // The users of a sparse tensor's parts cannot be counted, so it is never trusted.
        let strided = inspect(leaf)?.strided;
        if storages(leaf)?.any(|storage| !strided || storage.users > ours[&storage.id].len()) {
            reachable.push(leaf);
        }
    }
    Ok(reachable)
}

/// Replaces the tensors by copies, which keep the ties and overlaps among them.
fn copy(leaves: Vec<&mut tch::Tensor>) -> Result<()> {
    let originals: Vec<_> = leaves.iter().map(|leaf| leaf.shallow_clone()).collect();
    let copies: Vec<tch::Tensor> = transfer(&originals, Request::STAY)?;
    for (leaf, copy) in leaves.into_iter().zip(copies) {
        *leaf = copy;
    }
    Ok(())
}
