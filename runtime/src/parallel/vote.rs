//! Finding out from one sum whether all ranks have the same value.

use std::hash::{DefaultHasher, Hash, Hasher};

/// The numbers that a rank adds to the sum: two 16-bit parts of a hash, each with its square.
pub(super) type Vote = [f64; 4];

/// A hash that is the same in every process of one program.
pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(super) fn of(value: impl Hash) -> Vote {
    let hash = hash(value);
    let [a, b] = [0, 16].map(|shift| f64::from((hash >> shift) as u16));
    [a, a * a, b, b * b]
}

/// Whether the votes that add up to `sum` are all alike, which is when they have no variance. The
/// arithmetic is exact, so every rank gets the same answer.
pub(super) fn is_unanimous(sum: &[f64], ranks: usize) -> bool {
    sum.chunks(2).all(|part| (part[0] as u128).pow(2) == ranks as u128 * part[1] as u128)
}
