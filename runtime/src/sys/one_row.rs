//! A linear layer on one row of input on the host, as in decoding a token.
//!
//! That is bound by the speed of reading the weights. libtorch's BLAS reads them on one thread on some
//! processors, and its 16-bit kernel does not fetch ahead.

use tch::{Kind, Tensor};

use super::inspect::{TensorMeta, inspect};
use super::{autograd, threads};
use crate::error::Result;

/// Smaller weights are left to libtorch, whose result they then have bit for bit.
const LEAST_ELEMENTS: i64 = 1 << 16;

/// How many 32-bit words are multiplied at a time: one cache line.
const LANES: usize = 16;

/// How many bytes ahead the weights are fetched.
const AHEAD: usize = 4096;

/// `x` times the transpose of `weight`, plus `bias`, summed in `f32`. `None` if libtorch must do it.
#[inline]
pub(crate) fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    // An unoptimised build of the loop is far slower than libtorch.
    if !cfg!(optimized) || weight.numel() < LEAST_ELEMENTS as usize {
        return Ok(None);
    }
    product(x, weight, bias)
}

fn product(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    let (input, weights) = (inspect(x)?, inspect(weight)?);
    let (&[rows, width], Some(kernel)) = (weights.sizes(), kernel(weights.kind()?)) else {
        return Ok(None);
    };
    let is_plain = |meta: &TensorMeta<'_>, length| {
        (meta.contiguous && meta.elements == length && meta.scalar_type == weights.scalar_type)
            && meta.device().is_ok_and(|device| device.is_cpu())
    };
    let shift = bias.map(inspect).transpose()?;
    let plain = is_plain(&weights, rows * width)
        && is_plain(&input, width)
        && input.sizes().last() == Some(&width)
        && shift.is_none_or(|shift| is_plain(&shift, rows));
    let (rows, width, kind) = (rows as usize, width as usize, weights.kind()?);
    let row_bytes = width * kind.elt_size_in_bytes();
    let tracked = || [x, weight].into_iter().chain(bias).any(Tensor::requires_grad);
    if !plain || !row_bytes.is_multiple_of(4 * LANES) || autograd::is_recording() && tracked() {
        return Ok(None);
    }

    let factors = in_lane_order(floats(&input)?, kind);
    let mut sums = shift.map_or_else(|| Ok(vec![0.0; rows]), |shift| floats(&shift))?;
    let (all, share) = (weights.bytes()?, rows.div_ceil(tch::get_num_threads().max(1) as usize));
    threads::for_each(
        sums.chunks_mut(share).enumerate().collect(),
        |(part, sums), (): &mut ()| {
            let start = part * share * row_bytes;
            let weights = all.slice(start..start + sums.len() * row_bytes).pointer()?;
            // SAFETY: `weights` has a row of `width` elements for each sum, and `kernel` suits the processor.
            unsafe { kernel(weights, &factors, sums) };
            Ok(())
        },
    )?;

    let mut sizes = super::inspect::Dims::from(input.sizes());
    sizes[input.sizes().len() - 1] = rows as i64;
    let result = Tensor::f_empty(&*sizes, (kind, tch::Device::Cpu))?;
    let bytes: Vec<u8> = match kind {
        Kind::Float => sums.iter().flat_map(|sum| sum.to_ne_bytes()).collect(),
        _ => sums.iter().flat_map(|&sum| half::bf16::from_f32(sum).to_ne_bytes()).collect(),
    };
    inspect(&result)?.bytes()?.copy_from_slice(&bytes)?;
    Ok(Some(result))
}

/// The elements of a dense host tensor of `f32` or `bf16`.
fn floats(meta: &TensorMeta<'_>) -> Result<Vec<f32>> {
    let mut bytes = vec![0; meta.bytes()?.len()];
    meta.bytes()?.copy_to_slice(&mut bytes)?;
    let widen = |&half| f32::from_bits(u32::from(u16::from_ne_bytes(half)) << 16);
    Ok(match meta.kind()? {
        Kind::Float => bytes.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect(),
        _ => bytes.as_chunks().0.iter().map(widen).collect(),
    })
}

/// A word of `bf16` weights holds two. So for those, each line's even factors come before its odd ones.
fn in_lane_order(mut factors: Vec<f32>, kind: Kind) -> Vec<f32> {
    if kind == Kind::BFloat16 {
        for line in factors.as_chunks_mut::<{ 2 * LANES }>().0 {
            *line = std::array::from_fn(|lane| line[lane % LANES * 2 + lane / LANES]);
        }
    }
    factors
}

/// Adds to each sum the product of `factors` with the next row of the weights.
///
/// # Safety
/// The pointer must be good for those rows, and each must be a whole number of lines.
type Kernel = unsafe fn(*const u8, &[f32], &mut [f32]);

#[cfg(not(target_arch = "x86_64"))]
fn kernel(_: Kind) -> Option<Kernel> {
    None
}

#[cfg(target_arch = "x86_64")]
fn kernel(kind: Kind) -> Option<Kernel> {
    use std::arch::x86_64::*;

    /// # Safety
    /// As for [`Kernel`]. Each word holds `PER_WORD` weights.
    #[target_feature(enable = "avx2,fma")]
    unsafe fn add_rows<const PER_WORD: usize>(
        mut line: *const u8,
        factors: &[f32],
        sums: &mut [f32],
    ) {
        for sum in sums {
            let mut totals = [_mm256_setzero_ps(); 4];
            for factors in factors.chunks_exact(PER_WORD * LANES) {
                _mm_prefetch::<_MM_HINT_T1>(line.wrapping_add(AHEAD).cast());
                for (index, total) in totals.iter_mut().enumerate().take(2 * PER_WORD) {
                    // SAFETY: both halves of the line are within the row, and each has 8 factors.
                    let (words, factors) = unsafe {
                        let words = _mm256_loadu_si256(line.add(index % 2 * 32).cast());
                        (words, _mm256_loadu_ps(factors.as_ptr().add(index * 8)))
                    };
                    let weights = match (PER_WORD, index / 2) {
                        (1, _) => words,
                        (_, 0) => _mm256_slli_epi32::<16>(words),
                        _ => _mm256_and_si256(words, _mm256_set1_epi32(!0xffff)),
                    };
                    *total = _mm256_fmadd_ps(_mm256_castsi256_ps(weights), factors, *total);
                }
                line = line.wrapping_add(4 * LANES);
            }
            let [a, b, c, d] = totals;
            let eight = _mm256_add_ps(_mm256_add_ps(a, b), _mm256_add_ps(c, d));
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            *sum += _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
        }
    }

    match kind {
        _ if !(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")) => None,
        Kind::Float => Some(add_rows::<1>),
        Kind::BFloat16 => Some(add_rows::<2>),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_libtorchs_product_or_leaves_it_to_libtorch() -> Result<()> {
        tch::manual_seed(0);
        for (kind, tolerance) in [(Kind::Float, 1e-5), (Kind::BFloat16, 1e-2)] {
            let random = |sizes: &[i64]| Tensor::randn(sizes, (kind, tch::Device::Cpu));
            for (rows, width) in [(1, 32), (7, 96), (129, 576)] {
                let (x, bias) = (random(&[1, 1, width]), random(&[rows]));
                let weight = random(&[rows + 1, width]).narrow(0, 1, rows);
                for bias in [None, Some(&bias)] {
                    let Some(found) = product(&x, &weight, bias)? else {
                        assert!(kernel(kind).is_none());
                        continue;
                    };
                    let expected = x.linear(&weight, bias);
                    assert_eq!(found.size(), expected.size());
                    assert!(found.allclose(&expected, tolerance, 10.0 * tolerance, false));
                }
            }
            let (row, square) = (random(&[32]), random(&[32, 32]));
            let trained = square.copy().set_requires_grad(true);
            let (odd, wide) = (random(&[33, 33]), row.to_kind(Kind::Double));
            for (x, weight) in [
                (&square, &square),
                (&row, &square.tr()),
                (&row, &trained),
                (&odd.get(0), &odd),
                (&wide, &square),
            ] {
                assert!(product(x, weight, None)?.is_none());
            }
        }
        Ok(())
    }
}
