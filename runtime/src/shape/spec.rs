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
pub(crate) fn admits(axes: Option<&[AxisSpec]>, sizes: &[i64]) -> bool {
    axes.is_none_or(|axes| {
        axes.len() == sizes.len()
            && axes
                .iter()
                .zip(sizes)
                .all(|(axis, &size)| axis.size.is_none_or(|n| n as i64 == size))
    })
}

/// `axes` as they are written in `shape![..]`, for messages.
pub(crate) fn describe(axes: Option<&[AxisSpec]>) -> String {
    let axis = |axis: &AxisSpec| match (axis.name, axis.size) {
        (Some(name), _) => name.into(),
        (None, Some(size)) => size.to_string(),
        (None, None) => "Dyn".into(),
    };
    axes.map_or("AnyShape".into(), |axes| {
        format!("[{}]", axes.iter().map(axis).collect::<Vec<_>>().join(", "))
    })
}
