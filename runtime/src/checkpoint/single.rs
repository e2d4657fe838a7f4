//! Reads one tensor, for which there is no model.

use super::files::Files;
use super::keys::{Rule, Translator};
use super::plan::fit;
use super::{convert, read, refused, slots};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Result, printable};
use crate::inventory::inventory;
use crate::shape::Shape;
use crate::shape::length::saturate;
use crate::tensor::Tensor;
use crate::tree::Names;

pub(super) fn tensor<S: Shape, T: DType, D: Device>(
    files: &Files,
    rules: &[Rule],
    key: &str,
    device: D,
) -> Result<Tensor<S, T, D>> {
    let find = |key: &str| files.tensors.iter().find(|stored| stored.key == key);
    // A tie's other names are in the metadata.
    let stored = find(key).or_else(|| find(files.metadata.get(key)?));
    let mut translator = Translator::new(rules);
    let mut others = files.tensors.iter().filter(|other| other.key != key);
    if let Some(other) = others.find(|other| translator.path(&other.key).is_some_and(|p| p == key))
    {
        return Err(refused(format!(
            "the options give that name to the file's `{}`, but `tensor` takes the file's own keys: \
             call it before them",
            printable(&other.key)
        )));
    }
    let stored = stored.ok_or_else(|| refused("the file has no such key"))?;
    let mut sizes: Vec<_> = stored.info.shape.iter().copied().map(saturate).collect();
    if sizes == [1] && S::AXES == Some(&[]) {
        sizes.clear();
    }
    let tensor = Tensor::<S, T, D>::make("tensor", &sizes, device, |sizes, (default, device)| {
        let kind = T::KIND.or(convert::natural(stored.info.dtype)).unwrap_or(default);
        tch::Tensor::f_empty(sizes, (kind, device))
    })?;
    let entries = inventory::<Names>(&tensor)?;
    let read = fit(&slots(&entries)?.0[0], stored, files)?.map_err(refused)?;
    read::carry_out(files, vec![read], None)?;
    Ok(tensor)
}
