//! A linear layer on many rows on the host, where libtorch's own choice of kernel is a slow one.
//!
//! Its BLAS leaves AVX-512 unused on AMD's processors, and oneDNN, which it also has, does not. Few
//! processors multiply `f16`, and not all `bf16`, and then libtorch's loops take 5 to 100 times as long as a
//! product in `f32`.

use std::sync::LazyLock;

use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use super::autograd::{is_recording, recording};
use super::block::allocate;
use super::inspect::inspect;
use super::{Status, few_rows, new_tensor, node};
use crate::error::Result;

unsafe extern "C" {
    safe fn tt_has_onednn() -> bool;
    fn tt_onednn_linear(
        x: *const C_tensor,
        weight: *const C_tensor,
        bias: *const C_tensor,
        out: *mut *mut C_tensor,
    ) -> Status;
}

/// A product with fewer multiplications, or fewer rows, is left to libtorch.
const LEAST_WORK: usize = 1 << 23;
const LEAST_ROWS: i64 = 4;

#[derive(Default)]
struct Processor {
    /// oneDNN is the faster for `f32`.
    prefers_onednn: bool,
    lacks_f16: bool,
    lacks_bf16: bool,
}

static PROCESSOR: LazyLock<Processor> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    if tt_has_onednn() {
        let is_amd = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        let is_wide = is_x86_feature_detected!("avx512f");
        let lacks_f16 = !is_x86_feature_detected!("avx512fp16");
        return Processor { prefers_onednn: is_amd && is_wide, lacks_f16, lacks_bf16: !is_wide };
    }
    Processor::default()
});

/// Whether work on host tensors of this dtype goes faster through `f32`.
pub(crate) fn is_emulated(kind: Kind) -> bool {
    kind == Kind::Half && PROCESSOR.lacks_f16 || kind == Kind::BFloat16 && PROCESSOR.lacks_bf16
}

/// `x` times the transpose of `weight`, plus `bias`. `None` if libtorch should do it.
#[inline]
pub(crate) fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    if weight.numel() < 1 << 12 { Ok(None) } else { if_faster(x, weight, bias) }
}

fn if_faster(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    let (input, weights, shift) = (inspect(x)?, inspect(weight)?, bias.map(inspect).transpose()?);
    let &[outputs, width] = weights.sizes() else { return Ok(None) };
    let rows = input.elements / width;
    let is_faster = match weights.kind()? {
        Kind::Float if few_rows::suits(rows, &weights) => true,
        Kind::Float => {
            let is_large = (rows * weights.elements) as usize >= LEAST_WORK;
            PROCESSOR.prefers_onednn && is_large && rows >= LEAST_ROWS
        }
        // With few rows of `bf16`, only the backward pass is slow enough to pay for widening the weights.
        Kind::BFloat16 if !(is_recording() && (x.requires_grad() || weight.requires_grad())) => {
            is_emulated(Kind::BFloat16) && rows >= 4 * LEAST_ROWS
        }
        kind => is_emulated(kind) && rows >= LEAST_ROWS,
    };
    let mut all = [input, weights].into_iter().chain(shift);
    let is_plain = all.all(|one| {
        one.strided
            && one.scalar_type == weights.scalar_type
            && one.device().is_ok_and(|device| device.is_cpu())
    });
    let fits = input.sizes().last() == Some(&width)
        && weights.dense
        && shift.is_none_or(|shift| shift.sizes() == [outputs]);
    if !(is_faster && is_plain && fits) {
        return Ok(None);
    }
    let flat = recorded(&x.f_reshape([rows, width])?, weight, bias)?;
    let sizes = [&input.sizes()[..input.sizes().len() - 1], &[outputs]].concat();
    Ok(Some(flat.f_internal_unsafe_view(sizes)?))
}

/// [`product`], with gradients that are such products too.
fn recorded(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let result = recording(false, || product(x, weight, bias))?;
    let wanted =
        [Some(x), Some(weight), bias].map(|input| input.is_some_and(Tensor::requires_grad));
    if !is_recording() || wanted == [false; 3] {
        return Ok(result);
    }
    // Each factor is kept only for the other's gradient.
    let saved = [(weight, wanted[0]), (x, wanted[1])].into_iter().filter(|pair| pair.1);
    let backward = move |saved: Vec<Tensor>, gradients: Vec<Tensor>| {
        let (gradient, mut results) = (&gradients[0], [(); 3].map(|()| Tensor::new()));
        if wanted[0] && gradient.defined() {
            results[0] = recorded(gradient, &saved[0].f_tr()?, None)?;
        }
        if wanted[1] && gradient.defined() {
            results[1] = recorded(&gradient.f_tr()?, &saved[saved.len() - 1].f_tr()?, None)?;
        }
        if wanted[2] && gradient.defined() {
            results[2] = gradient.f_sum_dim_intlist(0, false, None)?;
        }
        Ok(results.into())
    };
    let inputs = [x, weight].into_iter().chain(bias);
    Ok(node::attach(inputs, saved.map(|pair| pair.0), [&result], backward)?.remove(0))
}

/// The product of matrices that fit, in `f32`, rounded to their dtype.
fn product(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let widen = |tensor: &Tensor| tensor.f_to_kind(Kind::Float);
    let (kind, bias) = (x.f_kind()?, bias.map(|bias| widen(bias)?.f_contiguous()).transpose()?);
    let (x, mut weight) = (widen(x)?, widen(weight)?);
    if few_rows::suits(x.size()[0], &inspect(&weight)?) {
        return Ok(few_rows::product(&x, &weight, bias.as_ref())?.f_to_kind(kind)?);
    }
    if !PROCESSOR.prefers_onednn && bias.is_none() {
        // A weight's gradient is as large as the weight, and libtorch would take new pages for each.
        let result = allocate(&[x.size()[0], weight.size()[0]], Kind::Float, crate::Cpu.into())?;
        return Ok(x.f_mm_out(&result, &weight.f_tr()?)?.f_to_kind(kind)?);
    }
    if !PROCESSOR.prefers_onednn {
        return Ok(x.f_linear(&weight, bias)?.f_to_kind(kind)?);
    }
    // With gaps, oneDNN would take its reference loop.
    if !inspect(&weight)?.dense {
        weight = weight.f_contiguous()?;
    }
    let shift = bias.as_ref().map_or(std::ptr::null(), Tensor::as_ptr);
    // SAFETY: the tensors are live host tensors of `f32` whose sizes fit, and the bridge writes a new one
    // unless it fails.
    let wide =
        unsafe { new_tensor(|out| tt_onednn_linear(x.as_ptr(), weight.as_ptr(), shift, out)) }?;
    Ok(wide.f_to_kind(kind)?)
}
