//! The library's own leaves.

use super::{
    Context, LeafMut, LeafRef, LeafType, Node, NodeMut, Path, Rebuild, Role, Tree, TypeChange,
    Visit, VisitMut, walks,
};
use crate::deferred;
use crate::device::{AnyDevice, Device, Placement};
use crate::dtype::DType;
use crate::error::Result;
use crate::shape::Shape;
use crate::tensor::Parameter;
use crate::tensor::{Handle, Tensor};

impl LeafType {
    const RAW: Self =
        Self { role: Role::Raw, axes: None, kind: None, placement: Placement::Dynamic };

    const fn of<S: Shape, T: DType, D: Device>(role: Role) -> Self {
        Self { role, axes: S::AXES, kind: T::KIND, placement: D::PLACEMENT }
    }
}

fn rebuild_leaf(
    leaf: LeafRef<'_>,
    new: &LeafType,
    at: &Path<'_>,
    cx: Context<'_>,
) -> Result<(tch::Tensor, AnyDevice)> {
    deferred::before_use(leaf.tch);
    let rebuild = || {
        let tch = match cx.batch {
            Some(batch) => batch.tensor(leaf, new, at)?,
            None if new.axes == leaf.declared.axes => leaf.tch.shallow_clone(),
            None => new.check_shape(leaf.tch).map(|()| leaf.tch.shallow_clone())?,
        };
        Ok((tch, cx.policy.tensor(leaf, new, at, cx)?))
    };
    rebuild().map_err(|error: crate::Error| error.at(at))
}

macro_rules! typed_leaves {
    ($($leaf:ident $(.$field:ident)*;)*) => {$(
        impl<S: Shape, T: DType, D: Device> $leaf<S, T, D> {
            const SPEC: &'static LeafType = &LeafType::of::<S, T, D>(Role::$leaf);

            fn as_leaf(&self) -> LeafRef<'_> {
                let handle = &self$(.$field)*.handle;
                LeafRef { tch: &handle.tch, device: Some(handle.device), declared: Self::SPEC }
            }
        }

        impl<M, S: Shape, T: DType, D: Device> Tree<M> for $leaf<S, T, D> {
            fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                visit(at, Node::Tensor(self.as_leaf()))
            }

            fn walk_mut<'a, 's: 'a>(&'a mut self, at: &Path<'_>, visit: &mut dyn VisitMut<'a, 's>) -> Result<()> where Self: 's {
                let Handle { tch, device, .. } = &mut self$(.$field)*.handle;
                visit.node(at, NodeMut::Tensor(LeafMut { tch, device: Some(device), declared: Self::SPEC }))
            }
        }

        impl<S0: Shape, T0: DType, D0: Device, S: Shape, T: DType, D: Device>
            Rebuild<$leaf<S0, T0, D0>> for $leaf<S, T, D>
        {
            const CHANGE: TypeChange = TypeChange::device::<D0, D>().and(TypeChange::dtype::<T0, T>());

            fn rebuild(source: &$leaf<S0, T0, D0>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                let (tch, device) = rebuild_leaf(source.as_leaf(), Self::SPEC, at, cx)?;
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

impl<M> Tree<M> for tch::Tensor {
    walks! {
        |self, at, visit|
        visit(at, Node::Tensor(LeafRef { tch: self, device: None, declared: &LeafType::RAW })),
        visit.node(
            at,
            NodeMut::Tensor(LeafMut { tch: self, device: None, declared: &LeafType::RAW }),
        )
    }
}

impl Rebuild<Self> for tch::Tensor {
    fn rebuild(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        let leaf = LeafRef { tch: source, device: None, declared: &LeafType::RAW };
        Ok(rebuild_leaf(leaf, leaf.declared, at, cx)?.0)
    }
}
