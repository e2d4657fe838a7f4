//! Shapes.

/// What a type says about one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AxisSpec {
    /// Its length, unless that is known only at run time.
    pub size: Option<usize>,
    /// Its name, if it has one.
    pub name: Option<&'static str>,
}

/// One axis of a shape.
pub trait Dim: 'static {
    /// What the type says about the axis.
    const SPEC: AxisSpec;
}

/// A tuple of axes, or [`AnyShape`].
pub trait Shape: 'static {
    /// The axes, unless even their number is known only at run time.
    const AXES: Option<&'static [AxisSpec]>;
}

/// An axis of length `N`.
pub struct Const<const N: usize>;
/// An axis whose length is known only at run time.
pub struct Dyn;
/// The axis that counts a batch's rows.
pub struct Batch;
/// A shape that is known only at run time.
pub struct AnyShape;

impl<const N: usize> Dim for Const<N> {
    const SPEC: AxisSpec = AxisSpec { size: Some(N), name: None };
}
impl Dim for Dyn {
    const SPEC: AxisSpec = AxisSpec { size: None, name: None };
}
impl Dim for Batch {
    const SPEC: AxisSpec = AxisSpec { size: None, name: Some("Batch") };
}
impl Shape for AnyShape {
    const AXES: Option<&'static [AxisSpec]> = None;
}

macro_rules! shapes {
    ($(($($axis:ident)*))*) => {$(
        impl<$($axis: Dim),*> Shape for ($($axis,)*) {
            const AXES: Option<&'static [AxisSpec]> = Some(&[$($axis::SPEC),*]);
        }
    )*};
}
shapes!(() (A) (A B) (A B C) (A B C D));

/// A vector's shape.
pub type S1<const A: usize> = (Const<A>,);
/// A matrix's shape.
pub type S2<const A: usize, const B: usize> = (Const<A>, Const<B>);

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
