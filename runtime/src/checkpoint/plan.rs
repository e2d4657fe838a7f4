//! Pairs a model's tensors with a file's, and finds every problem before anything is written.

use rustc_hash::{FxHashMap, FxHashSet};

use super::convert::Conversion;
use super::files::Files;
use super::keys::{KeyMapper, KeyRule};
use super::mismatch::Mismatch;
use super::read::{self, Read};
use super::stored::StoredTensor;
use super::values::Values;
use super::{ModelTensor, targets};
use crate::dtype;
use crate::error::Result;
use crate::tree::TensorEntry;
use crate::tree::pattern::Pattern;

/// What the user has said about a load.
#[derive(Default)]
pub(super) struct LoadOptions {
    pub rules: Vec<KeyRule>,
    /// The model's tensors that stay as they are.
    pub kept: Vec<Pattern>,
    pub partial: bool,
}

/// What [`load_partial`](super::Checkpoint::load_partial) left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeftOut {
    /// The model's paths that the file lacks, in the order of the fields. They keep their values.
    pub missing: Vec<String>,
    /// The file's keys that the model lacks, sorted.
    pub unused: Vec<String>,
}

pub(super) struct LoadPlan<'a> {
    pub reads: Vec<Read<'a>>,
    pub left_out: LeftOut,
}

/// `applied[i]` is true if the i-th `keep` pattern has already matched an optimizer's state.
pub(super) fn plan<'a>(
    files: &'a Files<'a>,
    rows: &'a [TensorEntry],
    options: &LoadOptions,
    applied: &[bool],
) -> Result<LoadPlan<'a>> {
    let (targets, by_path) = targets(rows)?;
    let mut kept = kept(&targets, &options.kept, applied)?;
    for target in targets.iter().filter(|target| !target.row.is_saved()) {
        let base = target.row.view_of.and_then(|base| by_path.get(rows[base].path.as_str()));
        kept[target.first] |= base.is_some_and(|&base| kept[targets[base].first]);
    }
    let mut mismatch = Mismatch::default();
    let mut mapper = KeyMapper::new(&options.rules);
    let contents = contents(files, &by_path, &mut mapper, &mut mismatch);
    mismatch.extra.retain(|(_, path)| !options.kept.iter().any(|pattern| pattern.covers(path)));

    // Everything here is indexed by the first tensor of a tie.
    let (mut reads, mut present) = (vec![None::<Read<'a>>; targets.len()], kept.clone());
    for (target, content) in targets.iter().zip(contents) {
        let Some(stored) = content.filter(|_| !kept[target.first]) else { continue };
        present[target.first] = true;
        target.meta.expect_writable().map_err(|error| error.at(&target.row.path))?;
        let fault = match (fit(target, stored, files)?, reads[target.first]) {
            (Err(fault), _) => fault,
            (Ok(read), Some(first)) if !read::same_values(files, first.values, read.values)? => {
                contradicts(&first)
            }
            (Ok(read), _) => {
                reads[target.first].get_or_insert(read);
                continue;
            }
        };
        mismatch.unfit.push((target.row.path.clone(), fault));
    }
    let missing = targets.iter().filter(|target| target.row.is_saved() && !present[target.first]);
    mismatch.missing = missing.map(|target| target.row.path.clone()).collect();
    let reads: Vec<_> = reads.into_iter().flatten().collect();
    let close: Vec<_> = reads.iter().copied().filter(|read| read.may_overlap).collect();
    for (read, other) in read::contradictions(files, &close)? {
        let fault = match read == other {
            true => "it is a view that repeats its elements, and the file's do not repeat".into(),
            false => contradicts(&close[other]),
        };
        mismatch.unfit.push((close[read].row.path.clone(), fault));
    }

    let allowed = options.partial && mismatch.unfit.is_empty() && !reads.is_empty();
    if !(allowed || mismatch.is_empty()) {
        return Err(mismatch.into_error(rows, &files.listing.passed_over));
    }
    // A strict load that fits has shown that a rule without effect was not needed.
    if options.partial {
        mapper.check_all_used()?;
    }
    let unused = mismatch.extra.into_iter().map(|(key, _)| key).collect();
    Ok(LoadPlan { reads, left_out: LeftOut { missing: mismatch.missing, unused } })
}

fn contradicts(other: &Read<'_>) -> String {
    format!("it is tied to `{}`, but the file gives them different values", other.row.path)
}

/// For the first tensor of each tie, whether a pattern covers any of its paths.
fn kept(targets: &[ModelTensor<'_>], patterns: &[Pattern], applied: &[bool]) -> Result<Vec<bool>> {
    let mut kept = vec![false; targets.len()];
    for (pattern, applied) in patterns.iter().zip(applied) {
        let mut covered =
            targets.iter().filter(|target| pattern.covers(&target.row.path)).peekable();
        if !applied && covered.peek().is_none() {
            let paths = targets.iter().map(|target| target.row.path.as_str());
            return Err(pattern.unmatched("tensor of the model", paths));
        }
        covered.for_each(|target| kept[target.first] = true);
    }
    Ok(kept)
}

/// The file's entry for each model tensor. Records the keys that match none, or the same one.
fn contents<'a>(
    files: &'a Files<'a>,
    by_path: &FxHashMap<&str, usize>,
    mapper: &mut KeyMapper<'_>,
    mismatch: &mut Mismatch,
) -> Vec<Option<&'a StoredTensor>> {
    let mut contents = vec![None::<&StoredTensor>; by_path.len()];
    for stored in &files.listing.tensors {
        let Some(path) = mapper.path(&stored.key) else { continue };
        match by_path.get(&*path).map(|&target| contents[target].replace(stored)) {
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
    files
        .listing
        .aliases
        .iter()
        .for_each(|(alias, key)| aliases.entry(key).or_default().push(alias));
    let mut aliased = FxHashSet::default();
    for stored in &files.listing.tensors {
        for alias in aliases.get(stored.key.as_str()).into_iter().flatten() {
            let target = mapper.path(alias).and_then(|path| by_path.get(&*path));
            if let Some(content @ None) = target.map(|&target| &mut contents[target]) {
                *content = Some(stored);
                aliased.insert(&stored.key);
            }
        }
    }
    mismatch.extra.retain(|(key, _)| !aliased.contains(key));
    mismatch.extra.sort_unstable();
    contents
}

/// The read of `stored` into `target`, or why there can be none.
pub(super) fn fit<'a>(
    target: &ModelTensor<'a>,
    stored: &'a StoredTensor,
    files: &Files<'_>,
) -> Result<Result<Read<'a>, String>> {
    let (meta, to) = (&target.meta, target.kind);
    let (sizes, shape) = (meta.sizes(), &stored.shape);
    let conversion = Conversion::between(stored.dtype, to, sizes.is_empty());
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
        let found = stored.dtype;
        faults.push(format!("dtype {} in the model, {found} in the file", dtype::name(to)));
    }
    let Some(conversion) = conversion.filter(|_| faults.is_empty()) else {
        return Ok(Err(faults.join("; ")));
    };
    let whole = meta.dense && meta.elements * to.elt_size_in_bytes() as i64 == meta.storage_bytes;
    let (fills, may_overlap) =
        (whole.then_some(meta.storage), target.row.shares_storage || !meta.dense);
    let read =
        Read { row: target.row, values: Values { stored, conversion, to }, fills, may_overlap };
    Ok(read.values.fault(files.shard(stored))?.map_or(Ok(read), Err))
}
