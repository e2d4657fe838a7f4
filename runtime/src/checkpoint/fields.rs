//! Saves and loads the plain fields that are marked `stored`. In a file, each is a vector of bytes.

use super::plan::LeftOut;
use super::refused;
use crate::error::{Result, printable};
use crate::tensor::Tensor;
use crate::tree::{Content, FileContents, Node, NodeMut, Path, TensorEntry, Tree};
use crate::tree::{each_node_mut, table};

/// A row for a host `tensor` that is no part of a model.
pub(crate) fn row_at(path: String, tensor: tch::Tensor) -> Result<TensorEntry> {
    let tensor = <Tensor>::assume(tensor, crate::Cpu.into());
    let mut row = table::<crate::tree::Names>(&tensor)?.remove(0);
    row.path = path;
    Ok(row)
}

/// A row at `at` that holds `bytes`.
fn row(at: &Path<'_>, bytes: &[u8]) -> Result<TensorEntry> {
    row_at(at.text(), tch::Tensor::f_from_slice(bytes)?)
}

/// The table of `model`, and a further row for each stored field.
pub(crate) fn rows_to_save(model: &(impl Tree + ?Sized)) -> Result<Vec<TensorEntry>> {
    let mut rows = table(model)?;
    model.walk(&Path::ROOT, &mut |at, node| {
        if let (Node::Stored(field), false) = (node, at.transient) {
            rows.push(row(at, &field.to_bytes().map_err(|error| error.at(at))?)?);
        }
        Ok(())
    })?;
    Ok(rows)
}

/// What a load has for each stored field.
#[derive(Default)]
pub(super) struct Fields {
    /// They stand for the fields when the file's keys are matched.
    pub rows: Vec<TensorEntry>,
    values: Vec<Option<Vec<u8>>>,
    /// The parts of fields that only the model has, or only the file.
    pub left_out: LeftOut,
}

impl Fields {
    /// Reads and checks them, and changes nothing. Only a `partial` load may leave out a part of one.
    pub fn read(
        model: &mut (impl Tree + ?Sized),
        file: &dyn FileContents,
        partial: bool,
    ) -> Result<Self> {
        let mut all = Self::default();
        each_node_mut(model, |at, node| {
            let (NodeMut::Stored(field), false) = (node, at.transient) else { return Ok(()) };
            let bytes = match file.content(at) {
                Content::Stored(tch::Kind::Uint8) => file.bytes(at)?,
                Content::Stored(_) => {
                    return Err(refused("the file has a tensor for this stored field").at(at));
                }
                Content::Absent | Content::Kept => None,
            };
            if let Some(bytes) = &bytes {
                let paths = |parts: Vec<_>| parts.into_iter().map(|part| format!("{at}{part}"));
                let [missing, unused] =
                    field.check(bytes).map_err(|error| error.at(at))?.map(paths);
                all.left_out.missing.extend(missing);
                all.left_out.unused.extend(unused);
            }
            all.rows.push(row(at, bytes.as_deref().unwrap_or_default())?);
            all.values.push(bytes);
            Ok(())
        })?;
        let LeftOut { missing, unused } = &all.left_out;
        let (fault, path) = match (missing.first(), unused.first()) {
            (Some(path), _) if !partial => ("the file lacks this part of a stored field", path),
            (_, Some(path)) if !partial => ("only the file has this part of a stored field", path),
            _ => return Ok(all),
        };
        Err(refused(format!("{fault}; `load_partial` allows that")).at(printable(path)))
    }

    pub fn assign(&self, model: &mut (impl Tree + ?Sized)) -> Result<()> {
        let mut values = self.values.iter();
        each_node_mut(model, |at, node| match node {
            NodeMut::Stored(field) if !at.transient => {
                values.next().into_iter().flatten().try_for_each(|bytes| field.load(bytes))
            }
            _ => Ok(()),
        })
    }
}
