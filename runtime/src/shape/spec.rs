//! What a shape's type says, as values.

/// What a type says about one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AxisSpec {
    /// Its length, unless that is known only at run time.
    pub size: Option<usize>,
    /// Its name, if it has one.
    pub name: Option<&'static str>,
}

/// Whether a tensor with these `sizes` has a shape with these `axes`.
#[inline]
pub(crate) fn admits(axes: Option<&[AxisSpec]>, sizes: &[i64]) -> bool {
    axes.is_none_or(|axes| {
        axes.len() == sizes.len()
            && axes
                .iter()
                .zip(sizes)
                .all(|(axis, &size)| axis.size.is_none_or(|n| n as i64 == size))
    })
}

/// The product of the lengths that are in the type.
pub(super) const fn fixed_elements(axes: &[AxisSpec]) -> i128 {
    match axes {
        [] => 1,
        [AxisSpec { size: Some(size), .. }, rest @ ..] => *size as i128 * fixed_elements(rest),
        [_, rest @ ..] => fixed_elements(rest),
    }
}

/// How many of `axes` have this name.
pub(super) const fn count(axes: &[AxisSpec], name: &str) -> usize {
    match axes {
        [] => 0,
        [AxisSpec { name: Some(own), .. }, rest @ ..] => {
            equal(own.as_bytes(), name.as_bytes()) as usize + count(rest, name)
        }
        [_, rest @ ..] => count(rest, name),
    }
}

pub(super) const fn same_name(a: AxisSpec, b: AxisSpec) -> bool {
    matches!((a.name, b.name), (Some(a), Some(b)) if equal(a.as_bytes(), b.as_bytes()))
}

const fn equal(a: &[u8], b: &[u8]) -> bool {
    let mut i = 0;
    while i < a.len() && i < b.len() && a[i] == b[i] {
        i += 1;
    }
    i == a.len() && i == b.len()
}
