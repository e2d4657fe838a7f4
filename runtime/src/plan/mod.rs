//! Plans: where each stage of a model runs, and where its weights rest, within budgets of memory.

// A plan lists the model's tensors (`survey`), and gives each stage a place (`assign`) such that what the
// devices then hold (`usage`) is within the `budgets`. It prints (`table`), and moves a model (`apply`).

mod apply;
mod assign;
mod budgets;
mod survey;
mod table;
mod usage;

use std::fmt;

pub use budgets::Budgets;

use self::budgets::Room;
use self::survey::Survey;
use self::usage::Layout;
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;

/// Where the weights of a [`Stage`](crate::Stage) are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// On the device that the stage runs on.
    On(AnyDevice),
    /// In host memory, from where each call fetches them.
    Host,
    /// In the checkpoint that they were loaded from. Those that cannot be, such as adapters, are on the host.
    File,
}

/// A place for each [`Stage`](crate::Stage) of a model, so that it runs within [`Budgets`]. It prints as a table.
///
/// Stages fill the devices in order. What does not fit rests on the host, and then in the file.
///
/// ```
/// use typetorch::{nn::Linear, prelude::*};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
///
/// let new = || [(); 8].map(|()| Stage::new(Linear::<512, 512>::new(AnyDevice::Cpu(0))));
/// # new().save(&path)?;
/// let mut model = outline(new);
/// model.load(&path)?;
/// let plan = Plan::for_inference(&model, &"cpu=4MiB".parse()?)?;
/// plan.apply(&mut model)?;
/// assert_eq!(plan.places().last(), Some(("7", Place::File)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// A model that cannot fit is an [`OutOfMemory`](ErrorKind::OutOfMemory) error, which says what is too large
/// and by how much.
#[derive(Clone)]
#[doc(alias("device_map", "infer_auto_device_map", "dispatch_model", "offload"))]
pub struct Plan {
    survey: Survey,
    room: Room,
    layout: Layout,
}

impl Plan {
    /// A plan for forward passes under [`no_grad`](crate::no_grad).
    pub fn for_inference(model: &impl ToDevice, budgets: &Budgets) -> Result<Self> {
        Self::new(model, budgets, false)
    }

    /// A plan with room for the gradients, and for Adam's state, of the parameters that are not frozen. Those
    /// stay in memory.
    pub fn for_training(model: &impl ToDevice, budgets: &Budgets) -> Result<Self> {
        Self::new(model, budgets, true)
    }

    fn new(model: &impl ToDevice, budgets: &Budgets, trains: bool) -> Result<Self> {
        let survey = Survey::of(model, trains)?;
        let room = budgets.room(&survey)?;
        let layout = assign::assign(&survey, &room, &budgets.pins(&survey, &room)?)?;
        Ok(Self { survey, room, layout })
    }

    /// The first device of the budgets. It has the tensors that are in no stage, and each stage's results.
    pub fn device(&self) -> AnyDevice {
        self.room.home()
    }

    /// Each stage's path and place, in the order of the fields.
    pub fn places(&self) -> impl Iterator<Item = (&str, Place)> {
        self.survey.stages.iter().map(|stage| &*stage.name).zip(self.layout.places.iter().copied())
    }

    /// Moves each tensor of `model` to its place, and has the stages run accordingly. If that fails, nothing
    /// changes.
    ///
    /// The model's type must leave its devices to run time, as it does after
    /// [`erase_device`](ToDevice::erase_device). The state of an optimizer in it goes beside its weights. One
    /// that is apart must then [`follow`](crate::optim::AdamW::follow).
    pub fn apply<M: ToDevice<On<AnyDevice> = M>>(&self, model: &mut M) -> Result<()> {
        let survey = Survey::of(model, self.survey.trains)?;
        if !survey.stages.iter().map(|stage| &*stage.name).eq(self.places().map(|pair| pair.0)) {
            let message = "the plan was made for a model with other stages";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let grown = |error: Error| error.within("the model has changed since the plan was made");
        self.layout.expect_within(&survey, &self.room).map_err(grown)?;
        *model = apply::placed(model, &survey, &self.room, &self.layout)?;
        Ok(())
    }
}

/// Reads like `Display`, so that `dbg!` shows the table.
impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
