//! Operations on many tensors at once, which autograd does not record. On a card each takes a few
//! kernels for each dtype, where a loop would take one for each tensor. On the host, a call of libtorch
//! takes longer than a small tensor's arithmetic, so those go through [`loops`].

use smallvec::SmallVec;
use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use super::autograd::mark_written;
use super::bytes::Bytes;
use super::inspect::{TensorMeta, inspect, kind_of, scalar_type};
use super::{RawDevice, Status, check, loops, new_tensor};
use crate::error::Result;

type List = *const *const C_tensor;

unsafe extern "C" {
    fn tt_norms(
        tensors: List,
        count: usize,
        order: f64,
        scalar_type: i8,
        out: *mut *mut C_tensor,
    ) -> Status;
    fn tt_scale(tensors: List, count: usize, factor: f64) -> Status;
    fn tt_lerp(tensors: List, ends: List, count: usize, weight: f64) -> Status;
}

/// Up to this many elements libtorch uses one thread. An unoptimised loop is far slower than its kernels.
const SMALL: i64 = if cfg!(optimized) { 1 << 15 } else { 64 };

/// The elements of a small, dense `f32` tensor on the host.
fn small<'a>(meta: &TensorMeta<'a>) -> Option<Bytes<'a>> {
    let fits = meta.elements <= SMALL && meta.dense && meta.device.kind == RawDevice::CPU;
    (fits && meta.scalar_type == scalar_type(Kind::Float)).then(|| meta.bytes().ok())?
}

/// The tensors of a list that have one dtype and device, by their positions.
struct Group {
    place: (i8, RawDevice),
    positions: Vec<usize>,
}

impl Group {
    /// Of the tensors that are not empty, and that `by_itself` does not say it has dealt with.
    fn all(
        tensors: &[&Tensor],
        mut by_itself: impl FnMut(usize, &TensorMeta<'_>) -> Result<bool>,
    ) -> Result<SmallVec<Self, 2>> {
        let mut groups = SmallVec::<Self, 2>::new();
        for (position, tensor) in tensors.iter().enumerate() {
            let meta = inspect(tensor)?;
            let place = (meta.scalar_type, meta.device);
            match groups.iter_mut().find(|group| group.place == place) {
                _ if meta.elements == 0 || by_itself(position, &meta)? => {}
                Some(group) => group.positions.push(position),
                None => groups.push(Self { place, positions: vec![position] }),
            }
        }
        Ok(groups)
    }

    fn pointers(&self, tensors: &[&Tensor]) -> Vec<*const C_tensor> {
        self.positions.iter().map(|&position| tensors[position].as_ptr()).collect()
    }
}

/// The norm of this `order` of each of `tensors`, which are not sparse. It is computed in 32 bits at
/// least, and waits once for each device and dtype.
pub(crate) fn norms(tensors: &[&Tensor], order: f64) -> Result<Vec<f64>> {
    let start = |group: Group| {
        let widens = matches!(kind_of(group.place.0)?, Kind::Half | Kind::BFloat16);
        let kind = if widens && order.is_finite() { scalar_type(Kind::Float) } else { -1 };
        let list = group.pointers(tensors);
        // SAFETY: the list holds that many live tensors, and the bridge writes a new one unless it fails.
        let norms =
            unsafe { new_tensor(|out| tt_norms(list.as_ptr(), list.len(), order, kind, out)) };
        Ok((group.positions, norms?))
    };
    let mut all = vec![0.0; tensors.len()];
    let groups = Group::all(tensors, |position, meta| {
        let Some(values) = small(meta).filter(|_| order == 2.0) else { return Ok(false) };
        all[position] = loops::sum_of_squares(values)?.sqrt();
        Ok(true)
    })?;
    // Every card has its work before the first wait.
    for (positions, norms) in groups.into_iter().map(start).collect::<Result<Vec<_>>>()? {
        let norms = Vec::<f64>::try_from(norms.f_to(tch::Device::Cpu)?)?;
        positions.into_iter().zip(norms).for_each(|(position, norm)| all[position] = norm);
    }
    Ok(all)
}

/// Multiplies each of `tensors` by `factor`, in place.
pub(crate) fn scale(tensors: &[&Tensor], factor: f64) -> Result<()> {
    let groups = Group::all(tensors, |position, meta| {
        let Some(values) = small(meta) else { return Ok(false) };
        mark_written(tensors[position])?;
        loops::scale(values, factor as f32).map(|()| true)
    })?;
    groups.iter().try_for_each(|group| {
        let list = group.pointers(tensors);
        // SAFETY: the list holds that many live tensors.
        check(unsafe { tt_scale(list.as_ptr(), list.len(), factor) })
    })
}

/// Moves each of `tensors` this share of the way to the one at its position in `ends`.
pub(crate) fn lerp(tensors: &[&Tensor], ends: &[&Tensor], weight: f64) -> Result<()> {
    let groups = Group::all(tensors, |position, meta| {
        let end = inspect(ends[position])?;
        let is_alike = (meta.sizes(), meta.strides()) == (end.sizes(), end.strides());
        let Some((values, ends)) = small(meta).zip(small(&end)).filter(|_| is_alike) else {
            return Ok(false);
        };
        mark_written(tensors[position])?;
        loops::lerp(values, ends, weight as f32).map(|()| true)
    })?;
    groups.iter().try_for_each(|group| {
        let [list, ends] = [tensors, ends].map(|all| group.pointers(all));
        // SAFETY: both lists hold that many live tensors.
        check(unsafe { tt_lerp(list.as_ptr(), ends.as_ptr(), list.len(), weight) })
    })
}
