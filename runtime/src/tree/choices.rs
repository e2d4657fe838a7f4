//! How a stage runs. It is a node of the tree, so that a call on a model or a part of one reaches it.

use tch::Kind;

use super::{Node, NodeMut, Path, Rebuild, Tree, each_node_mut, walks};
use crate::error::{Error, ErrorKind, Result};

/// By default, a stage is a plain call.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    /// Its activations are computed again for the backward pass.
    pub(crate) recompute: bool,
    /// The dtype that it computes in, if not its weights'.
    pub(crate) arithmetic: Option<Kind>,
}

impl<M> Tree<M> for Choices {
    walks! {
        |self, at, visit|
        visit(at, Node::Stage),
        visit.node(at, NodeMut::Stage(self))
    }
}

impl Rebuild<Self> for Choices {
    fn rebuild(source: &Self, _: &Path<'_>, _: super::Context<'_>) -> Result<Self> {
        Ok(source.clone())
    }
}

/// Calls `change` with the choices of each stage in `value`. There must be one.
pub(crate) fn each_stage<M>(
    value: &mut (impl Tree<M> + ?Sized),
    change: impl Fn(&mut Choices),
) -> Result<()> {
    let mut found = false;
    each_node_mut(value, |_, node| {
        if let NodeMut::Stage(choices) = node {
            change(choices);
            found = true;
        }
        Ok(())
    })?;
    let message = "there is no stage here: wrap each block in a `Stage`, and call it through `run`";
    if found { Ok(()) } else { Err(Error::new(ErrorKind::Invalid, message)) }
}
