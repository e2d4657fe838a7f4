//! Serving: one model's weights, read by many threads.
//!
//! No model is `Sync`, and it may change itself through `&self`. So each thread gets a model of its
//! own, whose weights are further handles on the one set of storages.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;
use crate::moves::{Rejected, copy_in_place, device_uses};
use crate::sys::note::Note;
use crate::sys::read_only::ReadOnly;
use crate::sys::storages::storages;
use crate::tree::{
    Mode, Moves, Rebuild, TensorEntry, Tree, each_mode, follow_ties, replace_tensors, table,
    with_same_tensors,
};

/// A value that derives `ToDevice` and can go to another thread.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be shared between threads",
    note = "it must derive `ToDevice` and be `Send`"
)]
pub trait Shareable: Rebuild<Self> + Send {}

#[diagnostic::do_not_recommend]
impl<M: Rebuild<M> + Send> Shareable for M {}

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
///
/// # Errors
/// A model on MPS cannot be shared, and a write to a shared weight is refused.
pub struct Shared<M>(Arc<Frozen<M>>);

struct Frozen<M> {
    /// Declared first, so that it is dropped before the storages that it protects.
    _read_only: ReadOnly,
    model: Mutex<M>,
    /// For each row of the model's table, its version counter if instances share it; `None` if each copies it.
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
        let template = self.0.model.locked();
        let mut model = with_same_tensors(&*template)?;
        drop(template);

        let rows = table(&model)?;
        for (row, version) in rows.iter().zip(&self.0.weights) {
            if version.is_some_and(|version| row.meta().is_ok_and(|meta| meta.version != version)) {
                let message = "a raw tch call has written this shared weight";
                return Err(Error::new(ErrorKind::Invalid, message).at(&row.path));
            }
        }
        let mut tensors = detached(&rows)?;
        copy_in_place(
            tensors
                .iter_mut()
                .zip(&self.0.weights)
                .filter(|pair| pair.1.is_none())
                .map(|pair| pair.0),
        )?;
        replace_tensors(&mut model, &tensors)?;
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

fn refuse_mps(model: &impl Tree<Moves>) -> Result<()> {
    let Some(used) = device_uses(model)?.into_iter().find(|used| used.device == AnyDevice::Mps)
    else {
        return Ok(());
    };
    let message = "libtorch crashes if several threads use MPS: keep the model on one thread and \
                   send it requests, or share it on the CPU";
    Err(Error::new(ErrorKind::Device, message).at(used.path))
}

/// Cuts `model` off from autograd and from every outside handle, and protects its weights.
fn freeze(model: &mut impl Tree<Moves>) -> Result<(Vec<Option<u32>>, ReadOnly)> {
    each_mode(model, |mode| *mode = Mode::Eval)?;
    let rows = table(model)?;
    let weights: FxHashSet<_> =
        rows.iter().filter(|row| row.parameter && !row.transient).map(|row| row.memory).collect();
    let shared: Vec<_> =
        rows.iter().map(|row| !row.transient && weights.contains(&row.memory)).collect();

    let mut tensors = detached(&rows)?;
    replace_tensors(model, &tensors)?;
    drop(rows);
    let reachable = reachable_from_outside(&table(model)?)?;
    copy_in_place(tensors.iter_mut().zip(reachable).filter(|pair| pair.1).map(|pair| pair.0))?;
    replace_tensors(model, &tensors)?;

    let (mut versions, mut storages) = (Vec::new(), FxHashSet::default());
    for (row, shared) in table(model)?.iter().zip(shared) {
        versions.push(shared.then_some(row.meta()?.version));
        storages.extend(shared.then_some(row.meta()?.storage));
    }
    Ok((versions, ReadOnly::new(Arc::new(storages), READ_ONLY)))
}

/// For each row, a new tensor on the same elements, without history. Ties stay.
fn detached(rows: &[TensorEntry]) -> Result<Vec<tch::Tensor>> {
    let mut tensors =
        rows.iter().map(|row| row.tensor.f_detach()).collect::<Result<Vec<_>, _>>()?;
    follow_ties(rows, &mut tensors);
    for (_, tensor) in rows.iter().zip(&tensors).filter(|(row, _)| row.parameter && row.is_raw()) {
        Note::of(tensor)?.set_frozen();
    }
    Ok(tensors)
}

/// For each of the freshly detached `rows`, whether its storage has a user that is not among them.
fn reachable_from_outside(rows: &[TensorEntry]) -> Result<Vec<bool>> {
    let mut ours = FxHashMap::<_, usize>::default();
    for row in rows.iter().filter(|row| row.tie.is_none()) {
        *ours.entry(row.meta()?.storage).or_default() += 1;
    }
    // The users of a sparse tensor's parts cannot be counted, so it is never trusted.
    let reachable = |row: &TensorEntry| {
        Ok(!row.meta()?.strided
            || storages(&row.tensor)?.any(|storage| storage.users > ours[&storage.id]))
    };
    rows.iter().map(reachable).collect()
}
