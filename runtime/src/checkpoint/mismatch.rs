//! The one error that lists every way in which a file does not fit a model.

use std::collections::BTreeMap;
use std::fmt::Write;

use rustc_hash::FxHashSet;

use super::keys::KeyRule;
use super::refused;
use crate::error::Error;
use crate::error::printable;
use crate::tree::TensorEntry;

/// Longer prefixes than this many segments are not suggested.
const DEEPEST_PREFIX: usize = 8;

#[derive(Default)]
pub(super) struct Mismatch {
    /// The model's paths that the file lacks, in the order of the fields.
    pub missing: Vec<String>,
    /// The file's keys that the model lacks, sorted, each with the path that the rules made of it.
    pub extra: Vec<(String, String)>,
    /// Paths that both have, with what is wrong.
    pub unfit: Vec<(String, String)>,
}

impl Error {
    /// After a load that did not fit: the model's paths that the file lacks.
    pub fn missing_keys(&self) -> Vec<&str> {
        self.mismatch().missing.iter().map(String::as_str).collect()
    }

    /// After such a load: the file's keys that the model lacks.
    pub fn unexpected_keys(&self) -> Vec<&str> {
        self.mismatch().extra.iter().map(|(key, _)| &**key).collect()
    }

    /// After such a load: the paths at which the file has a wrong shape, dtype or value.
    pub fn mismatched_keys(&self) -> Vec<&str> {
        self.mismatch().unfit.iter().map(|(path, _)| &**path).collect()
    }

    fn mismatch(&self) -> &Mismatch {
        self.data().unwrap_or(const { &Mismatch { missing: vec![], extra: vec![], unfit: vec![] } })
    }
}

impl Mismatch {
    pub fn is_empty(&self) -> bool {
        self.missing.is_empty() && self.extra.is_empty() && self.unfit.is_empty()
    }

    pub fn into_error(self, rows: &[TensorEntry], passed_over: &BTreeMap<String, String>) -> Error {
        let transient = rows.iter().filter(|row| row.transient);
        let transient: FxHashSet<_> = transient.map(|row| &row.path).collect();
        let missing = self.missing.iter().cloned();
        let extra = self.extra.iter().map(|(key, path)| match key == path {
            _ if transient.contains(path) => format!("{key} (the model's is transient)"),
            true => key.clone(),
            false => format!("{key} (read as {path})"),
        });
        let unfit = self.unfit.iter().map(|(path, fault)| format!("{path}: {fault}"));
        let others = passed_over.iter().filter(|_| !self.missing.is_empty());
        let others = others.map(|(key, name)| format!("{key}: {name}"));
        let sections: [(_, Vec<_>); 4] = [
            ("missing from the file", missing.collect()),
            ("not in the model", extra.collect()),
            ("mismatched", unfit.collect()),
            ("passed over, as neither dense tensors nor plain data", others.collect()),
        ];
        let mut message = String::from("it does not fit the model");
        for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            let _ = write!(message, "\n  {title} ({}):", lines.len());
            message.extend(lines.iter().map(|line| format!("\n    {}", printable(line))));
        }
        let help = match self.likely_prefix() {
            Some((rule, count)) => format!("`Checkpoint::open(path)?.{rule}` would match {count} more"),
            None => "`Checkpoint` can `rename` or `ignore` the file's keys, and `keep` the model's tensors".into(),
        };
        refused(format!("{message}\n  help: {help}")).with_data(self)
    }

    /// The change of prefix that turns the most extra keys into missing paths, and how many.
    fn likely_prefix(&self) -> Option<(KeyRule, usize)> {
        let missing: FxHashSet<_> = self.missing.iter().map(String::as_str).collect();
        let extra: FxHashSet<_> = self.extra.iter().map(|(_, path)| path.as_str()).collect();
        let mut votes = BTreeMap::<(&str, &str), usize>::new();
        for (prefix, _) in
            extra.iter().flat_map(|key| cuts(key)).filter(|cut| missing.contains(cut.1))
        {
            *votes.entry((prefix, "")).or_default() += 1;
        }
        for (prefix, _) in
            missing.iter().flat_map(|path| cuts(path)).filter(|cut| extra.contains(cut.1))
        {
            *votes.entry(("", prefix)).or_default() += 1;
        }
        let heads: BTreeMap<_, _> = self
            .missing
            .iter()
            .filter_map(|path| cuts(path).next())
            .map(|(head, rest)| (rest, head))
            .collect();
        for (from, rest) in extra.iter().filter_map(|key| cuts(key).next()) {
            if let Some(to) = heads.get(rest) {
                *votes.entry((from, to)).or_default() += 1;
            }
        }
        let (change, count) = votes.into_iter().rev().max_by_key(|&(_, count)| count)?;
        let rule = match change {
            (prefix, "") => KeyRule::StripPrefix(prefix.into()),
            ("", prefix) => KeyRule::AddPrefix(prefix.into()),
            (from, to) => KeyRule::rename(from, to),
        };
        Some((rule, count))
    }
}

/// The ways to cut `path` into a prefix and the rest.
fn cuts(path: &str) -> impl Iterator<Item = (&str, &str)> {
    path.match_indices('.').take(DEEPEST_PREFIX).map(|(dot, _)| (&path[..dot], &path[dot + 1..]))
}
