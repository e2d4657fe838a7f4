//! Finds each parameter's slot, and refuses a state that does not fit the model.

use std::fmt::{self, Write};

use rustc_hash::FxHashMap;

use super::state::{Duty, Form, History, State};
use crate::Parameters;
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::transfer;
use crate::sys::inspect::{Facts, Id, inspect};
use crate::tree::{Copying, LeafRef, Path, Request, Role, agree, each_tensor};

/// Goes through a model's leaves beside the slots.
pub(super) struct Pairing<'s> {
    state: &'s State,
    /// The slot that is expected next. While the model is as it was, no path is printed.
    next: usize,
    /// The tensor that was found for each slot; 0 until then.
    found: Vec<Id>,
    /// The first slot that each tensor was found for.
    owners: FxHashMap<Id, usize>,
}

impl<'s> Pairing<'s> {
    pub fn new(state: &'s State) -> Self {
        let slots = state.slots.len();
        let owners = FxHashMap::with_capacity_and_hasher(slots, Default::default());
        Self { state, next: 0, found: vec![0; slots], owners }
    }

    /// The position of the slot that trains `leaf`, if one does, and what is known of the leaf.
    pub fn slot<'l>(
        &mut self,
        at: &Path<'_>,
        leaf: LeafRef<'l>,
    ) -> Result<Option<(usize, Facts<'l>)>> {
        if leaf.spec.role == Role::Tensor {
            return Ok(None);
        }
        let (slots, facts) = (&self.state.slots, inspect(leaf.tch)?);
        let position = match slots.get(self.next) {
            Some(slot) if prints_as(at, &slot.path) => self.next,
            _ => match self.state.settings.positions.get(&at.to_string()) {
                Some(&position) => position,
                None if leaf.is_parameter()? => {
                    return Err(another_model("the optimizer has no state for this parameter"));
                }
                None => return Ok(None),
            },
        };
        self.next = position + 1;
        if std::mem::replace(&mut self.found[position], facts.id) != 0 {
            return Err(duplicate_path());
        }
        let (duty, owner) =
            (slots[position].duty, *self.owners.entry(facts.id).or_insert(position));
        let expected = if let Duty::Tied(first) = duty { first } else { position };
        if owner != expected && facts.trainable {
            let (other, now) =
                if owner == position { (expected, "no longer") } else { (owner, "now") };
            return Err(another_model(&format!("it is {now} tied to `{}`", slots[other].path)));
        }
        if slots[position].is_parameter {
            expect_shape(&facts, &slots[position].form.sizes)?;
        }
        Ok((matches!(duty, Duty::Train(_)) && facts.defined()).then_some((position, facts)))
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

/// Whether `at` prints as `text`, found without allocating.
fn prints_as(at: &Path<'_>, text: &str) -> bool {
    struct Rest<'a>(&'a str);

    impl Write for Rest<'_> {
        fn write_str(&mut self, part: &str) -> fmt::Result {
            self.0 = self.0.strip_prefix(part).ok_or(fmt::Error)?;
            Ok(())
        }
    }

    let mut rest = Rest(text);
    write!(rest, "{at}").is_ok() && rest.0.is_empty()
}

#[cold]
pub(super) fn duplicate_path() -> Error {
    Error::new(ErrorKind::Invalid, "two fields have this path: rename one")
}

#[cold]
fn another_model(finding: &str) -> Error {
    let message =
        format!("{finding}, so the optimizer was made for another model: build one for this one");
    Error::new(ErrorKind::Invalid, message)
}

/// Succeeds if `parameter` has the sizes of its state, `other`.
fn expect_shape(parameter: &Facts<'_>, other: &[i64]) -> Result<()> {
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
    (leaf, parameter): (LeafRef<'_>, &Facts<'_>),
    (device, state): (AnyDevice, &Facts<'_>),
) -> Result<()> {
    expect_shape(parameter, state.sizes())?;
    let own = leaf.device.map_or_else(|| parameter.device(), Ok)?;
    if agree(own, device, leaf.device.is_none()) {
        return Ok(());
    }
    let message = format!(
        "the parameter is on {own}, but the optimizer's state is on {device}: move `(model, optimizer)` \
         as one value, or call `optimizer.follow(&model)`"
    );
    Err(Error::new(ErrorKind::Device, message))
}

impl State {
    pub fn follow<M: Parameters + ?Sized>(&mut self, model: &M) -> Result<()> {
        let (mut pairing, mut moved) = (Pairing::new(self), Vec::new());
        each_tensor(model, |at, leaf| {
            let Some((position, facts)) = pairing.slot(at, leaf)? else { return Ok(()) };
            let (slot, mut form) = (&self.slots[position], Form::of(leaf)?);
            if agree(form.device, slot.form.device, leaf.device.is_none()) {
                form.device = slot.form.device;
            }
            for buffer in slot.history.iter().flat_map(History::buffers) {
                expect_shape(&facts, inspect(buffer.as_tch())?.sizes())?;
            }
            let history = transfer(&slot.history, Request::to(form.device, Copying::IfNeeded))?;
            moved.push((position, form, history));
            Ok(())
        })?;
        pairing.finish()?;
        for (position, form, history) in moved {
            (self.slots[position].form, self.slots[position].history) = (form, history);
        }
        Ok(())
    }
}
