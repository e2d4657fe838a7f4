//! The header of a safetensors file.
//!
//! The `safetensors` crate has its entries and checks them. The JSON object around those is read and
//! written here, since that crate's own drops a repeated key, names no key in an error, and writes
//! the metadata in an order that differs from run to run.

use std::{collections::BTreeMap, fmt, io::Read};

use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::de::{Deserialize, Deserializer, Error as _, MapAccess, Visitor};
use serde::ser::{Serialize, SerializeMap, Serializer};
use tch::Kind;

use super::convert::FileDType;
use super::refused;
use super::stored::{Listing, StoredTensor};
use crate::error::printable;
use crate::error::{Error, Result};
use crate::sys::medium::Medium;

/// The format's own limit on a header, in bytes. An index has the same.
pub(super) const MAX_LEN: u64 = 100_000_000;

/// The size of the number that a file starts with, and the alignment of the data that we write.
const WORD: usize = 8;

pub(super) const METADATA: &str = "__metadata__";

/// The entry of the metadata that the transformers library asks for.
pub(super) const FORMAT: (&str, &str) = ("format", "pt");

const DTYPES: [(Dtype, Kind); 15] = [
    (Dtype::F32, Kind::Float),
    (Dtype::BF16, Kind::BFloat16),
    (Dtype::F16, Kind::Half),
    (Dtype::F64, Kind::Double),
    (Dtype::I64, Kind::Int64),
    (Dtype::I32, Kind::Int),
    (Dtype::I16, Kind::Int16),
    (Dtype::I8, Kind::Int8),
    (Dtype::U8, Kind::Uint8),
    (Dtype::BOOL, Kind::Bool),
    (Dtype::C64, Kind::ComplexFloat),
    (Dtype::F8_E5M2, Kind::Float8e5m2),
    (Dtype::F8_E4M3, Kind::Float8e4m3fn),
    (Dtype::F8_E5M2FNUZ, Kind::Float8e5m2fnuz),
    (Dtype::F8_E4M3FNUZ, Kind::Float8e4m3fnuz),
];

fn file_dtype(dtype: Dtype) -> FileDType {
    let known = DTYPES.iter().find(|pair| pair.0 == dtype);
    known.map_or(FileDType::Other(dtype), |pair| FileDType::Tch(pair.1))
}

/// Whether a file that begins with `start` may be safetensors. Any other format's first bytes make a
/// length that is far too large.
pub(super) fn may_start(start: &[u8]) -> bool {
    start.first_chunk().is_none_or(|word| u64::from_le_bytes(*word) <= MAX_LEN)
}

pub(super) fn dtype_of(kind: Kind) -> Option<Dtype> {
    DTYPES.iter().find(|pair| pair.1 == kind).map(|pair| pair.0)
}

#[derive(Default)]
pub(super) struct Header {
    pub metadata: BTreeMap<String, String>,
    /// In the order of their data.
    pub tensors: Vec<(String, TensorInfo)>,
}

impl Header {
    /// Reads and checks the header of a file of `len` bytes that begins with `start`.
    pub fn read(file: &Medium<'_>, start: &[u8], len: u64) -> Result<Listing> {
        let header_len = declared_len(start, len).map_err(refused)?;
        let mut json = vec![0; header_len as usize];
        file.reader(WORD as u64, len).read_exact(&mut json).map_err(Error::io)?;
        let damaged = |error: &dyn fmt::Display| {
            refused(format!("its header is damaged: {}", printable(&error.to_string())))
        };
        let json = str::from_utf8(&json).map_err(|error| damaged(&error))?;
        let mut header: Self = serde_json::from_str(json).map_err(|error| damaged(&error))?;
        header.tensors.sort_by_key(|(_, info)| info.data_offsets);
        let data_start = WORD as u64 + header_len;
        header.check(len - data_start).map_err(refused)?;
        let stored = |(key, TensorInfo { dtype, shape, data_offsets: (first, end) })| {
            let (dtype, offset) = (file_dtype(dtype), data_start + first as u64);
            StoredTensor { key, dtype, shape, shard: 0, offset, bytes: end - first, view: None }
        };
        // `format` names no tie, even if some tensor's key is `pt`.
        let mut aliases = header.metadata.clone();
        aliases.retain(|key, value| (key.as_str(), value.as_str()) != FORMAT);
        let tensors = header.tensors.into_iter().map(stored).collect();
        Ok(Listing { tensors, metadata: header.metadata, aliases, ..Listing::default() })
    }

    /// Checks that the tensors cover exactly `data_len` bytes, each once.
    fn check(&self, data_len: u64) -> Result<(), String> {
        let covered = Metadata::new(None, self.tensors.clone()).map_err(|error| {
            // Only the crate's error for a gap or an overlap names the tensor.
            let wrong_size = self.tensors.iter().find(|(_, info)| {
                let data_offsets = (0, info.data_offsets.1.wrapping_sub(info.data_offsets.0));
                Metadata::new(None, vec![(String::new(), TensorInfo { data_offsets, ..info.clone() })]).is_err()
            });
            let fault = wrong_size.map_or(error.to_string(), |(key, TensorInfo { dtype, shape, data_offsets })| {
                format!("`{key}` is {dtype} of shape {shape:?}, which does not fit its bytes {data_offsets:?}")
            });
            format!("its header is inconsistent: {}", printable(&fault))
        });
        let covered = covered?.data_len();
        let fault = match data_len.cmp(&(covered as u64)) {
            std::cmp::Ordering::Equal => return Ok(()),
            std::cmp::Ordering::Less => "truncated",
            std::cmp::Ordering::Greater => "oversized",
        };
        Err(format!(
            "it is {fault}: its header lists {covered} bytes of data, and it has {data_len}"
        ))
    }

    /// All that precedes the data.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; WORD];
        serde_json::to_writer(&mut bytes, self).map_err(|error| refused(error.to_string()))?;
        bytes.resize(bytes.len().next_multiple_of(WORD), b' ');
        let len = (bytes.len() - WORD) as u64;
        if len > MAX_LEN {
            return Err(refused(too_large(len)));
        }
        bytes[..WORD].copy_from_slice(&len.to_le_bytes());
        Ok(bytes)
    }
}

fn too_large(len: u64) -> String {
    format!("its header of {len} bytes is too large: the format allows {MAX_LEN}")
}

/// The length of the header of a file that begins with `start`, or what the file is instead.
fn declared_len(start: &[u8], file_len: u64) -> Result<u64, String> {
    let Some((word, rest)) = start.split_first_chunk::<WORD>() else {
        let fault = if start.is_empty() { "empty" } else { "truncated" };
        return Err(format!("it is {fault}: it has {file_len} bytes"));
    };
    let len = u64::from_le_bytes(*word);
    if len <= MAX_LEN {
        return match len <= file_len - WORD as u64 {
            true => Ok(len),
            false => Err(format!(
                "it is truncated: its header alone is {len} bytes, and it has {file_len}"
            )),
        };
    }
    Err(match start.trim_ascii_start() {
        text if is_lfs_pointer(text) => LFS_POINTER.into(),
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file, not safetensors".into(),
        [b'<', b'!' | b'?' | b'h' | b'H', ..] => {
            "it is a web page, not safetensors: download the file itself".into()
        }
        _ if rest.starts_with(b"{\"") => too_large(len),
        [b'{', ..] => "it is JSON, not safetensors: the name of an index ends in `.json`".into(),
        _ => format!("it is not a safetensors file, or {}", too_large(len)),
    })
}

pub(super) const LFS_POINTER: &str =
    "it is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository";

pub(super) fn is_lfs_pointer(start: &[u8]) -> bool {
    start.starts_with(b"version https://git-lfs")
}

impl Serialize for Header {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry(METADATA, &self.metadata)?;
        self.tensors.iter().try_for_each(|(key, info)| map.serialize_entry(key, info))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            let at = |error| A::Error::custom(format_args!("in `{key}`: {error}"));
            if key == METADATA {
                self.metadata = map.next_value::<Option<_>>().map_err(at)?.unwrap_or_default();
            } else {
                let info = map.next_value().map_err(at)?;
                self.tensors.push((key, info));
            }
        }
        Ok(self)
    }
}
