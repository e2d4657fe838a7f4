//! Loops over host memory that the compiler turns into vector code, and three of them for `f32`.

use super::bytes::Bytes;
use crate::error::Result;

/// A pointer that is good for `count` elements.
pub(super) fn start<T>(bytes: Bytes<'_>, count: usize) -> Result<*mut T> {
    let start = bytes.slice(0..count * size_of::<T>()).pointer()?.cast::<T>();
    assert!(start.is_aligned());
    Ok(start)
}

/// Runs `work` for each index, and says whether it was true for any.
#[inline(always)]
pub(super) fn in_vectors(count: usize, work: impl Fn(usize) -> bool) -> bool {
    #[inline(always)]
    fn any(count: usize, work: impl Fn(usize) -> bool) -> bool {
        let mut found = 0;
        for index in 0..count {
            // A mask as wide as an element keeps the loop in vector registers.
            found |= if work(index) { u16::MAX } else { 0 };
        }
        found != 0
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn twice_as_wide(count: usize, work: impl Fn(usize) -> bool) -> bool {
            any(count, work)
        }
        // SAFETY: the processor has the feature.
        return unsafe { twice_as_wide(count, work) };
    }
    any(count, work)
}

pub(super) fn sum_of_squares(values: Bytes<'_>) -> Result<f64> {
    const LANES: usize = 16;
    let count = values.len() / 4;
    let (values, whole) = (start::<f32>(values, count)?, count / LANES * LANES);
    // SAFETY: the pointer is good for `count` elements.
    let square = |index: usize| f64::from(unsafe { values.add(index).read() }).powi(2);
    let mut sums = [0.0; LANES];
    for first in (0..whole).step_by(LANES) {
        sums.iter_mut().enumerate().for_each(|(lane, sum)| *sum += square(first + lane));
    }
    Ok(sums.into_iter().chain((whole..count).map(square)).sum())
}

pub(super) fn scale(values: Bytes<'_>, factor: f32) -> Result<()> {
    let count = values.len() / 4;
    let values = start::<f32>(values, count)?;
    in_vectors(count, move |index| {
        // SAFETY: the pointer is good for `count` elements.
        unsafe { values.add(index).write(values.add(index).read() * factor) };
        false
    });
    Ok(())
}

/// As libtorch does, it starts from the nearer of each value and its end.
pub(super) fn lerp(values: Bytes<'_>, ends: Bytes<'_>, weight: f32) -> Result<()> {
    let count = values.len() / 4;
    let (values, ends) = (start::<f32>(values, count)?, start::<f32>(ends, count)?);
    let is_near = weight.abs() < 0.5;
    let share = if is_near { weight } else { weight - 1.0 };
    // SAFETY: both pointers are good for `count` elements.
    in_vectors(count, move |index| unsafe {
        let (value, end) = (values.add(index).read(), ends.add(index).read());
        values.add(index).write(if is_near { value } else { end } + share * (end - value));
        false
    });
    Ok(())
}
