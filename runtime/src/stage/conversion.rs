//! Brings values to the device and the dtype that a stage computes in, and its results back.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use tch::Kind;

use super::shared::SharedCopies;
use crate::device::{AnyDevice, Placement};
use crate::dtype;
use crate::error::{ErrorKind, Result};
use crate::moves::ToDevice;
use crate::sys::autograd::with_versions;
use crate::sys::inspect::{TensorMeta, inspect};
use crate::transfer::{Copying, Request, Route, transfer};
use crate::tree::{
    Choices, Context, LeafRef, LeafRequest, LeafType, Moves, Node, Path, Policy, Tree,
};
use crate::tree::{each_tensor_mut, same_device, table, with_same_tensors};

/// It reaches the tensors whose types leave their device, or their float dtype, to run time.
#[derive(Clone, Copy)]
pub struct Conversion {
    pub(super) device: Option<AnyDevice>,
    /// Only floats of this dtype change, if it is given.
    from: Option<Kind>,
    pub(super) to: Option<Kind>,
}

impl Conversion {
    pub(crate) fn of(choices: &Choices) -> Self {
        let device = choices.site.as_ref().map(|site| site.device);
        Self { device, from: None, to: choices.arithmetic }
    }

    /// The way back for results, to the device and the dtype that the caller works in.
    pub(super) fn back_to(self, home: Option<AnyDevice>, kind: Option<Kind>) -> Self {
        Self { device: home, from: self.to, to: kind.filter(|_| self.to.is_some()) }
    }

    pub(super) fn on(self, device: Option<AnyDevice>) -> Self {
        Self { device, ..self }
    }

    pub(super) fn without_cast(self) -> Self {
        Self { to: None, ..self }
    }

    pub(super) fn is_none(self) -> bool {
        self.device.is_none() && self.to.is_none()
    }

    pub(super) fn request(self) -> Request<'static> {
        let route = self.device.map_or(Route::Stay, Route::To);
        Request { route, dtype: self.to, copying: Copying::IfNeeded, lean: true, ..Request::STAY }
    }

    /// The dtype that a tensor of a leaf of this type changes to, if it does.
    pub(crate) fn kind(self, meta: &TensorMeta<'_>, declared: &LeafType) -> Option<Kind> {
        let now =
            meta.kind().ok().filter(|&now| dtype::is_float(now) && declared.kind.is_none())?;
        self.to.filter(|&to| to != now && self.from.is_none_or(|from| from == now))
    }

    /// Whether `leaf` must be copied to be of use on the device.
    pub(super) fn moves(self, leaf: LeafRef<'_>) -> Result<bool> {
        let (Some(device), Placement::Dynamic) = (self.device, leaf.declared.placement) else {
            return Ok(false);
        };
        let is_there = |now| same_device(now, device, leaf.device.is_none());
        Ok(!leaf.location()?.is_none_or(is_there) || inspect(leaf.tch)?.hollow)
    }

    /// Whether that holds for any leaf of `value`.
    pub(super) fn moves_any(self, value: &impl Tree<Moves>) -> Result<bool> {
        let (Some(device), mut found) = (self.device, false) else { return Ok(false) };
        value.walk(&Path::ROOT, &mut |_, node| {
            found |= match node {
                Node::Tensor(leaf) => !found && self.moves(leaf)?,
                Node::Custom { device: Some(now), .. } => now != device,
                _ => false,
            };
            Ok(())
        })?;
        Ok(found)
    }

    /// The converted `value`, and the dtype that the first tensor to be cast had. Nothing waits for a card,
    /// and an overflow is left for a loss scaler to find.
    pub(super) fn of_activations<V: ToDevice>(self, value: &V) -> Result<(V, Option<Kind>)> {
        let mut converted = V::rebuild(value, &Path::ROOT, Context::new(&self, None))?;
        let (mut copies, mut first) = (FxHashMap::<_, tch::Tensor>::default(), None);
        each_tensor_mut(&mut converted, |_, leaf| {
            let meta = inspect(leaf.tch)?;
            if !meta.defined() {
                return Ok(());
            }
            let (kind, now) = (self.kind(&meta, leaf.declared), meta.device()?);
            let device = self.place(now, leaf.declared.placement);
            if kind.is_some() || !same_device(now, device, true) {
                first = first.or(kind.and(meta.kind().ok()));
                let kind = kind.map_or_else(|| meta.kind(), Ok)?;
                let copy = || leaf.tch.f_to_device_(device.into(), kind, false, false);
                *leaf.tch = match copies.entry(meta.id) {
                    Entry::Occupied(tie) => tie.into_mut(),
                    Entry::Vacant(new) => new.insert(with_versions(copy)?),
                }
                .shallow_clone();
            }
            Ok(())
        })?;
        Ok((converted, first))
    }

    /// The same for a value that is written, whose views must go on overlapping.
    pub(super) fn of_cache<V: ToDevice>(self, value: &V, shared: &mut SharedCopies) -> Result<V> {
        let moves = self.moves_any(value)?;
        if !moves && self.to.is_none() {
            return with_same_tensors(value);
        }
        let originals = table::<Moves>(value)?;
        let is_shared = SharedCopies::find(&originals)?;
        let moved = moves.then(|| transfer(value, self.without_cast().request()));
        let moved: V = moved.unwrap_or_else(|| with_same_tensors(value))?;
        let converted = match self.to.map(|_| transfer(&moved, self.on(None).request())) {
            Some(Err(error)) if error.kind() == ErrorKind::Pinned => moved,
            cast => cast.unwrap_or(Ok(moved))?,
        };
        let pairs = originals.iter().zip(table::<Moves>(&converted)?).zip(is_shared);
        pairs.filter(|pair| pair.1).try_for_each(|((own, copy), _)| shared.add(own, &copy))?;
        Ok(converted)
    }

    fn place(self, now: AnyDevice, declared: Placement) -> AnyDevice {
        self.device.filter(|_| declared == Placement::Dynamic).unwrap_or(now)
    }
}

impl Policy for Conversion {
    fn tensor(
        &self,
        leaf: LeafRef<'_>,
        new: &LeafType,
        _: &Path<'_>,
        _: Context<'_>,
    ) -> Result<AnyDevice> {
        Ok(self.place(leaf.device.unwrap_or_default(), new.placement))
    }

    fn device(
        &self,
        now: AnyDevice,
        types: Option<[Placement; 2]>,
        _: &Path<'_>,
        _: Context<'_>,
    ) -> Result<AnyDevice> {
        Ok(self.place(now, types.map_or(Placement::Dynamic, |[_, new]| new)))
    }

    fn custom(&self, _: Option<AnyDevice>, _: &Path<'_>, _: Context<'_>) -> Result<LeafRequest> {
        Ok(LeafRequest { device: self.device, dtype: None, may_share: true })
    }
}
