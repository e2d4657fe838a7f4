//! Pairs a model's tensors with a file's, and finds every problem before anything is written.

use rustc_hash::{FxHashMap, FxHashSet};

use super::convert::{self, Conversion};
use super::files::{Files, Stored};
use super::keys::{Rule, Translator};
use super::mismatch::Mismatch;
use super::read::{self, Read};
use super::{LeftOut, Slot, slots};
use crate::dtype;
use crate::error::Result;
use crate::inventory::Entry;
use crate::pattern::Pattern;

/// What the user has said about a load.
#[derive(Default)]
pub(super) struct Terms {
    pub rules: Vec<Rule>,
    /// The model's tensors that stay as they are.
    pub kept: Vec<Pattern>,
    pub partial: bool,
}

pub(super) struct Plan<'a> {
    pub reads: Vec<Read<'a>>,
    pub left_out: LeftOut,
}

/// `applied` says which patterns given to `keep` are known to have had an effect.
pub(super) fn plan<'a>(
    files: &'a Files,
    entries: &'a [Entry],
    terms: &Terms,
    applied: &[bool],
) -> Result<Plan<'a>> {
    let (slots, by_path) = slots(entries)?;
    let mut kept = kept(&slots, &terms.kept, applied)?;
    for slot in slots.iter().filter(|slot| slot.follows) {
        let base = slot.entry.view_of.and_then(|base| by_path.get(entries[base].path.as_str()));
        kept[slot.first] |= base.is_some_and(|&base| kept[slots[base].first]);
    }
    let mut mismatch = Mismatch::default();
    let mut translator = Translator::new(&terms.rules);
    let offers = offers(files, &by_path, &mut translator, &mut mismatch);
    mismatch.extra.retain(|(_, path)| !terms.kept.iter().any(|pattern| pattern.covers(path)));

    // Everything here is indexed by the first slot of a tie.
    let (mut reads, mut offered) = (vec![None::<Read<'a>>; slots.len()], kept.clone());
    for (slot, offer) in slots.iter().zip(offers) {
        let Some(stored) = offer.filter(|_| !kept[slot.first]) else { continue };
        offered[slot.first] = true;
        slot.facts.expect_writable().map_err(|error| error.at(&slot.entry.path))?;
        let fault = match (fit(slot, stored, files)?, reads[slot.first]) {
            (Err(fault), _) => fault,
            (Ok(read), Some(first)) if !read::same_values(files, &first, &read)? => {
                contradicts(&first)
            }
            (Ok(read), _) => {
                reads[slot.first].get_or_insert(read);
                continue;
            }
        };
        mismatch.unfit.push((slot.entry.path.clone(), fault));
    }
    let missing = slots.iter().filter(|slot| !slot.follows && !offered[slot.first]);
    mismatch.missing = missing.map(|slot| slot.entry.path.clone()).collect();
    let reads: Vec<_> = reads.into_iter().flatten().collect();
    let close: Vec<_> = reads.iter().copied().filter(|read| read.may_overlap).collect();
    for (read, other) in read::contradictions(files, &close)? {
        let fault = match read == other {
            true => "it is a view that repeats its elements, and the file's do not repeat".into(),
            false => contradicts(&close[other]),
        };
        mismatch.unfit.push((close[read].entry.path.clone(), fault));
    }

    let allowed = terms.partial && mismatch.unfit.is_empty() && !reads.is_empty();
    if !(allowed || mismatch.is_empty()) {
        return Err(mismatch.to_error(entries));
    }
    // A strict load that fits has shown that a rule without effect was not needed.
    if terms.partial {
        translator.check_all_used()?;
    }
    let unused = mismatch.extra.into_iter().map(|(key, _)| key).collect();
    Ok(Plan { reads, left_out: LeftOut { missing: mismatch.missing, unused } })
}

fn contradicts(other: &Read<'_>) -> String {
    format!("it is tied to `{}`, but the file gives them different values", other.entry.path)
}

/// For the first slot of each tie, whether a pattern covers any of its paths.
fn kept(slots: &[Slot<'_>], patterns: &[Pattern], applied: &[bool]) -> Result<Vec<bool>> {
    let mut kept = vec![false; slots.len()];
    for (pattern, applied) in patterns.iter().zip(applied) {
        let mut covered = slots.iter().filter(|slot| pattern.covers(&slot.entry.path)).peekable();
        if !applied && covered.peek().is_none() {
            let paths = slots.iter().map(|slot| slot.entry.path.as_str());
            return Err(pattern.unmatched("tensor of the model", paths));
        }
        covered.for_each(|slot| kept[slot.first] = true);
    }
    Ok(kept)
}

/// The file's tensor for each slot. Notes the keys that have no slot, or that compete for one.
fn offers<'a>(
    files: &'a Files,
    by_path: &FxHashMap<&str, usize>,
    translator: &mut Translator<'_>,
    mismatch: &mut Mismatch,
) -> Vec<Option<&'a Stored>> {
    let mut offers = vec![None::<&Stored>; by_path.len()];
    for stored in &files.tensors {
        let Some(path) = translator.path(&stored.key) else { continue };
        match by_path.get(&*path).map(|&slot| offers[slot].replace(stored)) {
            None => mismatch.extra.push((stored.key.clone(), path.into())),
            Some(None) => {}
            Some(Some(rival)) => {
                let fault = format!("both `{}` and `{}` are read as it", rival.key, stored.key);
                mismatch.unfit.push((path.into(), fault));
            }
        }
    }
    // A tie's other names are in the metadata, each with the key that the data is under.
    let mut aliases = FxHashMap::<&str, Vec<&str>>::default();
    files.metadata.iter().for_each(|(alias, key)| aliases.entry(key).or_default().push(alias));
    let mut aliased = FxHashSet::default();
    for stored in &files.tensors {
        for alias in aliases.get(stored.key.as_str()).into_iter().flatten() {
            let slot = translator.path(alias).and_then(|path| by_path.get(&*path));
            if let Some(offer @ None) = slot.map(|&slot| &mut offers[slot]) {
                *offer = Some(stored);
                aliased.insert(&stored.key);
            }
        }
    }
    mismatch.extra.retain(|(key, _)| !aliased.contains(key));
    mismatch.extra.sort_unstable();
    offers
}

/// The read of `stored` into `slot`, or why there can be none.
pub(super) fn fit<'a>(
    slot: &Slot<'a>,
    stored: &'a Stored,
    files: &Files,
) -> Result<Result<Read<'a>, String>> {
    let (facts, to) = (&slot.facts, slot.kind);
    let (sizes, shape) = (facts.sizes(), &stored.info.shape);
    let conversion = Conversion::between(stored.info.dtype, to, sizes.is_empty());
    let mut faults = Vec::new();
    // Early versions of PyTorch stored a scalar as a vector, and it still loads those.
    let old_scalar = sizes.is_empty() && shape == &[1];
    if !old_scalar && !sizes.iter().map(|&size| size as usize).eq(shape.iter().copied()) {
        let transposed = shape.len() == 2
            && sizes.iter().rev().map(|&size| size as usize).eq(shape.iter().copied());
        let note = if transposed { " (transposed)" } else { "" };
        faults.push(format!("shape {sizes:?} in the model, {shape:?} in the file{note}"));
    }
    if conversion.is_none() {
        let found = convert::name(stored.info.dtype);
        faults.push(format!("dtype {} in the model, {found} in the file", dtype::name(to)));
    }
    let Some(conversion) = conversion.filter(|_| faults.is_empty()) else {
        return Ok(Err(faults.join("; ")));
    };
    let whole =
        facts.dense && facts.elements * to.elt_size_in_bytes() as i64 == facts.storage_bytes;
    let (fills, may_overlap) = (whole.then_some(facts.storage), slot.shared || !facts.dense);
    let read = Read { entry: slot.entry, stored, conversion, to, fills, may_overlap };
    Ok(read.fault(files)?.map_or(Ok(read), Err))
}
