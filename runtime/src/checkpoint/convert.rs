//! Which of a file's dtypes load into which of a model's, and whether the values survive that.

use std::fmt;

use safetensors::tensor::Dtype;
use tch::Kind;

use crate::dtype;
use crate::error::Result;

/// The dtype of a file's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileDType {
    Tch(Kind),
    /// One that tch has no name for.
    Other(Dtype),
}

impl FileDType {
    pub fn kind(self) -> Option<Kind> {
        if let Self::Tch(kind) = self { Some(kind) } else { None }
    }

    /// A dtype of tch's in which the elements' bytes can be read: for an unsigned one, the signed one.
    pub fn carrier(self) -> Option<Kind> {
        match self {
            Self::Tch(kind) => Some(kind),
            Self::Other(Dtype::U16) => Some(Kind::Int16),
            Self::Other(Dtype::U32) => Some(Kind::Int),
            Self::Other(Dtype::U64) => Some(Kind::Int64),
            Self::Other(_) => None,
        }
    }

    /// The dtype for the elements where no type asks for one.
    pub fn natural(self) -> Option<Kind> {
        self.kind().or(self.carrier().map(|_| Kind::Int64))
    }
}

impl fmt::Display for FileDType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Tch(kind) => f.write_str(&dtype::name(kind)),
            Self::Other(dtype) => fmt::Display::fmt(&dtype, f),
        }
    }
}

/// How a file's elements become a model's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Conversion {
    /// They have this dtype, and are copied, or cast from one float to another.
    Cast(Kind),
    /// They go through [`to_integers`].
    Integer,
}

impl Conversion {
    /// `None` if a file's `from` does not load into `to`. `scalar` says that the tensor has no axes.
    pub fn between(from: FileDType, to: Kind, scalar: bool) -> Option<Self> {
        let kind = from.kind();
        let float = kind.is_some_and(|kind| dtype::is_float(kind) || dtype::is_float8(kind));
        if kind == Some(to) || float && dtype::is_float(to) {
            return kind.map(Self::Cast);
        }
        // A script that casts a whole state dict makes a float of a counter too.
        let integer = from.carrier().and_then(bounds).is_some();
        (bounds(to).is_some() && (integer || float && scalar)).then_some(Self::Integer)
    }
}

/// The least and the greatest value of an integer dtype.
fn bounds(kind: Kind) -> Option<(i64, i64)> {
    Some(match kind {
        Kind::Uint8 => (0, u8::MAX.into()),
        Kind::Int8 => (i8::MIN.into(), i8::MAX.into()),
        Kind::Int16 => (i16::MIN.into(), i16::MAX.into()),
        Kind::Int => (i32::MIN.into(), i32::MAX.into()),
        Kind::Int64 => (i64::MIN, i64::MAX),
        _ => return None,
    })
}

/// Converts a vector of a file's `from` elements, read as their [carrier](FileDType::carrier), to the integer dtype
/// `to`. The inner error is a value that `to` does not hold.
pub(super) fn to_integers(
    elements: &tch::Tensor,
    from: FileDType,
    to: Kind,
) -> Result<Result<tch::Tensor, String>> {
    let wide = if elements.f_is_floating_point()? {
        let values = Vec::<f64>::try_from(elements)?;
        let whole = |value: f64| value.fract() == 0.0 && value.abs() < -(i64::MIN as f64);
        if let Some(value) = values.iter().find(|&&value| !whole(value)) {
            return Ok(Err(format!("{value:?}")));
        }
        tch::Tensor::f_from_slice(&values)?.f_to_kind(Kind::Int64)?
    } else if let FileDType::Other(from @ (Dtype::U16 | Dtype::U32)) = from {
        let mask = tch::Tensor::f_from_slice(&[(1_i64 << from.bitsize()) - 1])?;
        elements.f_to_kind(Kind::Int64)?.f_bitwise_and_tensor(&mask)?
    } else {
        elements.f_to_kind(Kind::Int64)?
    };
    let (least, greatest) = bounds(to).unwrap_or_default();
    for end in <[_; 2]>::from(wide.f_aminmax(None, false)?) {
        match end.f_int64_value(&[])? {
            end @ ..0 if from == FileDType::Other(Dtype::U64) => {
                return Ok(Err(end.cast_unsigned().to_string()));
            }
            end if end < least || end > greatest => return Ok(Err(end.to_string())),
            _ => {}
        }
    }
    Ok(Ok(wide.f_to_kind(to)?))
}
