//! Recognises the calls by which `torch.save` writes a tensor, as `torch._utils` defines them.

use safetensors::tensor::Dtype;
use tch::Kind;

use super::pickle::{Id, Pickle, Value};
use crate::checkpoint::convert::FileDType::{self, Other, Tch};
use crate::checkpoint::stored::{StoredTensor, StoredView};

/// The most axes that libtorch's kernels take.
const MAX_AXES: usize = 64;

/// Each dtype's name in `torch`, and that of its storage class if it has one.
const DTYPES: [(&str, &str, FileDType); 20] = [
    ("float32", "FloatStorage", Tch(Kind::Float)),
    ("bfloat16", "BFloat16Storage", Tch(Kind::BFloat16)),
    ("float16", "HalfStorage", Tch(Kind::Half)),
    ("float64", "DoubleStorage", Tch(Kind::Double)),
    ("int64", "LongStorage", Tch(Kind::Int64)),
    ("int32", "IntStorage", Tch(Kind::Int)),
    ("int16", "ShortStorage", Tch(Kind::Int16)),
    ("int8", "CharStorage", Tch(Kind::Int8)),
    ("uint8", "ByteStorage", Tch(Kind::Uint8)),
    ("bool", "BoolStorage", Tch(Kind::Bool)),
    ("complex64", "ComplexFloatStorage", Tch(Kind::ComplexFloat)),
    ("complex128", "ComplexDoubleStorage", Tch(Kind::ComplexDouble)),
    ("complex32", "", Tch(Kind::ComplexHalf)),
    ("float8_e5m2", "", Tch(Kind::Float8e5m2)),
    ("float8_e4m3fn", "", Tch(Kind::Float8e4m3fn)),
    ("float8_e5m2fnuz", "", Tch(Kind::Float8e5m2fnuz)),
    ("float8_e4m3fnuz", "", Tch(Kind::Float8e4m3fnuz)),
    ("uint16", "", Other(Dtype::U16)),
    ("uint32", "", Other(Dtype::U32)),
    ("uint64", "", Other(Dtype::U64)),
];

/// A run of elements that is stored beside the pickle.
pub(super) struct Storage<'p> {
    pub key: &'p str,
    /// `None` if it is quantized.
    dtype: Option<FileDType>,
    /// The size of the elements that the file counts it in.
    pub width: u64,
}

impl Pickle {
    pub(super) fn text(&self, id: Id) -> Option<&str> {
        if let Value::Text(text) = &self.values[id] { Some(text) } else { None }
    }

    pub(super) fn list(&self, id: Id) -> Option<&[Id]> {
        if let Value::List(items) = &self.values[id] { Some(items) } else { None }
    }

    /// The module and the name of a class or a function.
    pub(super) fn global(&self, id: Id) -> Option<(&str, &str)> {
        let &Value::Global(module, name) = &self.values[id] else { return None };
        self.text(module).zip(self.text(name))
    }

    fn count(&self, id: Id) -> Option<i64> {
        if let Value::Integer(count @ 0..) = self.values[id] { Some(count) } else { None }
    }

    fn counts(&self, id: Id) -> Option<Vec<i64>> {
        let items = self.list(id).filter(|items| items.len() <= MAX_AXES)?;
        items.iter().map(|&item| self.count(item)).collect()
    }

    /// The storage that the value refers to, if it is such a reference.
    pub(super) fn storage(&self, id: Id) -> Option<Storage<'_>> {
        let &Value::Persistent(reference) = &self.values[id] else { return None };
        let &[_, class, key, _, _, ref view @ ..] = self.list(reference)? else { return None };
        // Before version 0.4, a storage could be a part of another.
        if view.iter().any(|&view| !matches!(self.values[view], Value::None)) {
            return None;
        }
        let (dtype, width) = match self.global(class)?.1 {
            "UntypedStorage" => (Some(Tch(Kind::Uint8)), 1),
            "QInt32Storage" => (None, 4),
            class if class.starts_with('Q') => (None, 1),
            class => {
                let dtype = DTYPES.iter().find(|row| row.1 == class && !class.is_empty())?.2;
                (Some(dtype), dtype.carrier()?.elt_size_in_bytes() as u64)
            }
        };
        Some(Storage { key: self.text(key)?, dtype, width })
    }

    /// The dense tensor that the value is, if it is one, with its offset counted from its storage's
    /// start and with no key yet.
    pub(super) fn tensor(&self, id: Id) -> Option<(Storage<'_>, StoredTensor)> {
        let call = |id| match self.values[id] {
            Value::Call { callee, arguments, .. } => Some((callee, self.list(arguments)?)),
            _ => None,
        };
        let (mut callee, mut arguments) = call(id)?;
        // A parameter, and a tensor with attributes, are calls around the tensor's own.
        for _ in 0..2 {
            (callee, arguments) = match (self.global(callee)?, arguments) {
                (
                    ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state"),
                    [data, ..],
                ) => call(*data)?,
                (("torch._tensor", "_rebuild_from_type_v2"), [inner, class, arguments, ..])
                    if matches!(self.global(*class)?, ("torch", "Tensor")) =>
                {
                    (*inner, self.list(*arguments)?)
                }
                _ => break,
            };
        }
        let (&[storage, first, sizes, strides], rest) = arguments.split_first_chunk()?;
        let storage = self.storage(storage)?;
        let (dtype, flags) = match (self.global(callee)?, rest) {
            (("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2"), _) => {
                (storage.dtype?, rest.get(2))
            }
            (("torch._utils", "_rebuild_tensor_v3"), [_, _, dtype, flags @ ..]) => {
                let name = self.global(*dtype)?.1;
                (DTYPES.iter().find(|row| row.0 == name)?.2, flags.first())
            }
            _ => return None,
        };
        let is_set = |name| match flags.map(|&flags| &self.values[flags]) {
            Some(Value::Dict(items)) => items.as_chunks().0.iter().take(8).any(|&[key, value]| {
                self.text(key) == Some(name) && matches!(self.values[value], Value::Bool(true))
            }),
            _ => false,
        };
        let view = StoredView {
            strides: self.counts(strides)?,
            conjugate: is_set("conj"),
            negative: is_set("neg"),
        };
        Some((storage, lay_out(dtype, self.count(first)?, &self.counts(sizes)?, view)?))
    }
}

/// A tensor whose elements start at `first` in its storage. `None` if the numbers overflow.
fn lay_out(dtype: FileDType, first: i64, sizes: &[i64], view: StoredView) -> Option<StoredTensor> {
    let width = dtype.carrier()?.elt_size_in_bytes() as i64;
    let (mut elements, mut reach, mut row_major) = (1_i64, 1_i64, true);
    for (&size, &stride) in sizes.iter().zip(&view.strides).rev() {
        row_major &= size == 1 || stride == elements;
        elements = elements.checked_mul(size)?;
        reach = reach.checked_add((size - 1).max(0).checked_mul(stride)?)?;
    }
    elements.checked_mul(width).filter(|_| sizes.len() == view.strides.len())?;
    let (first, reach) = if elements == 0 { (0, 0) } else { (first, reach) };
    let is_plain = elements == 0 || row_major && !view.conjugate && !view.negative;
    Some(StoredTensor {
        key: String::new(),
        dtype,
        shape: sizes.iter().map(|&size| size as usize).collect(),
        shard: 0,
        offset: first.checked_mul(width)? as u64,
        bytes: reach.checked_mul(width)? as usize,
        view: (!is_plain).then(|| Box::new(view)),
    })
}
