//! Copies between a model and a `VarStore`, by name.

use std::collections::BTreeMap;

use tch::nn::VarStore;

use crate::error::{Error, ErrorKind, Result, printable};
use crate::sys::inspect::inspect;
use crate::transfer::overflowing;
use crate::tree::{TensorEntry, table};
use crate::{Device, Parameters, ToDevice, dtype, no_grad, tree};

/// PyTorch's batch norm counts its batches under this name, and tch's does not count them.
const BATCH_COUNT: &str = "num_batches_tracked";

/// Each tensor that a checkpoint of `model` would hold, with all the paths that lead to it.
fn entries<M: Parameters + ?Sized>(model: &M) -> Result<Vec<(TensorEntry, Vec<String>)>> {
    let mut entries = BTreeMap::new();
    for (index, row) in table(model)?.into_iter().enumerate().filter(|(_, row)| row.is_saved()) {
        let path = row.path.clone();
        entries.entry(row.tie.unwrap_or(index)).or_insert((row, Vec::new())).1.push(path);
    }
    Ok(entries.into_values().collect())
}

/// A tensor of the model, and the store's variables for it with their names.
type Pair = (tch::Tensor, Vec<(String, tch::Tensor)>);

/// Pairs each tensor of `model` with its variables, or lists everything that does not fit.
fn pair<M: Parameters + ?Sized>(model: &M, store: &VarStore) -> Result<Vec<Pair>> {
    let mut unused: BTreeMap<_, _> = store.variables().into_iter().collect();
    let (mut pairs, mut problems) = (Vec::new(), Vec::new());
    for (row, paths) in entries(model)? {
        let tensor = row.tensor.into_inner();
        let variables: Vec<_> = paths.iter().filter_map(|path| unused.remove_entry(path)).collect();
        if variables.is_empty() && paths[0].rsplit('.').next() != Some(BATCH_COUNT) {
            problems.push(format!("`{}` is not in the store", paths[0]));
        }
        let own = inspect(&tensor)?;
        for (path, variable) in &variables {
            let other = inspect(variable)?;
            let (a, b) = (own.kind()?, other.kind()?);
            let (in_model, in_store) = if own.sizes() != other.sizes() {
                (format!("{:?}", own.sizes()), format!("{:?}", other.sizes()))
            } else if a != b && !(dtype::is_float(a) && dtype::is_float(b)) {
                (dtype::name(a), dtype::name(b))
            } else if !(own.strided && other.strided) {
                problems.push(format!("`{path}` is not a dense tensor"));
                continue;
            } else {
                continue;
            };
            problems
                .push(format!("`{path}` is {in_model} in the model and {in_store} in the store"));
        }
        pairs.push((tensor, variables));
    }
    problems.extend(unused.keys().map(|name| format!("`{name}` is not in the model")));
    if problems.is_empty() {
        return Ok(pairs);
    }
    let message = format!(
        "the model and the `VarStore` do not fit:\n  {}\n\
         `#[typetorch(rename = \"..\")]` gives a field the store's name",
        problems.iter().map(|problem| printable(problem)).collect::<Vec<_>>().join("\n  ")
    );
    Err(Error::new(ErrorKind::Checkpoint, message))
}

/// Fails if a finite element of `from` would be infinite in `to`.
fn check_range(from: &tch::Tensor, to: &tch::Tensor, path: &str) -> Result<()> {
    let kind = to.f_kind()?;
    let Some(value) = overflowing(from, kind)? else { return Ok(()) };
    let message =
        format!("its value {value:?} would overflow {}: use a wider dtype", dtype::name(kind));
    Err(Error::new(ErrorKind::DType, message).at(path))
}

/// Overwrites the parameters and buffers of `model` with the variables of the same names.
///
/// Each keeps its device and its float dtype. Names and shapes must match exactly; if they do not,
/// one error lists every difference and nothing is written. A tie needs only one of its names, and
/// a batch norm's `num_batches_tracked`, which tch lacks, needs none.
pub fn copy_from_var_store<M: Parameters + ?Sized>(model: &mut M, store: &VarStore) -> Result<()> {
    tree::require_writable(model)?;
    let pairs = pair(model, store)?;
    for (tensor, variables) in &pairs {
        variables.iter().try_for_each(|(path, variable)| check_range(variable, tensor, path))?;
        for pair in variables.windows(2) {
            let [(first, a), (second, b)] = pair else { continue };
            if !a.f_allclose(
                &b.f_to_device_(a.device(), a.f_kind()?, false, false)?,
                0.0,
                0.0,
                true,
            )? {
                let message = format!(
                    "`{first}` and `{second}` are tied in the model, but differ in the store"
                );
                return Err(Error::new(ErrorKind::Tie, printable(&message)));
            }
        }
    }
    no_grad(|| {
        pairs.into_iter().try_for_each(|(mut tensor, variables)| match variables.first() {
            Some((path, variable)) => {
                tensor.f_copy_(variable).map_err(|error| Error::from(error).at(path))
            }
            None => Ok(()),
        })
    })
}

/// Overwrites the variables of `store` with the model's tensors, by the rules of
/// [`copy_from_var_store`].
pub fn copy_to_var_store<M: Parameters + ?Sized>(model: &M, store: &mut VarStore) -> Result<()> {
    let pairs = pair(model, store)?;
    for (tensor, variables) in &pairs {
        variables.iter().try_for_each(|(path, variable)| check_range(tensor, variable, path))?;
    }
    for (tensor, variables) in pairs {
        for (path, mut variable) in variables {
            no_grad(|| variable.f_copy_(&tensor)).map_err(|error| Error::from(error).at(path))?;
        }
    }
    Ok(())
}

/// A new store on `device` with copies of the model's parameters and buffers. A tie is one
/// variable under each of its names.
pub fn to_var_store<M: Parameters + ?Sized>(model: &M, device: impl Device) -> Result<VarStore> {
    let entries = entries(model)?;
    let detached = entries.iter().map(|(row, _)| row.tensor.f_detach());
    let copies = detached.collect::<Result<Vec<_>, _>>()?.to_device(device)?;
    let store = VarStore::new(device.to_any().into());
    for ((row, paths), copy) in entries.into_iter().zip(copies) {
        let parameter = row.parameter && dtype::is_float(copy.f_kind()?);
        for (index, path) in paths.iter().enumerate() {
            let mut segments = path.split('.');
            let name = segments.next_back().unwrap_or_default();
            let parent = segments.fold(store.root(), |parent, segment| parent / segment);
            drop(parent.add(name, copy.shallow_clone(), parameter && index == 0));
        }
        drop(copy.f_set_requires_grad(parameter && row.tensor.requires_grad())?);
    }
    Ok(store)
}
