//! Advances the host's generator past a draw without making its numbers.
//!
//! The generator is a Mersenne Twister, and stepping its state is a small part of drawing from it.

use super::Distribution;
use super::log::HOST;
use crate::error::Result;
use crate::sys::generator;

/// The number of words in the state, and the distance between those that a step combines.
const WORDS: usize = 624;
const SPAN: usize = 397;

/// Where `get_rng_state` has the number of words left, the position of the next, and the words, each of
/// those in 8 bytes.
const LEFT: usize = 8;
const NEXT: usize = 16;
const STATE: usize = 24;

/// libtorch draws normal samples in blocks of this many, and the last block anew if it is not whole.
const BLOCK: usize = 16;

/// Leaves the generator where it would be after filling a vector like `result` from `distribution`.
pub(super) fn skip(distribution: Distribution, result: &tch::Tensor) -> Result<()> {
    let count = result.numel();
    let draw = |count: usize| -> Result<Vec<u8>> {
        let place = (result.f_kind()?, tch::Device::Cpu);
        drop(distribution.fill(&mut tch::Tensor::f_empty([count as i64], place)?)?);
        Ok(generator::state(HOST)?.try_into()?)
    };
    if count < WORDS * BLOCK {
        return draw(count).map(drop);
    }
    // One block shows how many words each takes, which depends on the dtype. The end is really drawn.
    let (before, mut state) = (draw(BLOCK)?, draw(BLOCK)?);
    let per_block = (number(&state, NEXT) + WORDS - number(&before, NEXT)) % WORDS;
    advance(&mut state, (count / BLOCK - 3) * per_block);
    generator::set_state(HOST, &tch::Tensor::f_from_slice(&state)?)?;
    draw(BLOCK + count % BLOCK).map(drop)
}

fn number(state: &[u8], at: usize) -> usize {
    u32::from_le_bytes(*state[at..].first_chunk().expect("it is within the state")) as usize
}

/// Advances a state that has been drawn from by `count` words.
fn advance(state: &mut [u8], count: usize) {
    let mut words: [u32; WORDS] =
        std::array::from_fn(|word| number(state, STATE + 8 * word) as u32);
    let last = number(state, NEXT) + count - 1;
    (0..last / WORDS).for_each(|_| twist(&mut words));
    let next = (last % WORDS + 1) as u32;
    let words = words.into_iter().enumerate().map(|(word, value)| (STATE + 8 * word, value));
    for (at, value) in words.chain([(NEXT, next), (LEFT, WORDS as u32 + 1 - next)]) {
        state[at..at + 4].copy_from_slice(&value.to_le_bytes());
    }
}

fn twist(words: &mut [u32; WORDS]) {
    let mix = |own: u32, next: u32| {
        (own & 0x8000_0000 | next & 0x7fff_ffff) >> 1 ^ (next & 1).wrapping_neg() & 0x9908_b0df
    };
    for index in 0..WORDS - SPAN {
        words[index] = words[index + SPAN] ^ mix(words[index], words[index + 1]);
    }
    for index in WORDS - SPAN..WORDS - 1 {
        words[index] = words[index + SPAN - WORDS] ^ mix(words[index], words[index + 1]);
    }
    words[WORDS - 1] = words[SPAN - 1] ^ mix(words[WORDS - 1], words[0]);
}
