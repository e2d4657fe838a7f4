//! Writes new values into tensors that exist already, as a load does.

use rustc_hash::FxHashSet;
use tch::Kind;

use super::host::{self, Cast, Fill, Source};
use super::overlap::{self, View, overlapping_pairs};
use super::ring::Ring;
use super::{Copying, batch, host_values, staged, strided};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::sys::block::Block;
use crate::sys::inspect::inspect;
use crate::sys::{autograd, hollow, stream};
use crate::tree::{Role, ties};

/// Tensors of up to this many bytes are read together with their neighbours in the file.
const SMALL: usize = 8 << 10;

/// How many bytes of them are read at a time: few enough to stay in cache and wake no thread.
const RUN: usize = 96 << 10;

/// A tensor, and its new elements in row-major order.
pub(crate) struct Overwrite<'a> {
    pub tensor: &'a tch::Tensor,
    pub source: Source<'a>,
    /// The dtype of the source's elements.
    pub kind: Kind,
}

/// Overwrites strided tensors in place, so that every tie and view sees the new values.
pub(crate) fn overwrite(writes: &[Overwrite<'_>]) -> Result<()> {
    let mut directions: Vec<((AnyDevice, Cast), Vec<&Overwrite<'_>>)> = Vec::new();
    let mut indirect = Vec::new();
    for write in writes {
        let meta = inspect(write.tensor)?;
        meta.expect_writable()?;
        if meta.hollow {
            hollow::wake(write.tensor)?;
        }
        let key = (meta.device()?, Cast { from: write.kind, to: meta.kind()? });
        match directions.iter_mut().find(|(direction, _)| *direction == key) {
            _ if !meta.contiguous || key.0 == AnyDevice::Mps => indirect.push(write),
            Some((_, direction)) => direction.push(write),
            None => directions.push((key, vec![write])),
        }
    }
    writes.iter().try_for_each(|write| autograd::mark_written(write.tensor))?;
    Ring::run(|ring| {
        directions.into_iter().try_for_each(|((device, cast), direction)| match device.card() {
            Some(card) => upload(ring, &direction, card, cast),
            None => fill_host(&direction, cast),
        })
    })?;
    indirect.into_iter().try_for_each(|write| {
        assign(write.tensor, &write.values()?)?;
        stream::finish(inspect(write.tensor)?.device()?)
    })
}

fn upload(ring: &mut Ring, writes: &[&Overwrite<'_>], card: usize, cast: Cast) -> Result<()> {
    let vector = |write: &&Overwrite<'_>| inspect(write.tensor)?.flat();
    let vectors = writes.iter().map(vector).collect::<Result<_>>()?;
    let sources: Vec<_> = writes.iter().map(|write| write.source).collect();
    staged::upload(ring, &sources, vec![(card, vectors)], cast)
}

fn fill_host(writes: &[&Overwrite<'_>], cast: Cast) -> Result<()> {
    let mut fills = Vec::with_capacity(writes.len());
    for write in writes {
        fills.push(Fill { to: inspect(write.tensor)?.bytes()?, from: write.source });
    }
    if cast.from == cast.to {
        fill_small(&mut fills, cast)?;
    }
    fills.sort_unstable_by_key(|fill| fill.to.address());
    host::fill(&fills, cast).map(drop)
}

/// Carries out and removes the small fills from files, for which a system call each would cost
/// more than a second copy.
fn fill_small(fills: &mut Vec<Fill<'_>>, cast: Cast) -> Result<()> {
    let small =
        |fill: &mut Fill<'_>| fill.to.len() <= SMALL && matches!(fill.from, Source::File { .. });
    let small: Vec<_> = fills.extract_if(.., small).collect();
    let adjacent = |a: &Fill<'_>, b: &Fill<'_>| a.from.meets(a.to.len(), b.from);
    let buffer = Block::heap(RUN)?;
    for mut rest in small.chunk_by(adjacent) {
        while let Some(from) = rest.first().map(|first| first.from) {
            let ends = rest.iter().scan(0, |end, fill| {
                *end += fill.to.len();
                Some(*end)
            });
            let (count, len) =
                (1..).zip(ends).take_while(|&(_, end)| end <= RUN).last().expect("one fits");
            host::fill(&[Fill { to: buffer.bytes().slice(0..len), from }], cast)?;
            host::deal_out(buffer.bytes(), &rest[..count])?;
            rest = &rest[count..];
        }
    }
    Ok(())
}

/// Copies `values`, which have its shape, into `tensor`, unseen by autograd.
pub(crate) fn assign(tensor: &tch::Tensor, values: &tch::Tensor) -> Result<()> {
    inspect(tensor)?.expect_writable()?;
    crate::outline::make_writable(tensor)?;
    let (mut to, from) =
        without_repeats(&tensor.f_detach()?, &crate::outline::readable(values)?.f_detach()?)?;
    strided::copy_into(&mut to, &from)
}

/// [`assign`] for tensors that may overlap. If two would get different values for one element, it
/// writes nothing, and the error has their paths. Each write is a path, a tensor and its values.
pub(crate) fn assign_together(writes: &[(&str, tch::Tensor, tch::Tensor)]) -> Result<()> {
    let values = host_values(writes.iter().map(|(.., values)| values), Copying::IfNeeded)?;
    let mut overwrites = Vec::new();
    for ((_, tensor, _), values) in writes.iter().zip(&values) {
        overwrites.push(Overwrite {
            tensor,
            source: Source::Memory(inspect(values)?.bytes()?),
            kind: values.f_kind()?,
        });
    }
    if let Some(&(a, b)) = contradictions(&overwrites)?.first() {
        let message = format!(
            "it shares elements with `{}`, and they would get different values",
            printable(writes[b].0)
        );
        return Err(Error::new(ErrorKind::Tie, message).at(writes[a].0));
    }
    overwrite(&overwrites)
}

/// Handles for a copy into `to` from a tensor of its shape, which repeat few elements. An axis along
/// which `to` is expanded is cut to one element, since libtorch refuses to write it. Windows that
/// slide alike in both become the run that they cover.
pub(crate) fn without_repeats(
    to: &tch::Tensor,
    from: &tch::Tensor,
) -> Result<(tch::Tensor, tch::Tensor)> {
    let meta = inspect(to)?;
    let mut pair = (to.shallow_clone(), from.shallow_clone());
    for (axis, (&stride, &size)) in (0..).zip(meta.strides().iter().zip(meta.sizes())) {
        if stride == 0 && size > 1 {
            pair = (pair.0.f_narrow(axis, 0, 1)?, pair.1.f_narrow(axis, 0, 1)?);
        }
    }
    if meta.dense || !meta.strided || !inspect(from)?.strided {
        return Ok(pair);
    }
    let mut views = [View::of(&inspect(&pair.0)?, 1), View::of(&inspect(&pair.1)?, 1)];
    if !overlap::merge_windows(&mut views) {
        return Ok(pair);
    }
    let laid =
        |x: &tch::Tensor, view: &View| x.f_as_strided(&*view.sizes, &*view.strides, view.offset);
    Ok((laid(&pair.0, &views[0])?, laid(&pair.1, &views[1])?))
}

/// The writes whose values would not survive, each with one that shares memory with it. That is
/// itself where a tensor repeats its elements.
pub(crate) fn contradictions(writes: &[Overwrite<'_>]) -> Result<Vec<(usize, usize)>> {
    let metas = writes.iter().map(|write| inspect(write.tensor)).collect::<Result<Vec<_>>>()?;
    let groups = ties::storage_groups(metas.iter().map(|meta| meta.memory()).zip(0..), |index| {
        Ok((metas[index], Role::Tensor))
    })?;
    let mut groups: Vec<Vec<_>> =
        groups.iter().map(|group| group.iter().map(|member| member.index).collect()).collect();
    let grouped: FxHashSet<_> = groups.iter().flatten().copied().collect();
    // A tensor that is alone on its storage can still repeat its elements.
    groups.extend(
        (0..writes.len())
            .filter(|index| !metas[*index].dense && !grouped.contains(index))
            .map(|index| vec![index]),
    );
    let mut found = Vec::new();
    for group in groups {
        let views = group.iter().map(|&index| writes[index].view());
        let views = views.collect::<Result<Vec<_>>>()?;
        let repeats = |view: &View| view.is_expanded() || view.is_folded();
        let mut partners: Vec<_> =
            views.iter().zip(&group).map(|(view, &own)| repeats(view).then_some(own)).collect();
        for (a, b) in overlapping_pairs(&views) {
            (partners[a], partners[b]) = (Some(group[b]), Some(group[a]));
        }
        let suspects = group.iter().zip(partners).filter_map(|(&own, other)| Some((own, other?)));
        found.extend(find_clobbered_writes(writes, suspects.collect())?);
    }
    found.sort_unstable();
    Ok(found)
}

/// Tries out writes into one storage on scratch memory, and returns the `suspects` that another write changes.
fn find_clobbered_writes(
    writes: &[Overwrite<'_>],
    suspects: Vec<(usize, usize)>,
) -> Result<Vec<(usize, usize)>> {
    let Some(&(first, _)) = suspects.first() else { return Ok(suspects) };
    let size = inspect(writes[first].tensor)?.storage_bytes;
    // Only the pages that the views touch are ever backed by memory.
    let scratch = tch::Tensor::f_empty([size], (Kind::Uint8, tch::Device::Cpu))?;
    let stand_in = |write: &Overwrite<'_>| -> Result<_> {
        let meta = inspect(write.tensor)?;
        let length = size as usize / meta.kind()?.elt_size_in_bytes();
        let all = inspect(&scratch)?.alias(meta.kind()?, 0, length)?;
        Ok(all.f_as_strided(meta.sizes(), meta.strides(), meta.offset)?)
    };
    for &(index, _) in suspects.iter().rev() {
        assign(&stand_in(&writes[index])?, &writes[index].values()?)?;
    }
    let mut losers = Vec::new();
    for (index, partner) in suspects {
        let (result, values) = (stand_in(&writes[index])?.f_contiguous()?, writes[index].values()?);
        if !same_bits(&result, &values)? {
            losers.push((index, partner));
        }
    }
    Ok(losers)
}

/// Whether two contiguous host tensors have the same bytes.
pub(crate) fn same_bits(a: &tch::Tensor, b: &tch::Tensor) -> Result<bool> {
    Ok(inspect(a)?.flat_bytes()?.f_equal(&inspect(b)?.flat_bytes()?)?)
}

impl Overwrite<'_> {
    fn view(&self) -> Result<View> {
        let meta = inspect(self.tensor)?;
        Ok(View::of(&meta, meta.kind()?.elt_size_in_bytes()))
    }

    /// The new elements, on the host.
    fn values(&self) -> Result<tch::Tensor> {
        let meta = inspect(self.tensor)?;
        batch::read(self.source, meta.sizes(), self.kind, meta.kind()?)
    }
}
