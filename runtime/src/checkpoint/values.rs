//! A file's tensor as a model gets it: read piece by piece, converted and checked.

use std::ops::Range;

use tch::Kind;

use super::convert::{self, Conversion};
use super::refused;
use super::shard::Shard;
use super::stored::StoredTensor;
use crate::dtype;
use crate::error::Result;
use crate::shape::length::saturate;
use crate::transfer::{self, Source};

/// How many elements a check holds in memory at a time.
const PIECE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    pub stored: &'a StoredTensor,
    pub conversion: Conversion,
    /// The model's dtype.
    pub to: Kind,
}

impl Values<'_> {
    pub fn elements(&self) -> usize {
        self.stored.shape.iter().product()
    }

    /// The ranges of elements that a check takes in turn.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let elements = self.elements();
        let piece = if self.stored.view.is_some() { elements.max(1) } else { PIECE };
        (0..elements).step_by(piece).map(move |start| start..elements.min(start + piece))
    }

    /// Some of the file's elements, cast to `kind` if that is given.
    fn stored(
        &self,
        shard: &Shard<'_>,
        range: Range<usize>,
        kind: Option<Kind>,
    ) -> Result<tch::Tensor> {
        let from = self.stored.dtype.carrier().expect("the dtype has a conversion");
        let (file, width) = (shard.open()?, from.elt_size_in_bytes());
        let read = |range: Range<usize>, to| {
            let offset = self.stored.offset + (range.start * width) as u64;
            transfer::read(Source::File { file: &file, offset }, &[range.len() as i64], from, to)
        };
        let Some(view) = &self.stored.view else { return read(range, kind.unwrap_or(from)) };
        let sizes = Vec::from_iter(self.stored.shape.iter().copied().map(saturate));
        let mut values =
            read(0..self.stored.bytes / width, from)?.f_as_strided(sizes, &view.strides, 0)?;
        if view.conjugate {
            values = values.f_conj_physical()?;
        }
        if view.negative {
            values = values.f_neg()?;
        }
        let all = values.f_to_kind(kind.unwrap_or(from))?.f_contiguous()?.f_view(-1)?;
        Ok(all.f_narrow(0, range.start as i64, range.len() as i64)?)
    }

    /// Some of the elements, in the model's dtype.
    pub fn read(&self, shard: &Shard<'_>, range: Range<usize>) -> Result<tch::Tensor> {
        if self.conversion != Conversion::Integer {
            return self.stored(shard, range, Some(self.to));
        }
        if range.is_empty() {
            return Ok(tch::Tensor::f_empty([0], (self.to, tch::Device::Cpu))?);
        }
        convert::to_integers(&self.stored(shard, range, None)?, self.stored.dtype, self.to)?
            .map_err(|value| refused(self.cannot_hold(&value)))
    }

    fn cannot_hold(&self, value: &str) -> String {
        let (to, from) = (dtype::name(self.to), self.stored.dtype);
        format!(
            "dtype {to} in the model, {from} in the file, whose value {value} does not fit {to}"
        )
    }

    /// Why the model's dtype cannot take the file's values, if it cannot.
    pub fn fault(&self, shard: &Shard<'_>) -> Result<Option<String>> {
        if let Conversion::Cast(from) = self.conversion
            && from != Kind::Bool
            && !transfer::can_overflow(from, self.to)
        {
            return Ok(None);
        }
        for range in self.pieces() {
            let piece = self.stored(shard, range, None)?;
            let fault = match self.conversion {
                Conversion::Cast(Kind::Bool) => {
                    let largest = piece.f_view_dtype(Kind::Uint8)?.f_max()?.f_int64_value(&[])?;
                    (largest > 1).then(|| "the file has a bool that is neither 0 nor 1".into())
                }
                Conversion::Cast(_) => transfer::overflowing(&piece, self.to)?.map(|value| {
                    let fault = self.cannot_hold(&format!("{value:?}"));
                    format!("{fault} and would overflow to infinity: give it a wider dtype")
                }),
                Conversion::Integer => {
                    let converted = convert::to_integers(&piece, self.stored.dtype, self.to)?;
                    converted.err().map(|value| self.cannot_hold(&value))
                }
            };
            if fault.is_some() {
                return Ok(fault);
            }
        }
        Ok(None)
    }

    /// Whether its elements pass through memory of their own.
    pub fn is_staged(&self) -> bool {
        self.conversion == Conversion::Integer || self.stored.view.is_some()
    }
}
