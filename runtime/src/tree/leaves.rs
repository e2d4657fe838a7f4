//! The library's own leaves.

use super::{
    Change, Context, LeafMut, LeafRef, Node, NodeMut, Path, Retag, Role, Spec, Visit, VisitMut,
    Walk,
};
use crate::deferred;
use crate::device::{Device, Placement};
use crate::dtype::DType;
use crate::error::Result;
use crate::parameter::Parameter;
use crate::shape::Shape;
use crate::tensor::{Handle, Tensor};

impl Spec {
    const RAW: Self =
        Self { role: Role::Raw, axes: None, kind: None, placement: Placement::Dynamic };

    const fn of<S: Shape, T: DType, D: Device>(role: Role) -> Self {
        Self { role, axes: S::AXES, kind: T::KIND, placement: D::PLACEMENT }
    }
}

fn retag_leaf(leaf: LeafRef<'_>, spec: &Spec, at: &Path<'_>, cx: Context<'_>) -> Result<Handle> {
    deferred::before_use(leaf.tch);
    let retag = || {
        let tch = cx.request.cut.apply(leaf, spec, at)?;
        Ok(Handle { tch, device: cx.order(leaf, spec)? })
    };
    retag().map_err(|error: crate::Error| error.at(at))
}

macro_rules! typed_leaves {
    ($($leaf:ident $(.$field:ident)*;)*) => {$(
        impl<S: Shape, T: DType, D: Device> $leaf<S, T, D> {
            const SPEC: &'static Spec = &Spec::of::<S, T, D>(Role::$leaf);

            fn as_leaf(&self) -> LeafRef<'_> {
                let handle = &self$(.$field)*.handle;
                LeafRef { tch: &handle.tch, device: Some(handle.device), spec: Self::SPEC }
            }
        }

        impl<M, S: Shape, T: DType, D: Device> Walk<M> for $leaf<S, T, D> {
            fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                visit(at, Node::Tensor(self.as_leaf()))
            }

            fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
                let Handle { tch, device } = &mut self$(.$field)*.handle;
                visit(at, NodeMut::Tensor(LeafMut { tch, device: Some(*device), spec: Self::SPEC }))
            }
        }

        impl<S0: Shape, T0: DType, D0: Device, S: Shape, T: DType, D: Device>
            Retag<$leaf<S0, T0, D0>> for $leaf<S, T, D>
        {
            const CHANGE: Change = Change::device::<D0, D>().and(Change::dtype::<T0, T>());

            fn retag(source: &$leaf<S0, T0, D0>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                let Handle { tch, device } = retag_leaf(source.as_leaf(), Self::SPEC, at, cx)?;
                let leaf = Tensor::assume(tch, device);
                $(let leaf = Self { $field: leaf };)*
                Ok(leaf)
            }
        }
    )*};
}

typed_leaves! {
    Tensor;
    Parameter.tensor;
}

impl<M> Walk<M> for tch::Tensor {
    fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
        visit(at, Node::Tensor(LeafRef { tch: self, device: None, spec: &Spec::RAW }))
    }

    fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
        visit(at, NodeMut::Tensor(LeafMut { tch: self, device: None, spec: &Spec::RAW }))
    }
}

impl Retag<Self> for tch::Tensor {
    fn retag(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        let leaf = LeafRef { tch: source, device: None, spec: &Spec::RAW };
        Ok(retag_leaf(leaf, leaf.spec, at, cx)?.tch)
    }
}
