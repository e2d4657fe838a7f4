//! What a plan needs to know of a model: its stages, and the size of each storage.

use rustc_hash::FxHashMap;
use tch::Kind;

use crate::device::{AnyDevice, Placement};
use crate::error::Result;
use crate::stage::Conversion;
use crate::sys::{inspect::Id, storages::storages};
use crate::tree::{Choices, Moves, Node, Path, TensorEntry, Tree, table};

#[derive(Clone, Default)]
pub(super) struct Survey {
    /// The outermost stages, in the order of the fields.
    pub stages: Vec<StageInfo>,
    pub weights: Vec<Weight>,
    /// The position among those of each storage.
    pub by_memory: FxHashMap<Id, usize>,
    /// The paths of the tensors that are in no stage.
    pub loose_paths: Vec<String>,
    pub trains: bool,
}

#[derive(Clone)]
pub(super) struct StageInfo {
    pub name: String,
    pub paths: Vec<String>,
    /// The positions of its rows in the model's table.
    pub rows: Vec<usize>,
    pub weights: Vec<usize>,
    /// The size of its weights in the dtype that it computes in, if that is another.
    pub cast_bytes: u64,
    pub choices: Choices,
}

/// One storage, however many tensors are on it.
#[derive(Clone, Default)]
pub(super) struct Weight {
    pub path: String,
    pub bytes: u64,
    /// What training adds: its gradient, and the optimizer's state.
    pub training_bytes: u64,
    /// The first stage that has it. `None` if it is also outside the stages.
    pub owner: Option<usize>,
    /// The device that its type names.
    pub fixed: Option<AnyDevice>,
    /// `None` if it has no memory.
    pub now: Option<AnyDevice>,
    pub rests: bool,
    /// Why it cannot rest in a file, if it cannot.
    pub needs_memory: Option<&'static str>,
}

impl Weight {
    pub fn may_rest_in_file(&self) -> bool {
        self.rests && self.needs_memory.is_none()
    }
}

impl Survey {
    pub fn of(model: &impl Tree<Moves>, trains: bool) -> Result<Self> {
        let (mut survey, table) = (Self { trains, ..Self::default() }, table(model)?);
        let is_loaded =
            table.iter().any(|row| row.meta().is_ok_and(|x| x.origin_in_file().is_some()));
        let mut rows = table.iter().enumerate();
        model.walk(&Path::ROOT, &mut |at, node| {
            let stage = survey.stages.len().checked_sub(1).filter(|_| at.in_stage);
            match node {
                Node::Stage(choices) if stage.is_none() => survey.stages.push(StageInfo {
                    name: at.text(),
                    paths: Vec::new(),
                    rows: Vec::new(),
                    weights: Vec::new(),
                    cast_bytes: 0,
                    choices: Choices { site: None, ..choices.clone() },
                }),
                Node::Tensor(leaf) if leaf.tch.defined() => {
                    let (position, row) = rows.next().expect("the table has a row for each");
                    // An optimizer's state follows its parameter, for which it is counted.
                    if !row.exact {
                        survey.add(position, row, stage, is_loaded)?;
                    }
                }
                Node::Custom { device: now, bytes } => {
                    let (path, bytes) = (at.text(), bytes as u64);
                    survey.weights.push(Weight {
                        path,
                        bytes,
                        owner: stage,
                        now,
                        ..Weight::default()
                    });
                }
                _ => {}
            }
            Ok(())
        })?;
        for stage in &mut survey.stages {
            stage.weights.sort_unstable();
            stage.weights.dedup();
            // A flattened stage goes by the layers that it begins and ends with.
            if let ("", Some(first), Some(last)) =
                (&*stage.name, stage.paths.first(), stage.paths.last())
            {
                let [first, last] =
                    [first, last].map(|path| path.rsplit_once('.').map_or(&**path, |x| x.0));
                stage.name = if first == last { first.into() } else { format!("{first}..{last}") };
            }
        }
        Ok(survey)
    }

    fn add(
        &mut self,
        position: usize,
        row: &TensorEntry,
        stage: Option<usize>,
        is_loaded: bool,
    ) -> Result<()> {
        let (meta, next) = (row.meta()?, self.weights.len());
        let index = *self.by_memory.entry(row.memory).or_insert(next);
        if index == next {
            self.weights.push(Weight {
                path: row.path.clone(),
                bytes: storages(&row.tensor)?.map(|storage| storage.bytes as u64).sum(),
                owner: stage,
                now: (!meta.hollow).then_some(meta.device()?),
                rests: true,
                ..Weight::default()
            });
        }
        let (weight, elements, kind) =
            (&mut self.weights[index], meta.elements as u64, meta.kind()?);
        if self.trains && meta.trainable && row.tie.is_none() {
            let state = match kind {
                Kind::Half | Kind::BFloat16 => 12,
                _ => 2 * kind.elt_size_in_bytes() as u64,
            };
            weight.training_bytes += elements * (kind.elt_size_in_bytes() as u64 + state);
        }
        if let Placement::Fixed(device) = row.declared.placement {
            weight.fixed = Some(if device.is_cpu() { AnyDevice::Cpu(0) } else { device });
        }
        weight.owner = weight.owner.filter(|_| stage.is_some());
        weight.rests &= row.rests() || row.view_of.is_some();
        let in_file = meta.origin_in_file();
        let is_current = in_file
            .as_ref()
            .and_then(|x| x.file())
            .is_some_and(|x| meta.hollow || x.check_unchanged().is_ok());
        weight.needs_memory = weight.needs_memory.or(match () {
            () if weight.training_bytes > 0 => Some("trains"),
            () if meta.has_gradient => Some("has a gradient that `clear_gradients` would drop"),
            () if row.shares_storage || !meta.is_whole() => Some("is a view or has one"),
            // Until an outline is loaded, any of its weights may be.
            () if is_current || meta.hollow && !is_loaded => None,
            () => Some("is not as a file has it"),
        });

        let Some(stage) = stage.map(|stage| &mut self.stages[stage]) else {
            self.loose_paths.push(row.path.clone());
            return Ok(());
        };
        let cast = Conversion::of(&stage.choices).kind(&meta, row.declared);
        let width = cast.map_or(0, |to| to.elt_size_in_bytes());
        stage.cast_bytes += elements * width as u64;
        stage.paths.push(row.path.clone());
        stage.rows.push(position);
        stage.weights.push(index);
        Ok(())
    }
}
