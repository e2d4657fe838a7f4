//! Finds each parameter's slot, and refuses a state that does not fit the model.

use rustc_hash::FxHashMap;

use super::state::{OptimizerState, ParamState, StateLayout, Treatment};
use crate::Parameters;
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::{Id, TensorMeta, inspect};
use crate::transfer::{Copying, Request, transfer};
use crate::tree::{LeafRef, Path, Role, each_tensor, repeated_path, same_device};

/// Matches a model's leaves, by path, with the optimizer's `ParamSlot`s.
pub(super) struct Pairing<'s> {
    state: &'s OptimizerState,
    /// The slot that is expected next. If the order is unchanged, no path string is built.
    next: usize,
    /// The tensor that was found for each slot; 0 until then.
    found: Vec<Id>,
    /// The first slot that each tensor was found for.
    owners: FxHashMap<Id, usize>,
}

impl<'s> Pairing<'s> {
    pub fn new(state: &'s OptimizerState) -> Self {
        let slots = state.slots.len();
        let owners = FxHashMap::with_capacity_and_hasher(slots, Default::default());
        Self { state, next: 0, found: vec![0; slots], owners }
    }

    /// The position of the slot that trains `leaf`, if one does, and what is known of the leaf.
    pub fn slot<'l>(
        &mut self,
        at: &Path<'_>,
        leaf: LeafRef<'l>,
    ) -> Result<Option<(usize, TensorMeta<'l>)>> {
        if leaf.declared.role == Role::Tensor {
            return Ok(None);
        }
        let (slots, meta) = (&self.state.slots, inspect(leaf.tch)?);
        let position = match slots.get(self.next) {
            Some(slot) if at.strip_from(&slot.path) == Some("") => self.next,
            _ => match self.state.settings.positions.get(&at.text()) {
                Some(&position) => position,
                None if leaf.is_parameter()? && !self.state.settings.for_part => {
                    return Err(another_model("the optimizer has no state for this parameter"));
                }
                None => return Ok(None),
            },
        };
        self.next = position + 1;
        if std::mem::replace(&mut self.found[position], meta.id) != 0 {
            return Err(repeated_path(at));
        }
        let (treatment, owner) =
            (slots[position].treatment, *self.owners.entry(meta.id).or_insert(position));
        let expected = if let Treatment::Tied(first) = treatment { first } else { position };
        if owner != expected && meta.trainable {
            let (other, now) =
                if owner == position { (expected, "no longer") } else { (owner, "now") };
            return Err(another_model(&format!("it is {now} tied to `{}`", slots[other].path)));
        }
        if slots[position].layout.elsewhere && !meta.is_elsewhere() {
            return Err(another_model("its state is sharded, and is on another rank"));
        }
        if slots[position].is_parameter {
            expect_shape(&meta, &slots[position].layout.sizes)?;
        }
        Ok((matches!(treatment, Treatment::Train(_)) && meta.defined()).then_some((position, meta)))
    }

    /// Fails if a parameter that the optimizer was built for was not met.
    pub fn finish(self) -> Result<()> {
        let mut slots = self.state.slots.iter().zip(self.found);
        match slots.find(|(slot, found)| slot.is_parameter && *found == 0) {
            Some((slot, _)) => Err(another_model("the model has no such parameter").at(&slot.path)),
            None => Ok(()),
        }
    }
}

#[cold]
fn another_model(finding: &str) -> Error {
    let message =
        format!("{finding}, so the optimizer was made for another model: build one for this one");
    Error::new(ErrorKind::Invalid, message)
}

/// Succeeds if `parameter` has the sizes of its state, `other`.
fn expect_shape(parameter: &TensorMeta<'_>, other: &[i64]) -> Result<()> {
    let own = parameter.sizes();
    if own == other {
        return Ok(());
    }
    let error =
        another_model(&format!("the parameter's shape is {own:?} and its state's is {other:?}"));
    Err(Error::new(ErrorKind::Shape, error.to_string()))
}

/// Succeeds if a tensor of `state`, which is on `device`, is shaped and placed like the parameter `leaf`.
pub(super) fn expect_alike(
    (leaf, parameter): (LeafRef<'_>, &TensorMeta<'_>),
    (device, state): (AnyDevice, &TensorMeta<'_>),
) -> Result<()> {
    expect_shape(parameter, state.sizes())?;
    let own = leaf.device.map_or_else(|| parameter.device(), Ok)?;
    if same_device(own, device, leaf.device.is_none()) {
        return Ok(());
    }
    let message = format!(
        "the parameter is on {own}, but the optimizer's state is on {device}: move `(model, optimizer)` \
         as one value, or call `optimizer.follow(&model)`"
    );
    Err(Error::between(own, device, message))
}

impl OptimizerState {
    pub fn follow<M: Parameters + ?Sized>(&mut self, model: &M) -> Result<()> {
        let (mut pairing, mut moved) = (Pairing::new(self), Vec::new());
        each_tensor(model, |at, leaf| {
            let Some((position, meta)) = pairing.slot(at, leaf)? else { return Ok(()) };
            let (slot, mut layout) = (&self.slots[position], StateLayout::of_leaf(leaf)?);
            if same_device(layout.device, slot.layout.device, leaf.device.is_none()) {
                layout.device = slot.layout.device;
            }
            for buffer in slot.state.iter().flat_map(ParamState::buffers) {
                expect_shape(&meta, inspect(buffer.as_tch())?.sizes())?;
            }
            let request = Request::to(layout.device, Copying::IfNeeded);
            let state = if layout.elsewhere { None } else { transfer(&slot.state, request)? };
            moved.push((position, layout, state));
            Ok(())
        })?;
        pairing.finish()?;
        for (position, layout, state) in moved {
            (self.slots[position].layout, self.slots[position].state) = (layout, state);
        }
        Ok(())
    }
}
