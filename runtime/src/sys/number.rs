//! libtorch's operations that take a number.
//!
//! tch has them all, but cannot report their failures: it frees the number before it reads the
//! error, and panics on finding it there.

use std::{ffi::c_int, ptr};

use tch::{Kind, Tensor};
use torch_sys::c_generated as c;
use torch_sys::{C_scalar, C_tensor};

use super::inspect::scalar_type;
use super::{Status, check};
use crate::dtype::Number;
use crate::error::Result;

/// A `c10::Scalar` on the heap.
struct Scalar(*mut C_scalar);

impl Scalar {
    #[inline]
    fn new(number: Number) -> Self {
        // SAFETY: both only allocate.
        Self(unsafe {
            match number {
                Number::Integer(value) => torch_sys::ats_int(value),
                Number::Real(value) => torch_sys::ats_float(value),
            }
        })
    }
}

impl Drop for Scalar {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the pointer comes from `new`, and is freed only here.
        unsafe { torch_sys::ats_free(self.0) }
    }
}

/// The tensor that a torch-sys function makes, or the error that it leaves for this thread.
///
/// # Safety
///
/// `call` must either store a new tensor through its argument, or leave an error.
#[inline]
unsafe fn finish(call: impl FnOnce(*mut *mut C_tensor)) -> Result<Tensor> {
    let mut made = ptr::null_mut();
    call(&mut made);
    // SAFETY: torch-sys hands over null or a `strdup`ed message, as a `Status` is. With no error,
    // `made` is a new tensor, by the caller's promise.
    unsafe {
        check(Status(torch_sys::get_and_reset_last_err()))?;
        Ok(Tensor::from_ptr(made))
    }
}

macro_rules! operations {
    ($($name:ident = $function:ident($($tensor:ident),*; $($number:ident),*);)*) => {$(
        #[inline]
        pub(crate) fn $name($($tensor: &Tensor,)* $($number: Number),*) -> Result<Tensor> {
            $(let $number = Scalar::new($number);)*
            // SAFETY: the tensors and numbers outlive the call, and torch-sys catches exceptions.
            unsafe { finish(|out| c::$function(out, $($tensor.as_ptr().cast_mut(),)* $($number.0),*)) }
        }
    )*};
}

operations! {
    add = atg_add_scalar(x; n);
    sub = atg_sub_scalar(x; n);
    mul = atg_mul_scalar(x; n);
    div = atg_div_scalar(x; n);
    subtract_from = atg_rsub_scalar(x; n);
    add_in_place = atg_add_scalar_(x; n);
    sub_in_place = atg_sub_scalar_(x; n);
    mul_in_place = atg_mul_scalar_(x; n);
    div_in_place = atg_div_scalar_(x; n);
    and = atg_bitwise_and(x; n);
    or = atg_bitwise_or(x; n);
    xor = atg_bitwise_xor(x; n);
    shift_right = atg_bitwise_right_shift_tensor_scalar(x; n);
    eq = atg_eq(x; n);
    ne = atg_ne(x; n);
    lt = atg_lt(x; n);
    le = atg_le(x; n);
    gt = atg_gt(x; n);
    ge = atg_ge(x; n);
    pow = atg_pow_tensor_scalar(x; n);
    at_least = atg_clamp_min(x; n);
    at_most = atg_clamp_max(x; n);
    clamp = atg_clamp(x; min, max);
    where_else = atg_where_scalarother(mask, x; n);
    masked_fill = atg_masked_fill(x, mask; n);
    masked_fill_in_place = atg_masked_fill_(x, mask; n);
    full_like = atg_full_like(x; n);
    lerp_in_place = atg_lerp_(x, end; weight);
    fill = atg_fill_(x; n);
}

/// The 2-norm along `axis`, which keeps a length of 1.
pub(crate) fn norm_along(x: &Tensor, axis: i64) -> Result<Tensor> {
    let (order, kind) = (Scalar::new(2.into()), scalar_type(x.f_kind()?).into());
    let x = x.as_ptr().cast_mut();
    // SAFETY: the tensor, the number and the one axis outlive the call.
    unsafe { finish(|out| c::atg_norm_scalaropt_dim_dtype(out, x, order.0, &axis, 1, 1, kind)) }
}

/// A dtype and a device as torch-sys numbers them.
fn options((kind, device): (Kind, tch::Device)) -> (c_int, c_int) {
    let device = match device {
        tch::Device::Cuda(index) => index as c_int,
        tch::Device::Mps => -2,
        _ => -1,
    };
    (scalar_type(kind).into(), device)
}

pub(crate) fn full(sizes: &[i64], value: Number, place: (Kind, tch::Device)) -> Result<Tensor> {
    let (value, (kind, device)) = (Scalar::new(value), options(place));
    let rank = sizes.len() as c_int;
    // SAFETY: `sizes` holds at least `rank` values and `value` outlives the call.
    unsafe { finish(|out| c::atg_full(out, sizes.as_ptr(), rank, value.0, kind, device)) }
}

pub(crate) fn arange(start: i64, end: i64, place: (Kind, tch::Device)) -> Result<Tensor> {
    let (start, end) = (Scalar::new(start.into()), Scalar::new(end.into()));
    let (kind, device) = options(place);
    // SAFETY: the numbers outlive the call.
    unsafe { finish(|out| c::atg_arange_start(out, start.0, end.0, kind, device)) }
}
