//! The steps of every move: retag the values, then settle all their leaves as one batch.

use std::cell::RefCell;

use smallvec::SmallVec;

use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{backend, inspect::inspect};
use crate::transfer::{self, Fault};
use crate::tree::{
    Context, Moves, Path, Plain, Request, Retag, Route, Tally, Walk, each_tensor, each_tensor_mut,
};

/// Values that have been retagged, and must not be seen until they are settled.
#[derive(Default)]
pub(crate) struct Staging {
    tally: RefCell<Tally>,
}

/// Carries out `request` on one value.
pub(crate) fn transfer<A, B: Retag<A>>(source: &A, request: Request<'_>) -> Result<B> {
    let mut staging = Staging::default();
    let mut value = staging.retag(source, &Path::ROOT, request)?;
    staging.settle(&mut [&mut value])?;
    Ok(value)
}

impl Staging {
    pub fn retag<A, B: Retag<A>>(
        &mut self,
        source: &A,
        at: &Path<'_>,
        request: Request<'_>,
    ) -> Result<B> {
        if let Route::To(device) | Route::Replace { to: device, .. } = request.route {
            backend::require(device)?;
        }
        let cx = Context { request: &request, tally: &self.tally };
        let value = cx.within(B::CHANGE, |cx| B::retag(source, at, cx))?;
        self.refuse_idle(&request).map_err(|error| error.at(at))?;
        Ok(value)
    }

    /// The plain data of the shard that was just retagged for a gather.
    pub fn take_plain(&mut self) -> Vec<Plain> {
        std::mem::take(&mut self.tally.get_mut().plain)
    }

    /// Fails if the value just retagged has leaves, and `request` reached none of them.
    fn refuse_idle(&mut self, request: &Request<'_>) -> Result<()> {
        let tally = self.tally.get_mut();
        let message = match (request.route, tally.moved.take(), request.dtype, tally.cast.take()) {
            (Route::To(device), Some(false), ..) => format!(
                "nothing would move to {device}, because each tensor's type pins it to another device: \
                 give the struct a parameter `D: Device`, and write `D` in its fields"
            ),
            (Route::Replace { from, to }, Some(false), ..) => format!(
                "nothing would move to {to}, because no tensor that is free to move is on {from}: \
                 `devices()` lists where they are, and a field moves if its device is a parameter `D: Device`"
            ),
            (.., Some(kind), Some(false)) => format!(
                "nothing would become {}, because each float tensor's type pins it to another dtype: \
                 give the struct a parameter `T: Float`, and write `T` in its fields",
                dtype::name(kind)
            ),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Pinned, message))
    }

    /// Transfers the leaves of `values`, which are all that was retagged, in that order.
    pub fn settle(self, values: &mut [&mut dyn Walk<Moves>]) -> Result<()> {
        let Tally { orders, has_optimizer, .. } = self.tally.into_inner();
        let mut leaves = SmallVec::<[_; 4]>::with_capacity(orders.len());
        let mut ranges = SmallVec::<[_; 2]>::new();
        for value in values.iter_mut() {
            let first = leaves.len();
            each_tensor_mut(&mut **value, |_, leaf| {
                leaves.push(leaf.tch);
                Ok(())
            })?;
            ranges.push(first..leaves.len());
        }
        assert_eq!(
            leaves.len(),
            orders.len(),
            "a walk and a retagging of one value met different leaves"
        );
        let outcome = transfer::settle(&mut leaves, &orders, &ranges);
        for leaf in leaves.iter().filter(|_| has_optimizer && outcome.is_ok()) {
            inspect(leaf)?.note().inspect(|note| note.set_independent());
        }
        drop(leaves);
        outcome.map_err(|fault| name_leaves(fault, values))
    }
}

/// Paths are worked out only now, so that a move that succeeds never prints one.
#[cold]
fn name_leaves(Fault { leaves, error }: Fault, values: &[&mut dyn Walk<Moves>]) -> Error {
    let (mut position, mut paths) = (0, Vec::new());
    for value in values {
        // The same walk has just succeeded.
        let _ = each_tensor(&**value, |at, _| {
            paths.extend(leaves.iter().filter(|&&leaf| leaf == position).map(|_| at.to_string()));
            position += 1;
            Ok(())
        });
    }
    match &paths[..] {
        [path] => error.at(path),
        [first, second] => Error::new(error.kind(), format!("`{first}` and `{second}` {error}")),
        _ => error,
    }
}
