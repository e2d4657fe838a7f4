//! A product of a few rows with a large matrix of `f32` on the host, as for a short prompt or a small batch.
//!
//! libtorch's BLAS first copies the matrix into a layout of its own, which then takes half as long as the
//! arithmetic. These kernels read it where it is, and fetch ahead while they compute.

use tch::{Kind, Tensor};

use super::block::allocate;
use super::inspect::{TensorMeta, inspect};
use super::threads;
use crate::error::Result;

/// With more rows, libtorch's copy pays for itself.
const MOST_ROWS: i64 = 128;

/// From this many on, so does turning a small panel of a row-major matrix at a time.
const PANEL_ROWS: usize = 64;

/// Both sides of the matrix are multiples of this many elements, which are one cache line.
const LINE: usize = 16;

/// `out[row, column]` is the sum of `x[row, k] * weight[column, k]` for each `k` below `depth`.
#[derive(Clone, Copy)]
struct Operands {
    x: *const f32,
    weight: *const f32,
    out: *mut f32,
    rows: usize,
    depth: usize,
    /// The distance between the rows of `x`.
    stride: usize,
    columns: usize,
    /// `out` starts with a bias, and not with arbitrary elements.
    has_bias: bool,
}

// SAFETY: the threads only read `x` and `weight`, and each writes columns of its own.
unsafe impl Sync for Operands {}

/// Whether [`product`] takes so many `rows` with this `weight`, and is the faster.
pub(super) fn suits(rows: i64, weight: &TensorMeta<'_>) -> bool {
    // An unoptimised build of the loops is far slower than libtorch, and so they are than AVX-512.
    #[cfg(target_arch = "x86_64")]
    if cfg!(optimized) && !is_x86_feature_detected!("avx512f") {
        return (2..=MOST_ROWS).contains(&rows) && weight.elements >= 1 << 16 && fits(weight);
    }
    false
}

fn fits(weight: &TensorMeta<'_>) -> bool {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        let is_even = |&size: &i64| size > 0 && (size as usize).is_multiple_of(LINE);
        return weight.dense && weight.sizes().len() == 2 && weight.sizes().iter().all(is_even);
    }
    false
}

/// A row-major matrix whose rows begin with those of `x`. Rows that lie a multiple of 1 KiB apart would evict
/// each other from the cache, so such get a further line.
fn spread_out(x: &Tensor) -> Result<Tensor> {
    let (rows, depth) = x.size2()?;
    if depth % 256 != 0 || rows <= 8 {
        return Ok(x.f_contiguous()?);
    }
    let wider = allocate(&[rows, depth + LINE as i64], Kind::Float, crate::Cpu.into())?;
    Ok(wider.f_narrow(1, 0, depth)?.f_copy_(x).map(|()| wider)?)
}

/// The matrix `x` times the transpose of `weight`, plus `bias`.
pub(super) fn product(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let storage = spread_out(x)?;
    let (input, weights) = (inspect(x)?, inspect(weight)?);
    assert!(fits(&weights) && [input.kind()?, weights.kind()?] == [Kind::Float; 2]);
    let (&[rows, depth], &[columns, width]) = (input.sizes(), weights.sizes()) else {
        unreachable!("they are matrices")
    };
    assert!(rows > 0 && depth == width);
    let mut result = Tensor::f_empty([rows, columns], (Kind::Float, tch::Device::Cpu))?;
    bias.map_or(Ok(()), |bias| result.f_copy_(bias))?;
    let all = &Operands {
        x: inspect(&storage)?.bytes()?.pointer()?.cast(),
        weight: weights.bytes()?.pointer()?.cast(),
        out: inspect(&result)?.bytes()?.pointer()?.cast(),
        rows: rows as usize,
        depth: depth as usize,
        stride: storage.numel() / rows as usize,
        columns: columns as usize,
        has_bias: bias.is_some(),
    };
    let share = (all.columns / LINE).div_ceil(tch::get_num_threads().max(1) as usize) * LINE;
    threads::for_each((0..all.columns).step_by(share).collect(), |start, (): &mut ()| {
        let columns = start..all.columns.min(start + share);
        // SAFETY: the pointers are good for dense matrices of these sizes, which `fits` has checked, as it
        // has the processor's features.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            match weights.contiguous {
                true if all.rows < PANEL_ROWS => avx2::along_rows(all, columns),
                true => avx2::along_columns::<true>(all, columns),
                false => avx2::along_columns::<false>(all, columns),
            }
        }
        Ok(())
    })?;
    Ok(result)
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::{array, ops::Range};

    use super::{LINE, Operands};

    /// For a row-major `weight`: dot products of three rows with four of its own at a time.
    ///
    /// # Safety
    /// The operands must be as [`product`](super::product) checks, and `columns` whole lines within them.
    #[target_feature(enable = "avx2,fma")]
    pub unsafe fn along_rows(all: &Operands, columns: Range<usize>) {
        // So much of `x` stays in the second cache.
        let step = all.depth.div_ceil(all.depth.div_ceil(768)).next_multiple_of(LINE);
        for start in (0..all.depth).step_by(step) {
            let len = step.min(all.depth - start);
            let share = (len / LINE).div_ceil(all.rows.div_ceil(3)) * LINE;
            for column in columns.clone().step_by(4) {
                let weights = all.weight.wrapping_add(column * all.depth + start);
                for row in (0..all.rows).step_by(3) {
                    for k in (row / 3 * share..len.min(row / 3 * share + share)).step_by(LINE) {
                        for j in 4..8 {
                            _mm_prefetch::<_MM_HINT_T1>(
                                weights.wrapping_add(j * all.depth + k).cast(),
                            );
                        }
                    }
                    let xs = all.rows_from::<3>(row, start);
                    let mut sums = [[_mm256_setzero_ps(); 4]; 3];
                    for k in (0..len / 8).map(|eighth| eighth * 8) {
                        // SAFETY: the eight elements from `k` on are within each of the rows.
                        let x = xs.map(|x| unsafe { _mm256_loadu_ps(x.add(k)) });
                        for j in 0..4 {
                            // SAFETY: as above.
                            let weight = unsafe { _mm256_loadu_ps(weights.add(j * all.depth + k)) };
                            for (sums, x) in sums.iter_mut().zip(x) {
                                sums[j] = _mm256_fmadd_ps(x, weight, sums[j]);
                            }
                        }
                    }
                    for (row, [a, b, c, d]) in (row..all.rows).zip(sums) {
                        let both = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
                        let (low, high) =
                            (_mm256_castps256_ps128(both), _mm256_extractf128_ps::<1>(both));
                        // SAFETY: the four columns are within the row.
                        unsafe {
                            let out = all.out.add(row * all.columns + column);
                            let old =
                                if all.adds(start) { _mm_loadu_ps(out) } else { _mm_setzero_ps() };
                            _mm_storeu_ps(out, _mm_add_ps(old, _mm_add_ps(low, high)));
                        }
                    }
                }
            }
        }
    }

    /// Six rows times one line of columns at a time. Unless it is `ROW_MAJOR`, `weight` is transposed, as in the
    /// backward pass.
    ///
    /// # Safety
    /// As for [`along_rows`].
    #[target_feature(enable = "avx2,fma")]
    pub unsafe fn along_columns<const ROW_MAJOR: bool>(all: &Operands, columns: Range<usize>) {
        const STEP: usize = 192;
        // The lines of one panel would evict each other where they are.
        let mut panel = [[_mm256_setzero_ps(); 2]; STEP];
        for start in (0..all.depth).step_by(STEP) {
            let panel = &mut panel[..STEP.min(all.depth - start)];
            let share = STEP.div_ceil(all.rows.div_ceil(6));
            for column in columns.clone().step_by(LINE) {
                let at = |k: usize, column: usize| match ROW_MAJOR {
                    true => all.weight.wrapping_add(column * all.depth + k),
                    false => all.weight.wrapping_add(k * all.columns + column),
                };
                for (k, lines) in (start..).step_by(8).zip(panel.as_chunks_mut::<8>().0) {
                    for half in 0..2 {
                        let column = column + 8 * half;
                        let from =
                            |i| if ROW_MAJOR { at(k, column + i) } else { at(k + i, column) };
                        // SAFETY: the eight by eight elements are within the matrix.
                        let square = array::from_fn(|i| unsafe { _mm256_loadu_ps(from(i)) });
                        let square = if ROW_MAJOR { transposed(square) } else { square };
                        lines.iter_mut().zip(square).for_each(|(line, eight)| line[half] = eight);
                    }
                }
                let (next, next_column) = match column + LINE < columns.end {
                    true => (start, column + LINE),
                    false => (start + STEP, columns.start),
                };
                let mut ahead = 0..STEP;
                for row in (0..all.rows).step_by(6) {
                    for i in ahead.by_ref().take(share) {
                        let lines = STEP / LINE;
                        let (k, j) = if ROW_MAJOR { (i % lines * LINE, i / lines) } else { (i, 0) };
                        _mm_prefetch::<_MM_HINT_T1>(at(next + k, next_column + j).cast());
                    }
                    let xs = all.rows_from::<6>(row, start);
                    let mut sums = [[_mm256_setzero_ps(); 2]; 6];
                    for (k, &[low, high]) in panel.iter().enumerate() {
                        for (sums, x) in sums.iter_mut().zip(xs) {
                            // SAFETY: `k` is within the row.
                            let x = _mm256_set1_ps(unsafe { x.add(k).read() });
                            *sums = [
                                _mm256_fmadd_ps(x, low, sums[0]),
                                _mm256_fmadd_ps(x, high, sums[1]),
                            ];
                        }
                    }
                    for (row, sums) in (row..all.rows).zip(sums) {
                        for (half, sum) in [0, 8].into_iter().zip(sums) {
                            // SAFETY: the line of columns is within the row.
                            unsafe {
                                let out = all.out.add(row * all.columns + column + half);
                                let old = if all.adds(start) {
                                    _mm256_loadu_ps(out)
                                } else {
                                    _mm256_setzero_ps()
                                };
                                _mm256_storeu_ps(out, _mm256_add_ps(old, sum));
                            }
                        }
                    }
                }
            }
        }
    }

    #[target_feature(enable = "avx2")]
    fn transposed(mut square: [__m256; 8]) -> [__m256; 8] {
        // Each round interleaves elements within the halves of a pair of rows. The last trades the halves.
        for _ in 0..2 {
            square = array::from_fn(|i| {
                let [a, b] = [0, 2].map(|step| square[i / 4 * 4 + i % 4 / 2 + step]);
                if i % 2 == 0 { _mm256_unpacklo_ps(a, b) } else { _mm256_unpackhi_ps(a, b) }
            });
        }
        array::from_fn(|i| match (square[i % 4], square[i % 4 + 4]) {
            (a, b) if i < 4 => _mm256_permute2f128_ps::<0x20>(a, b),
            (a, b) => _mm256_permute2f128_ps::<0x31>(a, b),
        })
    }

    impl Operands {
        /// Whether `out` has something already when the sums from `k` on come.
        fn adds(&self, k: usize) -> bool {
            k > 0 || self.has_bias
        }

        /// Where `N` rows of `x` have the element `k`. The last row stands in for those past it.
        #[inline(always)]
        fn rows_from<const N: usize>(&self, first: usize, k: usize) -> [*const f32; N] {
            array::from_fn(|i| {
                self.x.wrapping_add((first + i).min(self.rows - 1) * self.stride + k)
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_libtorchs_product_in_either_layout() -> Result<()> {
        tch::manual_seed(0);
        let random = |sizes: &[i64]| Tensor::randn(sizes, tch::kind::FLOAT_CPU);
        for (rows, depth, columns) in
            [(1, 16, 16), (2, 208, 48), (7, 1552, 16), (9, 512, 16), (65, 400, 48), (13, 32, 112)]
        {
            let (x, bias) = (random(&[depth, rows]).tr(), random(&[columns]));
            for weight in [random(&[columns, depth]), random(&[depth, columns]).tr()] {
                for bias in
                    [None, Some(&bias)].into_iter().filter(|_| fits(&inspect(&weight).unwrap()))
                {
                    let found = product(&x, &weight, bias)?;
                    assert!(found.allclose(&x.linear(&weight, bias), 1e-5, 2e-4, false));
                }
            }
        }
        assert!(!fits(&inspect(&random(&[16, 24]))?));
        assert!(!fits(&inspect(&random(&[16, 32]).narrow(1, 0, 16))?));
        Ok(())
    }
}
