//! How a stage runs. It is a node of the tree, so that a call on a model or a part of one reaches it.

use std::sync::Arc;

use tch::Kind;

use super::{Node, NodeMut, Path, Rebuild, Tree, each_node_mut, walks};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{inspect::Id, node::Hook};
use crate::transfer::Lookahead;

/// By default, a stage is a plain call.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    /// Its activations are computed again for the backward pass.
    pub(crate) recompute: bool,
    /// The dtype that it computes in, if not its weights'.
    pub(crate) arithmetic: Option<Kind>,
    pub(crate) site: Option<Site>,
    /// On a replica, if its weights are sharded.
    pub(crate) gather: Option<Arc<dyn Gather>>,
}

/// Has a stage's sharded weights in memory while it runs.
pub(crate) trait Gather: Send + Sync + std::fmt::Debug {
    /// Brings them here. They stay until they are released and another stage wants its own. The result brings
    /// them again for the backward pass.
    fn hold(&self) -> Result<Hook>;

    /// Follows each `hold`, also one that has failed.
    fn release(&self);

    /// Whether the memory of `storage` goes with them.
    fn empties(&self, storage: Id) -> bool;
}

/// Where a plan has a stage run. Any of its tensors that are elsewhere are fetched for each call.
#[derive(Clone, Debug)]
pub(crate) struct Site {
    pub device: AnyDevice,
    /// Where the code between the stages runs, and so where its results go.
    pub home: AnyDevice,
    /// Its position among the plan's stages.
    pub position: usize,
    /// `None` if the plan has no room for a second stage's weights.
    pub lookahead: Option<Arc<Lookahead>>,
}

impl Site {
    /// Starts to fetch the weights of the next stage that rests elsewhere.
    pub fn look_ahead(&self, backward: bool) -> Result<()> {
        self.lookahead.iter().try_for_each(|ahead| ahead.start_after(self.position, backward))
    }
}

impl<M> Tree<M> for Choices {
    walks! {
        |self, at, visit|
        visit(at, Node::Stage(self)),
        visit.node(at, NodeMut::Stage(self))
    }
}

impl Rebuild<Self> for Choices {
    fn rebuild(source: &Self, at: &Path<'_>, cx: super::Context<'_>) -> Result<Self> {
        Ok(Self { site: cx.policy.site(source.site.as_ref(), at, cx), ..source.clone() })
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
