//! The host's kernels for 16-bit weights with remainders, which `optim::widened` describes.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use tch::Kind;

use super::bytes::Bytes;
use crate::error::Result;

/// So many elements are converted at a time, on the stack.
const BLOCK: usize = 256;

/// Turns each of `remainders` into the `f32` value of its weight, and writes `gradients` to `wide` as `f32`.
pub(crate) fn widen(
    kind: Kind,
    [weights, remainders, gradients, wide]: [Bytes<'_>; 4],
) -> Result<()> {
    let count = weights.len() / 2;
    let (weights, remainders) =
        (Run::<u16>::of(weights, count)?, Run::<f32>::of(remainders, count)?);
    let (gradients, wide) = (Run::<u16>::of(gradients, count)?, Run::<f32>::of(wide, count)?);
    each_block(
        count,
        #[inline(always)]
        |start| {
            let (bits, remainder) = (weights.read(start), remainders.read(start));
            let weight = to_f32(kind, &bits);
            let sum: [f32; BLOCK] = std::array::from_fn(|i| weight[i] + remainder[i]);
            let rounded = from_f32(kind, &sum);
            let value =
                std::array::from_fn(|i| if rounded[i] == bits[i] { sum[i] } else { weight[i] });
            remainders.write(start, &value);
            wide.write(start, &to_f32(kind, &gradients.read(start)));
        },
    );
    Ok(())
}

/// The way back: rounds each of `values` to its weight, and leaves what that took from it.
pub(crate) fn narrow(kind: Kind, weights: Bytes<'_>, values: Bytes<'_>) -> Result<()> {
    let count = weights.len() / 2;
    let (weights, values) = (Run::<u16>::of(weights, count)?, Run::<f32>::of(values, count)?);
    each_block(
        count,
        #[inline(always)]
        |start| {
            let value = values.read(start);
            let bits = from_f32(kind, &value);
            let weight = to_f32(kind, &bits);
            weights.write(start, &bits);
            values.write(start, &std::array::from_fn(|i| value[i] - weight[i]));
        },
    );
    Ok(())
}

#[inline(always)]
fn each_block(count: usize, work: impl Fn(usize)) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn twice_as_wide(count: usize, work: impl Fn(usize)) {
            for block in 0..count.div_ceil(BLOCK) {
                work(block * BLOCK);
            }
        }
        // SAFETY: the processor has the feature.
        return unsafe { twice_as_wide(count, work) };
    }
    (0..count).step_by(BLOCK).for_each(work);
}

#[inline(always)]
fn to_f32(kind: Kind, bits: &[u16; BLOCK]) -> [f32; BLOCK] {
    let mut values = [0.0; BLOCK];
    match kind {
        Kind::Half => bits.reinterpret_cast::<f16>().convert_to_f32_slice(&mut values),
        _ => values
            .iter_mut()
            .zip(bits)
            .for_each(|(x, &bits)| *x = f32::from_bits(u32::from(bits) << 16)),
    }
    values
}

#[inline(always)]
fn from_f32(kind: Kind, values: &[f32; BLOCK]) -> [u16; BLOCK] {
    let mut bits = [0; BLOCK];
    if kind == Kind::Half {
        bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values);
        return bits;
    }
    // `half` rounds with branches, which keep the loop out of vector registers.
    for (bits, value) in bits.iter_mut().zip(values) {
        let to_even = value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1));
        *bits = (if value.is_nan() { f32::NAN.to_bits() } else { to_even } >> 16) as u16;
    }
    bits
}

/// Elements that libtorch also uses, and that are therefore only copied.
struct Run<'a, T>(*mut T, usize, std::marker::PhantomData<Bytes<'a>>);

impl<'a, T: Copy + Default> Run<'a, T> {
    fn of(bytes: Bytes<'a>, count: usize) -> Result<Self> {
        Ok(Self(
            bytes.slice(0..count * size_of::<T>()).pointer()?.cast(),
            count,
            Default::default(),
        ))
    }

    /// The block from `start` on, with zeros past the end.
    #[inline(always)]
    fn read(&self, start: usize) -> [T; BLOCK] {
        let (left, mut block) = (self.1.saturating_sub(start), [T::default(); BLOCK]);
        let from = self.0.wrapping_add(start);
        // SAFETY: only elements below the count are read, and any bits are a `u16` or an `f32`.
        unsafe {
            if left >= BLOCK {
                return from.cast::<[T; BLOCK]>().read_unaligned();
            }
            from.cast::<u8>().copy_to(block.as_mut_ptr().cast(), left * size_of::<T>());
        }
        block
    }

    #[inline(always)]
    fn write(&self, start: usize, block: &[T; BLOCK]) {
        let (left, to) = (self.1.saturating_sub(start), self.0.wrapping_add(start));
        // SAFETY: only elements below the count are written.
        unsafe {
            match left >= BLOCK {
                true => to.cast::<[T; BLOCK]>().write_unaligned(*block),
                false => to.cast::<u8>().copy_from(block.as_ptr().cast(), left * size_of::<T>()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tch::Tensor;

    use super::*;
    use crate::sys::inspect::inspect;

    #[test]
    fn it_rounds_as_libtorch_does() -> Result<()> {
        tch::manual_seed(0);
        let special = [0.0, 1.003_906_3, 1.011_718_8, 65520.0, f32::MAX, f32::NEG_INFINITY, 1e-40];
        let bits = Tensor::randint_low(
            -2_000_000_000,
            2_000_000_000,
            [1000],
            (Kind::Int, tch::Device::Cpu),
        );
        let values = Tensor::cat(&[bits.view_dtype(Kind::Float), Tensor::from_slice(&special)], 0);
        for kind in [Kind::Half, Kind::BFloat16] {
            let (weights, rest) = (values.zeros_like().to_kind(kind), values.copy());
            narrow(kind, inspect(&weights)?.bytes()?, inspect(&rest)?.bytes()?)?;
            assert!(weights.allclose(&values.to_kind(kind), 0.0, 0.0, true));
            assert!(rest.allclose(&(&values - weights.to_kind(Kind::Float)), 0.0, 0.0, true));
        }
        Ok(())
    }
}
