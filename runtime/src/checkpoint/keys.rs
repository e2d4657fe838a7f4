//! Turns a file's keys into the model's paths.

use std::{borrow::Cow, fmt};

use crate::error::{Error, ErrorKind, Result};
use crate::tree::pattern::{Pattern, trim};

/// One step from a key towards a path.
pub(super) enum KeyRule {
    StripPrefix(String),
    AddPrefix(String),
    Rename(String, String),
    Ignore(Pattern),
}

impl KeyRule {
    pub fn rename(from: &str, to: &str) -> Self {
        Self::Rename(trim(from).into(), trim(to).into())
    }

    /// What this rule makes of `key`, if it changes it.
    fn apply(&self, key: &str) -> Option<String> {
        match self {
            Self::StripPrefix(prefix) => Some(key.strip_prefix(prefix)?.strip_prefix('.')?.into()),
            Self::AddPrefix(prefix) if !prefix.is_empty() => Some(format!("{prefix}.{key}")),
            Self::Rename(from, to) => rename(key, from, to),
            _ => None,
        }
    }
}

/// Replaces the first run of segments that is `from`. Each `*` in `to` takes what the next one in
/// `from` stood for.
fn rename(key: &str, from: &str, to: &str) -> Option<String> {
    let (segments, from): (Vec<_>, Vec<_>) = (key.split('.').collect(), from.split('.').collect());
    let fits =
        |run: &[&str]| run.iter().zip(&from).all(|(found, from)| found == from || *from == "*");
    let start = segments.windows(from.len()).position(fits)?;
    let (before, (run, after)) = (&segments[..start], segments[start..].split_at(from.len()));
    let mut starred = run.iter().zip(&from).filter(|(_, from)| **from == "*").map(|pair| *pair.0);
    let new = to
        .split_terminator('.')
        .map(|to| if to == "*" { starred.next().unwrap_or(to) } else { to });
    Some([before, &new.collect::<Vec<_>>(), after].concat().join("."))
}

/// Applies rules to keys, and notes which rules did anything.
pub(super) struct KeyMapper<'r> {
    rules: &'r [KeyRule],
    used: Vec<bool>,
}

impl<'r> KeyMapper<'r> {
    pub fn new(rules: &'r [KeyRule]) -> Self {
        Self { rules, used: vec![false; rules.len()] }
    }

    /// The path for `key`, or `None` if it is ignored under its name in the file or its new one.
    pub fn path<'k>(&mut self, key: &'k str) -> Option<Cow<'k, str>> {
        let (path, ignored) = self.translate(key);
        (!ignored).then_some(path)
    }

    /// The path for `key`, and whether it is ignored.
    pub fn translate<'k>(&mut self, key: &'k str) -> (Cow<'k, str>, bool) {
        let mut path = Cow::Borrowed(key);
        for (rule, used) in self.rules.iter().zip(&mut self.used) {
            if let Some(changed) = rule.apply(&path) {
                (path, *used) = (changed.into(), true);
            }
        }
        let mut ignored = false;
        for (rule, used) in self.rules.iter().zip(&mut self.used) {
            if matches!(rule, KeyRule::Ignore(pattern) if pattern.covers(key) || pattern.covers(&path))
            {
                (ignored, *used) = (true, true);
            }
        }
        (path, ignored)
    }

    /// Fails if a rule has applied to no key.
    pub fn check_all_used(&self) -> Result<()> {
        match self.rules.iter().zip(&self.used).find(|(_, used)| !**used) {
            Some((rule, _)) => {
                Err(Error::new(ErrorKind::Invalid, format!("`{rule}` matches no key")))
            }
            None => Ok(()),
        }
    }
}

/// As the call that made it.
impl fmt::Display for KeyRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StripPrefix(prefix) => write!(f, "strip_prefix({prefix:?})"),
            Self::AddPrefix(prefix) => write!(f, "add_prefix({prefix:?})"),
            Self::Rename(from, to) => write!(f, "rename({from:?}, {to:?})"),
            Self::Ignore(pattern) => write!(f, "ignore({:?})", pattern.to_string()),
        }
    }
}
