//! Moves views that share elements, so that they still do.

use tch::Kind;

use super::leaf::Item;
use super::overlap::{self, View};
use super::overwrite::without_repeats;
use super::strided;
use crate::error::Result;
use crate::sys::{autograd::recording, hollow, inspect::inspect};

/// Views of different dtypes meet at multiples of this many bytes.
const WIDEST: i64 = 16;

/// Overlapping views, and their places in one new buffer.
pub(super) struct OverlapGroup {
    members: Vec<usize>,
    views: Vec<View>,
    /// The buffer's length, in elements of `kind`.
    length: i64,
    kind: Kind,
    /// The part of the old storage that the buffer is a plain copy of, if it is one.
    pub span: Option<tch::Tensor>,
}

impl OverlapGroup {
    pub fn new(items: &[Item<'_>], mut members: Vec<usize>) -> Result<Self> {
        // Activations are written last, and dense ones last of all: autograd credits each element
        // to its last writer. Stored views follow what they are views of.
        members.sort_by_key(|&index| {
            (items[index].view_of.is_some(), items[index].is_activation, items[index].meta.dense)
        });
        let first = &items[members[0]];
        let mut views =
            members.iter().map(|&index| items[index].view()).collect::<Result<Vec<_>>>()?;
        let uniform = members.iter().all(|&index| items[index].meta.kind() == first.meta.kind());
        let squeezed = uniform && overlap::squeeze(&mut views);

        let (kind, unit, step) = if uniform {
            (first.target_kind()?, views[0].width, views[0].width)
        } else {
            (Kind::Uint8, 1, WIDEST)
        };
        let bytes = overlap::span(&views);
        let start = bytes.start / step * step;
        let length = (bytes.end - start + step - 1) / step * step / unit;
        for view in &mut views {
            view.offset = if view.is_empty() { 0 } else { view.offset - start / view.width };
        }
        let plain =
            uniform && !squeezed && members.iter().all(|&index| !items[index].is_activation);
        let span =
            || first.meta.alias(first.meta.kind()?, (start / unit) as usize, length as usize);
        Ok(Self { span: plain.then(span).transpose()?, members, views, length, kind })
    }

    /// The item whose destination holds for all.
    pub fn leader(&self) -> usize {
        self.members[0]
    }

    /// Puts each member's result in `results`. `copied` is the copy of `span`, if there is a span.
    pub fn finish(
        &self,
        items: &[Item<'_>],
        copied: Option<tch::Tensor>,
        results: &mut [Option<tch::Tensor>],
    ) -> Result<()> {
        let buffer = copied.map_or_else(|| self.fill(items), Ok)?;
        for (&index, view) in self.members.iter().zip(&self.views) {
            let item = &items[index];
            results[index] = Some(match item.view_of.and_then(|parent| results[parent].as_ref()) {
                // It passes a gradient if it did before, whatever mode the move is made in.
                Some(parent) => recording(!item.meta.cut_off, || place(parent, view, item))?,
                None if item.is_activation => place(&buffer, view, item)?,
                None => place(&buffer.f_detach()?, view, item)?
                    .f_detach()?
                    .f_set_requires_grad(item.trainable())?,
            });
        }
        Ok(())
    }

    /// Makes the buffer by copying each member to its place.
    fn fill(&self, items: &[Item<'_>]) -> Result<tch::Tensor> {
        let device = items[self.leader()].destination.device.into();
        let buffer = tch::Tensor::f_zeros([self.length], (self.kind, device))?;
        for (&index, view) in self
            .members
            .iter()
            .zip(&self.views)
            .filter(|&(&index, _)| items[index].view_of.is_none())
        {
            let item = &items[index];
            let from = if item.is_activation {
                item.tensor.shallow_clone()
            } else {
                hollow::readable(item.tensor)?.f_detach()?
            };
            let (mut to, from) = without_repeats(&place(&buffer, view, item)?, &from)?;
            strided::copy_into(&mut to, &from)?;
        }
        Ok(buffer)
    }
}

/// The view of `buffer`'s storage that is `item`'s.
fn place(buffer: &tch::Tensor, view: &View, item: &Item<'_>) -> Result<tch::Tensor> {
    let kind = item.target_kind()?;
    let typed = if buffer.f_kind()? == kind {
        buffer.shallow_clone()
    } else {
        buffer.f_view_dtype(kind)?
    };
    Ok(typed.f_as_strided(&view.sizes[..], &view.strides[..], view.offset)?)
}

/// The view of `base` that lies in their common storage as `view` does.
pub(crate) fn view_like(base: &tch::Tensor, view: &tch::Tensor) -> Result<tch::Tensor> {
    let meta = inspect(view)?;
    Ok(recording(!meta.cut_off, || base.f_as_strided(meta.sizes(), meta.strides(), meta.offset))?)
}
