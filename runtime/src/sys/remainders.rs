//! The host's kernels for 16-bit weights: those with remainders, which `optim::widened` describes, and a cast.

use half::f16;
use tch::Kind;

use super::bytes::Bytes;
use super::loops::{in_vectors, start};
use crate::error::Result;

/// Turns each of `remainders` into the `f32` value of its weight, and writes `gradients` to `wide` as `f32`.
pub(crate) fn widen(
    kind: Kind,
    [weights, remainders, gradients, wide]: [Bytes<'_>; 4],
) -> Result<()> {
    let count = weights.len() / 2;
    let (weights, remainders) = (start::<u16>(weights, count)?, start::<f32>(remainders, count)?);
    let (gradients, wide) = (start::<u16>(gradients, count)?, start::<f32>(wide, count)?);
    // SAFETY: each pointer is good for `count` elements.
    each!(kind, count, |i, to_f32, from_f32| unsafe {
        let bits = weights.add(i).read();
        let sum = to_f32(bits) + remainders.add(i).read();
        remainders.add(i).write(if from_f32(sum) == bits { sum } else { to_f32(bits) });
        wide.add(i).write(to_f32(gradients.add(i).read()));
    });
    Ok(())
}

/// The way back: rounds each of `values` to its weight, and leaves what that took from it.
pub(crate) fn narrow(kind: Kind, weights: Bytes<'_>, values: Bytes<'_>) -> Result<()> {
    let count = weights.len() / 2;
    let (weights, values) = (start::<u16>(weights, count)?, start::<f32>(values, count)?);
    // SAFETY: each pointer is good for `count` elements.
    each!(kind, count, |i, to_f32, from_f32| unsafe {
        let value = values.add(i).read();
        weights.add(i).write(from_f32(value));
        values.add(i).write(value - to_f32(from_f32(value)));
    });
    Ok(())
}

/// Rounds `values` of `f32` to `weights` of `bf16`, and in the same pass finds whether any is then infinite.
pub(crate) fn to_bf16(weights: Bytes<'_>, values: Bytes<'_>) -> Result<bool> {
    let count = weights.len() / 2;
    let (weights, values) = (start::<u16>(weights, count)?, start::<f32>(values, count)?);
    // SAFETY: each pointer is good for `count` elements.
    let round = move |i| unsafe {
        let bits = f32_to_bf16(values.add(i).read());
        weights.add(i).write(bits);
        bits << 1 == 0xff00
    };
    Ok(in_vectors(count, round))
}

/// Runs a body for each index, with the conversions of a dtype.
macro_rules! each {
    ($kind:ident, $count:ident, |$i:ident, $to:ident, $from:ident| $body:expr) => {
        match $kind {
            Kind::Half => each!(@ $count, $i, $to = f16_to_f32, $from = f32_to_f16, $body),
            _ => each!(@ $count, $i, $to = bf16_to_f32, $from = f32_to_bf16, $body),
        }
    };
    (@ $count:ident, $i:ident, $to:ident = $widen:ident, $from:ident = $round:ident, $body:expr) => {{
        let ($to, $from) = ($widen, $round);
        in_vectors($count, #[inline(always)] move |$i| {
            $body;
            false
        });
    }};
}
use each;

// `half` converts with branches, which would keep the loops out of vector registers.

#[inline(always)]
fn bf16_to_f32(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn f32_to_bf16(value: f32) -> u16 {
    let to_even = value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1));
    (if value.is_nan() { f32::NAN.to_bits() } else { to_even } >> 16) as u16
}

/// How much greater the bias of an `f32`'s exponent is than that of an `f16`, in its place.
const REBIAS: u32 = (127 - 15) << 23;

#[inline(always)]
fn f16_to_f32(bits: u16) -> f32 {
    let (sign, size) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let subnormal = (size as i32 as f32 * f16::MIN_POSITIVE_SUBNORMAL.to_f32_const()).to_bits();
    let other = (size << 13) + if size >= 0x7c00 { 2 * REBIAS } else { REBIAS };
    f32::from_bits(sign | if size < 0x400 { subnormal } else { other })
}

#[inline(always)]
fn f32_to_f16(value: f32) -> u16 {
    let (sign, size) = (value.to_bits() >> 16 & 0x8000, value.abs().to_bits());
    // Beside 0.5, the last bit of an `f32` has the size of the least `f16`, so the sum rounds to those.
    let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let normal =
        (size.wrapping_sub(REBIAS).wrapping_add(0xfff + (size >> 13 & 1)) >> 13).min(0x7c00);
    let finite = if size < REBIAS + (1 << 23) { subnormal } else { normal };
    (sign | if value.is_nan() { 0x7e00 } else { finite }) as u16
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn the_cast_is_libtorchs_and_finds_an_overflow() -> Result<()> {
        use crate::sys::inspect::inspect;
        for (last, overflows) in [(-3.0e38, false), (-f32::MAX, true)] {
            let values = tch::Tensor::from_slice(&Vec::from_iter(
                (0..99).map(|i| (i as f32).exp().recip()).chain([last]),
            ));
            let weights = tch::Tensor::zeros([100], (Kind::BFloat16, tch::Device::Cpu));
            assert_eq!(
                to_bf16(inspect(&weights)?.bytes()?, inspect(&values)?.bytes()?)?,
                overflows
            );
            assert!(weights.equal(&values.to_kind(Kind::BFloat16)));
        }
        Ok(())
    }

    #[test]
    fn the_conversions_are_those_of_half() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        for bits in 0..=u16::MAX {
            assert!(same(f16_to_f32(bits), f16::from_bits(bits).to_f32()));
            // Each value, and those at and around the ties of both dtypes.
            for low in [0, 1, 0xfff, 0x1000, 0x1001, 0x2000, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000]
            {
                let value = f32::from_bits(u32::from(bits) << 16 | low);
                assert!(same(f16_to_f32(f32_to_f16(value)), f16::from_f32(value).to_f32()));
                assert!(same(bf16_to_f32(f32_to_bf16(value)), bf16::from_f32(value).to_f32()));
            }
        }
    }
}
