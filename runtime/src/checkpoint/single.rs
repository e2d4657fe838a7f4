//! Reads one tensor, for which there is no model.

use super::files::Files;
use super::keys::{KeyMapper, KeyRule};
use super::plan::fit;
use super::{read, refused, targets};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Result, printable};
use crate::shape::Shape;
use crate::shape::length::saturate;
use crate::tensor::Tensor;
use crate::tree::Names;
use crate::tree::table;

pub(super) fn tensor<S: Shape, T: DType, D: Device>(
    files: &Files<'_>,
    rules: &[KeyRule],
    key: &str,
    device: D,
) -> Result<Tensor<S, T, D>> {
    let find = |key: &str| files.listing.tensors.iter().find(|stored| stored.key == key);
    // A tie's other names are in the metadata.
    let stored = find(key).or_else(|| find(files.listing.aliases.get(key)?));
    let mut mapper = KeyMapper::new(rules);
    let mut others = files.listing.tensors.iter().filter(|other| other.key != key);
    if let Some(other) = others.find(|other| mapper.path(&other.key).is_some_and(|p| p == key)) {
        return Err(refused(format!(
            "the options give that name to the file's `{}`, but `tensor` takes the file's own keys: \
             call it before them",
            printable(&other.key)
        )));
    }
    let stored = stored.ok_or_else(|| match files.listing.passed_over.get(key) {
        Some(name) => refused(format!("it is a `{}`, and no dense tensor", printable(name))),
        None => refused("the file has no such key"),
    })?;
    let mut sizes: Vec<_> = stored.shape.iter().copied().map(saturate).collect();
    if sizes == [1] && S::AXES == Some(&[]) {
        sizes.clear();
    }
    let tensor = Tensor::<S, T, D>::make("tensor", &sizes, device, |sizes, (default, device)| {
        let kind = T::KIND.or(stored.dtype.natural()).unwrap_or(default);
        tch::Tensor::f_empty(sizes, (kind, device))
    })?;
    let rows = table::<Names>(&tensor)?;
    let read = fit(&targets(&rows)?.0[0], stored, files)?.map_err(refused)?;
    read::write_model(files, vec![read], None)?;
    Ok(tensor)
}
