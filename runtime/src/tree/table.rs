//! A value's tensors as a list, with their paths, roles and ties.

use rustc_hash::FxHashSet;
use tch::Kind;

use super::{LeafType, Merge, Role, Tree, each_tensor, each_tensor_mut, same_device, ties};
use crate::device::AnyDevice;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::{Id, TensorMeta, inspect};
use crate::sys::tensors::SyncTensor;
use crate::tensor::Tensor;

/// One tensor of a model, in the list that [`tensor_table`](crate::Parameters::tensor_table) gives.
///
/// ```
/// use typetorch::prelude::*;
///
/// let weight = Parameter::<S2<3, 2>, f32, Cpu>::normal(1.0, Cpu);
/// let rows = (weight.tied(), weight.t(), weight).tensor_table()?;
/// assert_eq!((rows[1].view_of(), rows[2].tied_to()), (Some(0), Some(0)));
/// # Ok::<(), typetorch::Error>(())
/// ```
pub struct TensorEntry {
    pub(crate) path: String,
    pub(crate) tensor: SyncTensor,
    pub(crate) device: AnyDevice,
    pub(crate) declared: &'static LeafType,
    pub(crate) parameter: bool,
    pub(crate) transient: bool,
    /// No cast may round it.
    pub(crate) exact: bool,
    saved: bool,
    /// It is saved, and no earlier row that is tied to it is: the one row for a tensor's values.
    pub(crate) first_saved: bool,
    pub(crate) memory: Id,
    /// It had a [`Note`](crate::sys::note::Note), which most lack.
    pub(crate) noted: bool,
    /// It is a leaf of autograd whose dtype has gradients.
    pub(crate) can_train: bool,
    /// It is in a cell or a lock, and so open to writes through `&`.
    pub(crate) in_cell: bool,
    pub(crate) in_stage: bool,
    pub(crate) merge: Option<Merge>,
    pub(crate) tie: Option<usize>,
    pub(crate) view_of: Option<usize>,
    /// Another row is a different tensor on the same storage. Ties alone do not count.
    pub(crate) shares_storage: bool,
}

impl TensorEntry {
    /// Where it is, such as `blocks.3.attn.weight`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// A handle on the tensor. `+=` and the like on it change the model.
    pub fn tensor(&self) -> Tensor {
        let mut tensor = self.value();
        tensor.handle.is_field = true;
        tensor
    }

    /// A handle that is like any other value.
    pub(crate) fn value(&self) -> Tensor {
        Tensor::assume(self.tensor.shallow_clone(), self.device)
    }

    /// The same, or for a hollow tensor a copy of its values.
    pub(crate) fn readable(&self) -> Result<Tensor> {
        let values =
            crate::outline::readable(&self.tensor).map_err(|error| error.at(&self.path))?;
        Ok(Tensor::assume(values, self.device))
    }

    /// Whether it is a parameter, trainable or frozen, and not a buffer.
    pub fn is_parameter(&self) -> bool {
        self.parameter
    }

    /// Whether checkpoints hold it: it is neither transient nor a stored view.
    pub fn is_saved(&self) -> bool {
        self.saved
    }

    /// The position of the first row with the same tensor, unless this is the first.
    pub fn tied_to(&self) -> Option<usize> {
        self.tie
    }

    /// The position of the weight that this is a stored view of.
    pub fn view_of(&self) -> Option<usize> {
        self.view_of
    }

    pub(crate) fn meta(&self) -> Result<TensorMeta<'_>> {
        inspect(&self.tensor).map_err(|error| error.at(&self.path))
    }

    /// Whether a stage may keep it away from its device, since no forward pass writes it.
    pub(crate) fn rests(&self) -> bool {
        self.parameter && !self.transient && !self.in_cell
    }

    /// Whether another rank or replica has its values.
    pub(crate) fn is_elsewhere(&self) -> bool {
        self.meta().is_ok_and(|meta| meta.is_elsewhere())
    }

    pub(crate) fn is_raw(&self) -> bool {
        self.declared.role == Role::Raw
    }

    /// Fails unless `value` can be written into this tensor.
    pub(crate) fn expect_like(&self, value: &Tensor) -> Result<()> {
        let own = self.meta()?;
        self.expect(value, Some(own.sizes()), Some(own.kind()?))
    }

    /// Fails unless `value` can take this tensor's place in its field.
    pub(crate) fn expect_allowed(&self, value: &Tensor) -> Result<()> {
        self.declared.check_shape(value.as_tch())?;
        self.expect(value, None, self.declared.kind)
    }

    fn expect(&self, value: &Tensor, sizes: Option<&[i64]>, kind: Option<Kind>) -> Result<()> {
        let (new, device) = (inspect(value.as_tch())?, value.device());
        let (new_kind, found) = (new.kind()?, new.sizes());
        let error = if let Some(sizes) = sizes.filter(|&sizes| sizes != found) {
            Error::new(ErrorKind::Shape, format!("expected shape {sizes:?}, found {found:?}"))
        } else if let Some(kind) = kind.filter(|&kind| kind != new_kind) {
            let [expected, found] = [kind, new_kind].map(dtype::name);
            Error::new(ErrorKind::DType, format!("expected dtype {expected}, found {found}"))
        } else if new.strided != self.meta()?.strided {
            let [expected, found] = [!new.strided, new.strided]
                .map(|strided| if strided { "strided" } else { "sparse" });
            Error::new(ErrorKind::Invalid, format!("expected layout {expected}, found {found}"))
        } else if !same_device(self.device, device, self.is_raw()) {
            Error::between(
                self.device,
                device,
                format!("expected device {}, found {device}", self.device),
            )
        } else {
            return Ok(());
        };
        Err(error.at(&self.path))
    }
}

pub(crate) fn repeated_path(path: impl std::fmt::Display) -> Error {
    let message = "two tensors have this path: rename a field or a map's key";
    Error::new(ErrorKind::Invalid, message).at(path)
}

/// A row for each defined tensor of `value`, in the order of its fields.
pub(crate) fn table<M>(value: &(impl Tree<M> + ?Sized)) -> Result<Vec<TensorEntry>> {
    let mut rows = Vec::new();
    each_tensor(value, |at, leaf| {
        let meta = inspect(leaf.tch)?;
        if !meta.defined() {
            return Ok(());
        }
        let device = leaf.device.map_or_else(|| meta.device(), Ok)?;
        rows.push(TensorEntry {
            path: at.text(),
            tensor: SyncTensor::new(leaf.tch.shallow_clone()),
            device,
            declared: leaf.declared,
            memory: meta.memory(),
            noted: meta.note().is_some(),
            can_train: meta.trainable || !meta.computed && meta.kind().is_ok_and(dtype::is_float),
            parameter: meta.is_parameter(leaf.declared.role),
            transient: at.transient,
            exact: at.exact,
            saved: !at.transient,
            first_saved: !at.transient,
            in_cell: at.in_cell,
            in_stage: at.in_stage,
            merge: at.merge,
            tie: None,
            view_of: None,
            shares_storage: false,
        });
        Ok(())
    })?;
    let memories = rows.iter().map(|row| row.memory).zip(0..);
    for group in ties::storage_groups(memories, |index| {
        Ok((rows[index].meta()?, rows[index].declared.role))
    })? {
        let mut saved = FxHashSet::default();
        // One handle that calls the tensor a parameter makes it one.
        for member in &group {
            rows[member.first].parameter |= rows[member.index].parameter;
        }
        let shares_storage = group.iter().any(|member| member.first != group[0].first);
        for &ties::Member { index, first, view_of } in &group {
            let (parameter, follows) =
                (rows[first].parameter, view_of.is_some_and(|base| !rows[base].transient));
            let row = &mut rows[index];
            (row.parameter, row.shares_storage, row.saved) =
                (parameter, shares_storage, row.saved && !follows);
            row.first_saved = row.saved && saved.insert(first);
            (row.tie, row.view_of) = ((first != index).then_some(first), view_of);
        }
    }
    Ok(rows)
}

/// Makes each of `tensors` whose row is a tie a handle on that of the tie's first row.
pub(crate) fn follow_ties(rows: &[TensorEntry], tensors: &mut [tch::Tensor]) {
    for (position, row) in rows.iter().enumerate() {
        row.tie.inspect(|&first| tensors[position] = tensors[first].shallow_clone());
    }
}

/// Puts handles on `tensors` in `value`, one for each row of its [`table`].
pub(crate) fn replace_tensors<M>(value: &mut impl Tree<M>, tensors: &[tch::Tensor]) -> Result<()> {
    let mut tensors = tensors.iter();
    each_tensor_mut(value, |_, leaf| {
        if leaf.tch.defined() {
            *leaf.tch = tensors.next().expect("there is one for each row").shallow_clone();
        }
        Ok(())
    })
}
