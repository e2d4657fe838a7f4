//! The two steps of every move: rebuild the values, then copy all their leaves as one batch.

use smallvec::SmallVec;

use super::copy::copy_leaves;
use super::leaf::LeafError;
use super::request::{Copying, Request, RequestPolicy, Route, Transfer};
use crate::device::Cpu;
use crate::error::{Error, Result};
use crate::sys::{backend, inspect::inspect};
use crate::tree::{BatchPolicy, Context, Moves, Path, Rebuild, Tree, each_tensor, each_tensor_mut};

/// Carries out `request` on one value.
pub(crate) fn transfer<A, B: Rebuild<A>>(source: &A, request: Request<'_>) -> Result<B> {
    let all = Transfer::default();
    let mut value = all.rebuild(source, request)?;
    all.finish([&mut value as _])?;
    Ok(value)
}

/// The values of `tensors` on the host, in row-major order, as one batch.
pub(crate) fn host_values<'a>(
    tensors: impl IntoIterator<Item = &'a tch::Tensor>,
    copying: Copying,
) -> Result<Vec<tch::Tensor>> {
    let tensors = tensors.into_iter().map(tch::Tensor::f_detach).collect::<Result<Vec<_>, _>>()?;
    let copies: Vec<tch::Tensor> = transfer(&tensors, Request::to(Cpu, copying))?;
    Ok(copies.iter().map(tch::Tensor::f_contiguous).collect::<Result<_, _>>()?)
}

impl Transfer {
    pub fn rebuild<A, B: Rebuild<A>>(&self, source: &A, request: Request<'_>) -> Result<B> {
        self.rebuild_at(source, request, &Path::ROOT, None)
    }

    /// The same for a source that is `at` a path, or of which `batch` keeps some rows.
    pub fn rebuild_at<A, B: Rebuild<A>>(
        &self,
        source: &A,
        request: Request<'_>,
        at: &Path<'_>,
        batch: Option<&dyn BatchPolicy>,
    ) -> Result<B> {
        if let Route::To(device) | Route::Replace { to: device, .. } = request.route {
            backend::require(device)?;
        }
        let policy = RequestPolicy::new(request, self);
        let value = B::rebuild(source, at, Context::new(&policy, batch).within(B::CHANGE))?;
        policy.refuse_no_effect().map_err(|error| error.at(at))?;
        Ok(value)
    }

    /// Copies the tensors of `values`, which are all that were rebuilt, in that order.
    pub fn finish<'v>(
        self,
        values: impl IntoIterator<Item = &'v mut dyn Tree<Moves>>,
    ) -> Result<()> {
        let mut values: SmallVec<_, 2> = values.into_iter().collect();
        let destinations = self.destinations.into_inner();
        let mut leaves = SmallVec::<_, 4>::with_capacity(destinations.len());
        let mut ranges = SmallVec::<_, 2>::new();
        for value in &mut values {
            let first = leaves.len();
            each_tensor_mut(&mut **value, |_, leaf| {
                leaves.push(leaf.tch);
                Ok(())
            })?;
            ranges.push(first..leaves.len());
        }
        assert_eq!(leaves.len(), destinations.len(), "a walk and a rebuild met different leaves");
        let outcome = copy_leaves(&mut leaves, &destinations, &ranges);
        for leaf in leaves.iter().filter(|_| self.has_optimizer.get() && outcome.is_ok()) {
            inspect(leaf)?.note().inspect(|note| note.set_independent());
        }
        drop(leaves);
        outcome.map_err(|error| name_leaves(error, &values))
    }
}

/// Paths are worked out only now, so that a move that succeeds never prints one.
#[cold]
fn name_leaves(LeafError { leaves, error }: LeafError, values: &[&mut dyn Tree<Moves>]) -> Error {
    let (mut position, mut paths) = (0, Vec::new());
    for value in values {
        // The same walk has just succeeded.
        let _ = each_tensor(&**value, |at, _| {
            paths.extend(leaves.iter().filter(|&&leaf| leaf == position).map(|_| at.text()));
            position += 1;
            Ok(())
        });
    }
    match &paths[..] {
        [path] => error.at(path),
        [first, second] => error.reworded(|text| format!("`{first}` and `{second}` {text}")),
        _ => error,
    }
}

/// Carries out each tensor's request, all in one batch. Each is a value of its own, so no results overlap.
pub(crate) fn transfer_each<'a>(
    tensors: impl IntoIterator<Item = (&'a tch::Tensor, Request<'a>)>,
) -> Result<Vec<tch::Tensor>> {
    let all = Transfer::default();
    let copies = tensors.into_iter().map(|(tensor, request)| all.rebuild(tensor, request));
    let mut copies = copies.collect::<Result<Vec<tch::Tensor>>>()?;
    all.finish(copies.iter_mut().map(|copy| copy as _)).map(|()| copies)
}
