//! Operations on many tensors at once, which autograd does not record. On a card each takes a few
//! kernels for each dtype, where a loop would take one for each tensor.

use smallvec::SmallVec;
use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use super::inspect::{inspect, kind_of, scalar_type};
use super::{RawDevice, Status, check, new_tensor};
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

/// The tensors of a list that have one dtype and device, by their positions.
struct Group {
    place: (i8, RawDevice),
    positions: Vec<usize>,
}

impl Group {
    /// Empty tensors are in none.
    fn all(tensors: &[&Tensor]) -> Result<SmallVec<[Self; 2]>> {
        let mut groups = SmallVec::<[Self; 2]>::new();
        for (position, tensor) in tensors.iter().enumerate() {
            let meta = inspect(tensor)?;
            let place = (meta.scalar_type, meta.device);
            match groups.iter_mut().find(|group| group.place == place) {
                _ if meta.elements == 0 => {}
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
    // Every card has its work before the first wait.
    for (positions, norms) in
        Group::all(tensors)?.into_iter().map(start).collect::<Result<Vec<_>>>()?
    {
        let norms = Vec::<f64>::try_from(norms.f_to(tch::Device::Cpu)?)?;
        positions.into_iter().zip(norms).for_each(|(position, norm)| all[position] = norm);
    }
    Ok(all)
}

/// Multiplies each of `tensors` by `factor`, in place.
pub(crate) fn scale(tensors: &[&Tensor], factor: f64) -> Result<()> {
    Group::all(tensors)?.iter().try_for_each(|group| {
        let list = group.pointers(tensors);
        // SAFETY: the list holds that many live tensors.
        check(unsafe { tt_scale(list.as_ptr(), list.len(), factor) })
    })
}

/// Moves each of `tensors` this share of the way to the one at its position in `ends`.
pub(crate) fn lerp(tensors: &[&Tensor], ends: &[&Tensor], weight: f64) -> Result<()> {
    Group::all(tensors)?.iter().try_for_each(|group| {
        let [list, ends] = [tensors, ends].map(|all| group.pointers(all));
        // SAFETY: both lists hold that many live tensors.
        check(unsafe { tt_lerp(list.as_ptr(), ends.as_ptr(), list.len(), weight) })
    })
}
