//! What a file says about its tensors, whatever its format.

use std::collections::BTreeMap;

use tch::Kind;

use super::convert::FileDType;

/// A tensor in a checkpoint, in the list that [`tensors`](super::Checkpoint::tensors) gives.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    pub(super) key: String,
    pub(super) dtype: FileDType,
    pub(super) shape: Vec<usize>,
    /// Which of the checkpoint's files it is in.
    pub(super) shard: usize,
    /// Where its first element is in that file.
    pub(super) offset: u64,
    /// How many bytes there are from that to the end of its last.
    pub(super) bytes: usize,
    /// `None` if those bytes are its values in row-major order.
    pub(super) view: Option<Box<StoredView>>,
}

/// How a tensor that PyTorch saved lies in its storage.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct StoredView {
    pub strides: Vec<i64>,
    /// Its values are the conjugates, or the negatives, of what is stored.
    pub conjugate: bool,
    pub negative: bool,
}

impl StoredTensor {
    /// Its name in the file.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its dtype, unless tch has no name for that, as for `U32`.
    pub fn dtype(&self) -> Option<Kind> {
        self.dtype.kind()
    }

    /// Its dtype as text, such as `bf16`.
    pub fn dtype_name(&self) -> String {
        self.dtype.to_string()
    }

    /// Whether the two keys are names for the very same bytes, read alike.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        (self.shard, self.offset, self.dtype, &self.shape, &self.view)
            == (other.shard, other.offset, other.dtype, &other.shape, &other.view)
    }
}

/// What one or several files hold.
#[derive(Default)]
pub(super) struct Listing {
    /// In the order of the files and their data.
    pub tensors: Vec<StoredTensor>,
    pub metadata: BTreeMap<String, String>,
    /// Each further name of a tie, with the key that its data is under.
    pub aliases: BTreeMap<String, String>,
    /// The keys that hold neither a tensor nor plain data, each with the name of what they do hold.
    pub passed_over: BTreeMap<String, String>,
}
