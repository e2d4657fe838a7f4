//! What every operation does around its call to tch: compare devices, explain a failure, and give
//! the result its type.

use std::fmt;

use tch::TchError;

use super::{Handle, Tensor};
use crate::deferred;
use crate::device::{AnyDevice, Device};
use crate::dtype::{self, DType};
use crate::error::{Error, ErrorKind, Result};
use crate::shape::{self, Shape};
use crate::sys::{inspect::inspect, sizes::sizes};

/// What tch's fallible operations return.
pub(super) type Raw = Result<tch::Tensor, TchError>;

/// Runs the operation `name` if its `inputs` are on one device. An error describes them.
#[inline]
pub(super) fn run<R>(name: &str, inputs: &[&Handle], op: impl FnOnce() -> Result<R>) -> Result<R> {
    inputs.iter().for_each(|input| deferred::before_operation(&input.tch));
    let result = match inputs.windows(2).find(|pair| pair[0].device != pair[1].device) {
        None => op(),
        Some(pair) => Err(different_devices(pair[0].device, pair[1].device)),
    };
    result.map_err(|error| in_operation(error, name, inputs))
}

/// As [`run`], for an operation whose result has the type asked for. `inputs` is not empty.
#[inline]
pub(super) fn apply<S: Shape, T: DType, D: Device>(
    name: &str,
    inputs: &[&Handle],
    op: impl FnOnce() -> Result<tch::Tensor>,
) -> Result<Tensor<S, T, D>> {
    run(name, inputs, || {
        let device = inputs[0].device;
        // `tch::autocast` changes the dtype of results on a GPU. A debug build checks the CPU too.
        if cfg!(debug_assertions) || !device.is_cpu() {
            return Ok(Tensor::assume(conform::<S, T>(op()?)?, device));
        }
        let result = op()?;
        // A raw tch call in place may have reshaped an input.
        if S::AXES.is_some() {
            expect_shape::<S>(&sizes(&result)?)?;
        }
        Ok(Tensor::assume(result, device))
    })
}

/// Checks that `tensor` has the shape `S`, and casts it if it lacks the dtype `T`.
pub(super) fn conform<S: Shape, T: DType>(tensor: tch::Tensor) -> Result<tch::Tensor> {
    let meta = inspect(&tensor)?;
    expect_shape::<S>(meta.sizes())?;
    match T::KIND {
        Some(kind) if kind != meta.kind()? => Ok(tensor.f_to_kind(kind)?),
        _ => Ok(tensor),
    }
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// Applies an operation on this tensor alone, and panics if it fails.
    #[inline]
    #[track_caller]
    pub(super) fn unary<R: Shape, U: DType, E: Into<Error>>(
        &self,
        name: &str,
        op: impl FnOnce(&tch::Tensor) -> Result<tch::Tensor, E>,
    ) -> Tensor<R, U, D> {
        apply(name, &[&self.handle], || op(&self.handle.tch).map_err(Into::into)).or_panic()
    }
}

/// Turns the `Result` form of an operation into the form that panics.
pub(super) trait OrPanic<T> {
    /// The value, or a panic with the error's message at the user's line.
    #[track_caller]
    fn or_panic(self) -> T;
}

impl<T> OrPanic<T> for Result<T> {
    #[inline]
    fn or_panic(self) -> T {
        match self {
            Ok(value) => value,
            Err(error) => panic!("{error}"),
        }
    }
}

/// Succeeds if a tensor with these `sizes` has the shape `S`.
#[inline]
pub(super) fn expect_shape<S: Shape>(sizes: &[i64]) -> Result<()> {
    if shape::admits(S::AXES, sizes) {
        return Ok(());
    }
    Err(shape_error(format!("expected shape {}, found {sizes:?}", shape::describe(S::AXES))))
}

#[cold]
pub(super) fn shape_error(message: String) -> Error {
    Error::new(ErrorKind::Shape, message)
}

/// Why shapes with these sizes do not broadcast, in the compiler's words, if they do not.
#[cold]
pub(super) fn broadcast_error(left: &[i64], right: &[i64]) -> Option<Error> {
    let mut pairs = left.iter().rev().zip(right.iter().rev());
    let (a, b) = pairs.find(|&(&a, &b)| a != b && a != 1 && b != 1)?;
    Some(shape_error(format!("cannot broadcast axis `{a}` with axis `{b}`")))
}

/// That two tensors differ in dtype, in the compiler's words, if they do.
#[cold]
pub(super) fn dtype_error(left: &tch::Tensor, right: &tch::Tensor) -> Option<Error> {
    let (a, b) = (dtype::name(left.f_kind().ok()?), dtype::name(right.f_kind().ok()?));
    let message = format!("tensors have different dtypes: `{a}` and `{b}`");
    (a != b).then(|| Error::new(ErrorKind::DType, message))
}

#[cold]
fn different_devices(a: AnyDevice, b: AnyDevice) -> Error {
    Error::between(a, b, format!("tensors are on different devices: `{a}` and `{b}`"))
}

#[cold]
fn in_operation(error: Error, name: &str, inputs: &[&Handle]) -> Error {
    const SHOWN: usize = 8;
    let mut shown: Vec<_> = inputs.iter().take(SHOWN).map(ToString::to_string).collect();
    if inputs.len() > SHOWN {
        shown.push(format!("{} more", inputs.len() - SHOWN));
    }
    error.reworded(|text| format!("{text}, in `{name}` of {}", shown.join(" and ")))
}

/// As in `[2, 3] f32 on cpu`.
impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.tch.f_kind().map_or_else(|_| "?".into(), dtype::name);
        write!(f, "{:?} {kind} on {}", self.tch.size(), self.device)
    }
}
