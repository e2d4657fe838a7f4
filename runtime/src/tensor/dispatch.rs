//! From a dynamic tensor into code that is generic over its dtype or shape.

use crate::dtype;
use crate::error::{Error, ErrorKind};
use crate::shape::{self, AxisSpec, Shape};

/// Runs code that is generic over the dtype on a tensor whose dtype is known only at run time.
///
/// The body is compiled for each dtype, or for those listed, and gets a reference to the tensor
/// with that dtype in its type. The result is an error if the tensor has none of them.
///
/// ```
/// use typetorch::prelude::*;
///
/// fn first<T: Elem>(x: &Tensor<AnyShape, T>) -> String {
///     format!("{:?}", x.to_vec()[0])
/// }
///
/// let x: Tensor = Tensor::from_array([7_u8, 8], Cpu).erase();
/// assert_eq!(with_dtype!(x, |x| first(x))?, "7");
/// assert!(with_dtype!(x, [f32, f64], |x| x.mean().cast::<f64>().item()).is_err());
/// # Ok::<(), typetorch::Error>(())
/// ```
#[macro_export]
macro_rules! with_dtype {
    ($tensor:expr, [$($dtype:ty),+ $(,)?], |$typed:pat_param| $body:expr $(,)?) => {
        match &$tensor {
            tensor => $(if <$dtype as $crate::DType>::KIND == ::core::option::Option::Some(tensor.dtype()) {
                $crate::__narrowed!(tensor.narrow_dtype::<$dtype>(), $typed, $body)
            } else)+ {
                let listed = [$(<$dtype as $crate::DType>::KIND),+];
                ::core::result::Result::Err($crate::rules::__private::unlisted_dtype(tensor.dtype(), &listed))
            }
        }
    };
    ($tensor:expr, |$typed:pat_param| $body:expr $(,)?) => {
        $crate::with_dtype!(
            $tensor,
            [bool, u8, i8, i16, i32, i64, $crate::f16, $crate::bf16, f32, f64],
            |$typed| $body
        )
    };
}

/// Runs code that is generic over the shape on a tensor whose shape is known only at run time.
///
/// The body is compiled for each listed shape, or else for zero to eight [`Dyn`](crate::Dyn) axes,
/// and gets a reference to the tensor with the first that fits. The result is an error if none does.
///
/// ```
/// use typetorch::prelude::*;
///
/// fn rank<S: Shape>(_: &Tensor<S>) -> Option<usize> {
///     S::AXES.map(<[_]>::len)
/// }
///
/// let x: Tensor = Tensor::from_array([[1.0, 2.0]], Cpu).erase();
/// assert_eq!(with_shape!(x, |x| rank(x))?, Some(2));
/// let width = with_shape!(x, [shape![2], shape![Batch, 2]], |x| x.size(Last))?;
/// assert_eq!(width, 2);
/// # Ok::<(), typetorch::Error>(())
/// ```
#[macro_export]
macro_rules! with_shape {
    ($tensor:expr, [$($shape:ty),+ $(,)?], |$typed:pat_param| $body:expr $(,)?) => {
        match &$tensor {
            tensor => $(if $crate::rules::__private::has_shape::<$shape>(tensor.as_tch()) {
                $crate::__narrowed!(tensor.narrow_shape::<$shape>(), $typed, $body)
            } else)+ {
                let listed = [$(<$shape as $crate::Shape>::AXES),+];
                ::core::result::Result::Err($crate::rules::__private::unlisted_shape(tensor.as_tch(), &listed))
            }
        }
    };
    ($tensor:expr, |$typed:pat_param| $body:expr $(,)?) => {
        $crate::with_shape!(@ranks $crate::Dyn, $tensor, $typed, $body)
    };
    (@ranks $d:ty, $tensor:expr, $typed:pat_param, $body:expr) => {
        $crate::with_shape!(
            $tensor,
            [
                (),
                ($d,),
                ($d, $d),
                ($d, $d, $d),
                ($d, $d, $d, $d),
                ($d, $d, $d, $d, $d),
                ($d, $d, $d, $d, $d, $d),
                ($d, $d, $d, $d, $d, $d, $d),
                ($d, $d, $d, $d, $d, $d, $d, $d),
            ],
            |$typed| $body
        )
    };
}

/// One arm of a dispatch. It is no closure, so that `?` and `return` in the body act on the caller.
#[doc(hidden)]
#[macro_export]
macro_rules! __narrowed {
    ($narrowed:expr, $typed:pat_param, $body:expr) => {
        match $narrowed {
            ::core::result::Result::Ok(narrowed) => {
                let $typed = &narrowed;
                ::core::result::Result::Ok($body)
            }
            ::core::result::Result::Err(error) => ::core::result::Result::Err(error),
        }
    };
}

/// Whether `tensor` has the shape `S`.
pub fn has_shape<S: Shape>(tensor: &tch::Tensor) -> bool {
    shape::admits(S::AXES, &tensor.size())
}

/// The error of a `with_shape!` in which no shape fits.
pub fn unlisted_shape(tensor: &tch::Tensor, listed: &[Option<&[AxisSpec]>]) -> Error {
    let listed: Vec<_> = listed.iter().map(|&axes| shape::describe(axes)).collect();
    let message = format!("expected shape {}, found {:?}", listed.join(" or "), tensor.size());
    Error::new(ErrorKind::Shape, message)
}

/// The error of a `with_dtype!` in which no dtype fits.
pub fn unlisted_dtype(found: tch::Kind, listed: &[Option<tch::Kind>]) -> Error {
    let listed: Vec<_> = listed.iter().flatten().map(|&kind| dtype::name(kind)).collect();
    let (listed, found) = (listed.join(" or "), dtype::name(found));
    Error::new(ErrorKind::DType, format!("expected dtype {listed}, found {found}"))
}
