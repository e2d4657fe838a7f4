//! Moves a model's tensors to their places, as one transfer.

use std::cell::Cell;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::budgets::Room;
use super::survey::{Survey, Weight};
use super::usage::Layout;
use crate::device::{AnyDevice, Placement};
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::stage::announce;
use crate::sys::note::Note;
use crate::sys::{backend, hollow, inspect::inspect};
use crate::transfer::{
    Copying, Lookahead, Request, RequestPolicy, Transfer, host_values, same_bits,
};
use crate::tree::{Choices, Context, LeafRef, LeafRequest, LeafType, Moves, Path, Policy, Site};
use crate::tree::{TensorEntry, replace_by_id, table, with_same_tensors};

/// A model like `model`, with its tensors where `layout` has them. Those that are there already are shared.
pub(super) fn placed<M: ToDevice>(
    model: &M,
    survey: &Survey,
    room: &Room,
    layout: &Layout,
) -> Result<M> {
    let lookahead = layout.overlaps.then(Arc::default);
    let (transfer, stages) = (Transfer::default(), Cell::new(0));
    let by_ending = by_ending(survey);
    let placing =
        Placing { survey, room, layout, lookahead, transfer: &transfer, stages, by_ending };
    let sites = Vec::from_iter((0..survey.stages.len()).map(|stage| placing.site_of(stage)));
    sites.iter().map(|site| site.device).chain([room.home()]).try_for_each(backend::require)?;

    // A weight that goes back to its file is first replaced by a hollow one, which then stays as it is.
    let mut resting = FxHashMap::default();
    for row in table::<Moves>(model)?.iter().filter(|row| row.tie.is_none() && !row.exact) {
        if placing.keeps(row.memory).is_none() {
            let hollow = in_file(row).map_err(|error| error.at(&row.path))?;
            resting.insert(row.meta()?.id, hollow);
        }
    }
    let mut source = with_same_tensors(model)?;
    replace_by_id(&mut source, |id| Some((resting.get(&id)?, room.host_device())))?;
    let mut placed = M::rebuild(&source, &Path::ROOT, Context::new(&placing, None))?;
    transfer.finish([&mut placed as _])?;

    let rows = table::<Moves>(&placed)?;
    for (stage, site) in survey.stages.iter().zip(sites) {
        let choices = Choices { site: Some(site), ..stage.choices.clone() };
        announce(&choices, stage.rows.iter().map(|&row| &rows[row]))?;
    }
    Ok(placed)
}

/// A hollow tensor for `row`, whose values its file has.
fn in_file(row: &TensorEntry) -> Result<tch::Tensor> {
    let (meta, refuse) = (row.meta()?, |why: &str| Err(Error::new(ErrorKind::Invalid, why)));
    let Some(origin) = meta.origin_in_file() else {
        return refuse("the plan leaves it in a file, and none has it: `load` the model first");
    };
    origin.file().map_or(Ok(()), |file| file.check_unchanged())?;
    if meta.hollow {
        return Ok(row.tensor.shallow_clone());
    }
    // A write through raw tch's `data()` leaves the version as it was.
    let resting = hollow::new(&meta, meta.kind()?, origin)?;
    let both = host_values([&*row.tensor, &resting], Copying::IfNeeded)?;
    if !same_bits(&both[0], &both[1])? {
        return refuse(
            "the plan leaves it in a file, which has other values: `save` and `load` the model first",
        );
    }
    if row.is_raw() && !meta.trainable {
        Note::of(&resting)?.set_frozen();
    }
    Ok(resting.f_set_requires_grad(meta.trainable)?)
}

/// The weight for each way to end a path, since an optimizer knows a parameter by its path in the model alone.
fn by_ending(survey: &Survey) -> FxHashMap<&str, &Weight> {
    let mut found = FxHashMap::<_, &Weight>::default();
    for weight @ Weight { path, .. } in &survey.weights {
        for start in [0].into_iter().chain(path.match_indices('.').map(|(dot, _)| dot + 1)) {
            let known = found.entry(&path[start..]).or_insert(weight);
            *known = if path.len() < known.path.len() { weight } else { known };
        }
    }
    found
}

struct Placing<'a> {
    survey: &'a Survey,
    room: &'a Room,
    layout: &'a Layout,
    lookahead: Option<Arc<Lookahead>>,
    transfer: &'a Transfer,
    /// How many stages the rebuild has met.
    stages: Cell<usize>,
    by_ending: FxHashMap<&'a str, &'a Weight>,
}

impl Placing<'_> {
    fn site_of(&self, position: usize) -> Site {
        let (device, home) = (self.layout.runs_on(position, self.room), self.room.home());
        Site { device, home, position, lookahead: self.lookahead.clone() }
    }

    /// The device for a storage. `None` for the file, and for one that the survey does not have.
    fn keeps(&self, memory: usize) -> Option<AnyDevice> {
        self.layout.keeps(&self.survey.weights[*self.survey.by_memory.get(&memory)?], self.room)
    }

    /// The device on which the code at a path runs.
    fn runs_on(&self, at: &Path<'_>) -> AnyDevice {
        if at.in_stage { self.site_of(self.stages.get() - 1).device } else { self.room.home() }
    }

    /// The policy of a move to `device`, or of none.
    fn to(&self, device: Option<AnyDevice>, cx: Context<'_>) -> RequestPolicy<'_> {
        let stay = Request { copying: Copying::IfNeeded, ..Request::STAY };
        let beside = |path| self.layout.keeps(self.by_ending.get(path)?, self.room);
        let request =
            cx.state_of.map_or(device, beside).map_or(stay, |x| Request::to(x, stay.copying));
        RequestPolicy::new(Request { lean: true, ..request }, self.transfer)
    }
}

impl Policy for Placing<'_> {
    fn tensor(
        &self,
        leaf: LeafRef<'_>,
        new: &LeafType,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<AnyDevice> {
        self.to(self.keeps(inspect(leaf.tch)?.memory()), cx).tensor(leaf, new, at, cx)
    }

    fn device(
        &self,
        now: AnyDevice,
        types: Option<[Placement; 2]>,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<AnyDevice> {
        self.to(Some(self.runs_on(at)), cx).device(now, types, at, cx)
    }

    fn custom(
        &self,
        now: Option<AnyDevice>,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<LeafRequest> {
        self.to(Some(self.runs_on(at)), cx).custom(now, at, cx)
    }

    fn site(&self, _: Option<&Site>, at: &Path<'_>, _: Context<'_>) -> Option<Site> {
        (!at.in_stage).then(|| self.site_of(self.stages.replace(self.stages.get() + 1)))
    }
}
