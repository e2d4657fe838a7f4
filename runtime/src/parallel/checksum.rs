//! Numbers that differ for tensors with different bits, whatever their strides.
//!
//! The host and a card compute different ones, so ranks on unlike devices always compare values.

use std::hash::Hash;

use tch::{Kind, Tensor};

use super::vote;
use crate::error::Result;
use crate::sys::inspect::inspect;
use crate::sys::number;

/// How many words of a tensor on a card are summed at a time, which bounds the scratch memory.
const PIECE: i64 = 4 << 20;

/// A number that stands for some values. Its upper half is the better one.
pub(super) struct Checksum {
    pub on_host: u64,
    /// What is to be added to that. It stays on a card, so that nothing waits for it.
    pub on_card: Option<Tensor>,
}

/// The checksum of `tensors` and of `more`.
pub(super) fn checksum<'a>(
    tensors: impl Iterator<Item = &'a Tensor>,
    more: impl Hash,
) -> Result<Checksum> {
    let (mut sums, mut on_cards) = (Vec::new(), Vec::new());
    for tensor in tensors {
        let dense = tensor.f_detach()?.f_contiguous()?;
        let meta = inspect(&dense)?;
        if meta.device()?.is_cpu() {
            sums.push(meta.bytes()?.crc32()?);
        } else {
            let word = match meta.kind()?.elt_size_in_bytes() {
                1 => Kind::Uint8,
                2 => Kind::Int16,
                _ => Kind::Int,
            };
            on_cards.extend(meta.flat()?.f_view_dtype(word)?.f_split(PIECE, 0)?);
        }
    }
    let on_host = vote::hash((sums, more));
    let Some(longest) = on_cards.iter().max_by_key(|piece| piece.numel()) else {
        return Ok(Checksum { on_host, on_card: None });
    };
    let weights = weights(longest.numel().max(on_cards.len()) as i64, longest.device())?;
    let weighted = |piece: &Tensor| {
        let weights = weights.f_narrow(0, 0, piece.numel() as i64)?;
        piece.f_to(weights.device())?.f_mul(&weights)?.f_sum(Kind::Int64)
    };
    let sums = on_cards.iter().map(weighted).collect::<Result<Vec<_>, _>>()?;
    // With the same weights again, two tensors' first two elements could trade places unseen.
    let others = number::add(&weights.f_narrow(0, 0, sums.len() as i64)?, 2.into())?;
    let sum = Tensor::f_stack(&sums, 0)?.f_mul(&others)?.f_sum(Kind::Int64)?;
    Ok(Checksum { on_host, on_card: Some(sum) })
}

/// An odd, scrambled 64-bit weight for each position. Words have at most 32 bits, so a change to
/// even their highest moves 33 bits of the wrapping sum.
fn weights(count: i64, device: tch::Device) -> Result<Tensor> {
    const GOLDEN: i64 = 0x9E37_79B9_7F4A_7C15_u64 as i64;
    let mut weights = number::arange(1, count + 1, (Kind::Int64, device))?;
    for _ in 0..2 {
        weights = number::mul(&weights, GOLDEN.into())?;
        weights = weights.f_bitwise_xor_tensor(&number::shift_right(&weights, 29.into())?)?;
    }
    number::or(&weights, 1.into())
}
