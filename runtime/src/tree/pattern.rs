//! Patterns that pick tensors by their paths.

use std::fmt;

use crate::error::{Error, ErrorKind, printable};

/// A path with wildcards, which picks the tensors at it and below it.
///
/// `*` stands for any part of one segment, and a segment `**` for any number of segments.
#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    segments: Vec<String>,
}

/// `path` without the spaces and dots that people type around one.
pub(crate) fn trim(path: &str) -> &str {
    path.trim().trim_matches('.')
}

impl Pattern {
    /// The empty pattern is the value itself, so it picks everything.
    pub fn new(text: &str) -> Self {
        Self { segments: trim(text).split_terminator('.').map(String::from).collect() }
    }

    /// Whether `path` is at or below this pattern.
    pub fn covers(&self, path: &str) -> bool {
        self.matches(path, Some("**"))
    }

    /// Whether this pattern reaches to the last segment of `path`, and spells something of it.
    pub fn names(&self, path: &str) -> bool {
        self.segments.last().is_some_and(|last| last.contains(|c| c != '*'))
            && self.matches(path, None)
    }

    fn matches(&self, path: &str, tail: Option<&str>) -> bool {
        let pattern = self.segments.iter().map(String::as_str).chain(tail);
        wildcard(pattern, path.split('.'), "**", |pattern, segment| {
            wildcard(pattern.bytes(), segment.bytes(), b'*', |a, b| a == b)
        })
    }

    /// The error for a pattern that covers none of `paths`, which are those of each `what`. It
    /// suggests the nearest pattern that would.
    pub fn unmatched<'a>(&self, what: &str, paths: impl IntoIterator<Item = &'a str>) -> Error {
        let paths: Vec<_> = paths.into_iter().collect();
        let hint = match self.nearest(&paths) {
            Some(near) => format!("did you mean `{near}`?"),
            None => "there are none".into(),
        };
        Error::new(ErrorKind::Invalid, printable(&format!("`{self}` matches no {what}: {hint}")))
    }

    fn nearest(&self, paths: &[&str]) -> Option<String> {
        let anywhere = format!("**.{self}");
        let pattern = Self::new(&anywhere);
        if paths.iter().any(|path| pattern.covers(path)) {
            return Some(anywhere);
        }
        let typed: String = self.to_string().to_lowercase().chars().take(256).collect();
        let places = paths.iter().flat_map(|path| {
            path.match_indices('.').map(|(dot, _)| &path[..dot]).take(32).chain([*path])
        });
        let nearest = places.min_by_key(|place| strsim::levenshtein(&typed, &place.to_lowercase()));
        nearest.map(String::from)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.segments.join("."))
    }
}

/// Whether `items` fit `pattern`, in which `star` stands for any run of them.
fn wildcard<T: PartialEq + Copy>(
    mut pattern: impl Iterator<Item = T> + Clone,
    mut items: impl Iterator<Item = T> + Clone,
    star: T,
    fits: impl Fn(T, T) -> bool,
) -> bool {
    // Only the latest star ever has to take more, so the time is at most the product of the lengths.
    let mut latest = None;
    loop {
        let expected = pattern.next();
        if expected == Some(star) {
            if pattern.clone().next().is_none() {
                return true;
            }
            latest = Some((pattern.clone(), items.clone()));
            continue;
        }
        match (expected, items.next()) {
            (None, None) => return true,
            (Some(expected), Some(item)) if fits(expected, item) => continue,
            _ => {}
        }
        let Some((after_star, rest)) = &mut latest else { return false };
        if rest.next().is_none() {
            return false;
        }
        (pattern, items) = (after_star.clone(), rest.clone());
    }
}
