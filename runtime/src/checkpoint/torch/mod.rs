//! The files of `torch.save`: a pickle that describes tensors, and their storages beside it.
//!
//! Since PyTorch 1.6 those are entries of a zip archive. Before, they followed each other in one file.

mod flatten;
mod pickle;
mod tensors;

use std::io::{BufReader, Read, Seek};

use rustc_hash::FxHashMap;
use zip::{CompressionMethod, ZipArchive};

use self::pickle::Pickle;
use super::header::MAX_LEN;
use super::refused;
use super::stored::Listing;
use crate::error::{Result, printable};
use crate::sys::medium::Medium;

/// The number that the older format starts with, as it is in its pickle.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// What a file of `len` bytes that begins with `start` holds, if it is a zip archive or a pickle.
pub(super) fn read(medium: &Medium<'_>, start: &[u8], len: u64) -> Option<Result<Listing>> {
    let listing = match start {
        [b'P', b'K', 3, 4, ..] => archive(medium, len),
        [0x80, 2..=5, ..] if start.windows(MAGIC.len()).any(|part| part == MAGIC) => {
            sequence(medium, len)
        }
        [0x80, 2..=5, ..] => Err("it is a pickle, but not one that `torch.save` wrote".into()),
        _ => return None,
    };
    Some(listing.map_err(|fault| refused(printable(&fault))))
}

/// The pickle at `start`, which must end before `end`, and where it does.
fn pickle(medium: &Medium<'_>, start: u64, end: u64) -> Result<(Pickle, u64), String> {
    let limit = end.min(start.saturating_add(MAX_LEN));
    let mut input = BufReader::new(medium.reader(start, limit));
    let parsed = pickle::parse(&mut input);
    match (parsed, input.stream_position().map_err(|error| error.to_string())?) {
        (Ok(pickle), position) => Ok((pickle, position)),
        (_, position) if position == limit && limit < end => {
            Err(format!("its pickle is too large: the limit is {MAX_LEN} bytes"))
        }
        (Err(fault), _) => Err(format!("its pickle is damaged: {fault}")),
    }
}

fn archive(medium: &Medium<'_>, len: u64) -> Result<Listing, String> {
    let damaged = |error| format!("it is a zip archive that is truncated or damaged: {error}");
    let mut zip = ZipArchive::new(BufReader::new(medium.reader(0, len))).map_err(damaged)?;
    // Every entry is in one folder, which has the name that the file first had.
    let folder = zip.file_names().flatten().find_map(|name| {
        let folder = name.strip_suffix("/data.pkl")?;
        (!folder.contains('/')).then(|| folder.to_owned())
    });
    let folder = folder.ok_or("it is a zip archive, but not one that `torch.save` wrote")?;
    let has = |name| zip.index_for_name(&format!("{folder}/{name}")).is_some();
    if has("constants.pkl") {
        return Err(
            "it is TorchScript, or a `VarStore`'s `.ot`: save the model's `state_dict()`, or \
                    save the store under a name that ends in `.safetensors`"
                .into(),
        );
    }
    let has_order = has("byteorder");
    let mut locate = |name: &str| {
        let index = zip.index_for_name(&format!("{folder}/{name}"));
        let entry = zip.by_index_raw(index.ok_or(format!("it lacks its entry `{name}`"))?);
        let entry = entry.map_err(damaged)?;
        if entry.compression() != CompressionMethod::Stored || entry.encrypted() {
            return Err(format!(
                "its entry `{name}` is compressed or encrypted: save it again with `torch.save`"
            ));
        }
        let start = entry.data_start().filter(|start| start.saturating_add(entry.size()) <= len);
        Ok((start.ok_or(format!("its entry `{name}` reaches past its end"))?, entry.size()))
    };
    if has_order && locate("byteorder")?.1 == "big".len() as u64 {
        return Err(BIG_ENDIAN.into());
    }
    let (start, size) = locate("data.pkl")?;
    flatten::flatten(&pickle(medium, start, start + size)?.0, &mut |key| {
        locate(&format!("data/{key}"))
    })
}

const BIG_ENDIAN: &str = "it was written on a big-endian machine: load and save it in PyTorch here";

/// Five pickles: the magic number, a version, facts about the writer, the data, and the storages' keys.
/// Then each storage follows the number of its elements. Those are little-endian on any machine.
fn sequence(medium: &Medium<'_>, len: u64) -> Result<Listing, String> {
    let start = (0..3).try_fold(0, |start, _| pickle(medium, start, len).map(|(_, end)| end))?;
    let (data, end) = pickle(medium, start, len)?;
    let (keys, mut position) = pickle(medium, end, len)?;
    let storages = (0..data.values.len()).filter_map(|id| data.storage(id));
    let short = storages.filter(|storage| storage.key.len() <= 64);
    let widths: FxHashMap<_, _> = short.map(|storage| (storage.key, storage.width)).collect();
    let mut places = FxHashMap::default();
    for &key in keys.list(keys.root).ok_or("its list of storages is damaged")? {
        let key = keys.text(key).unwrap_or_default();
        let width = widths.get(key).ok_or(format!("its storage `{key}` is of an unknown kind"))?;
        let mut count = [0; 8];
        let read = medium.reader(position, len).read_exact(&mut count);
        let size = read.ok().and_then(|()| u64::from_le_bytes(count).checked_mul(*width));
        let size = size.filter(|&size| size <= len - position - 8);
        let size = size.ok_or(format!("it is truncated in its storage `{key}`"))?;
        places.insert(key, (position + 8, size));
        position += 8 + size;
    }
    flatten::flatten(&data, &mut |key| {
        places.get(key).copied().ok_or(format!("it lacks its storage `{key}`"))
    })
}
