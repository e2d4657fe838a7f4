//! Joins the tensors and lists of shards, and checks that the rest is the same in all.

use std::{cell::RefCell, fmt::Debug, ops::Range};

use rustc_hash::FxHashMap;

use super::rows::batch_axis;
use crate::device::Device;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::sys::block::allocate;
use crate::sys::inspect::{Id, inspect};
use crate::transfer::{Copying, Overwrite, Request, Source, Transfer, overwrite};
use crate::tree::{
    BatchPolicy, LeafRef, LeafType, Moves, NodeMut, Path, Rebuild, Role, Tree, each_node_mut,
};

/// Where shards come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ShardSource {
    /// A scatter, which copies to every shard what has no rows.
    Scatter,
    /// A closure on each replica. What has no rows there, such as a count, is only one shard's.
    Replicas,
}

/// Something that every shard must have.
#[derive(PartialEq)]
struct Field {
    path: String,
    /// For plain data, its value. `None` for a tensor or a list of rows, which is joined.
    text: Option<String>,
    axis: Option<usize>,
    /// It has no rows and is not marked `copy`, so it may be a result for one shard alone.
    unmarked: bool,
}

/// Lists a shard's fields while it is rebuilt, and leaves all its rows.
#[derive(Default)]
struct Fields(RefCell<Vec<Field>>);

impl BatchPolicy for Fields {
    fn tensor(&self, leaf: LeafRef<'_>, new: &LeafType, at: &Path<'_>) -> Result<tch::Tensor> {
        let axis = batch_axis(leaf, new.axes, at)?;
        let unmarked = axis.is_none() && !at.is_whole() && leaf.tch.defined();
        self.0.borrow_mut().push(Field { path: at.text(), text: None, axis, unmarked });
        Ok(leaf.tch.shallow_clone())
    }

    fn rows(&self, count: usize, plain: bool, at: &Path<'_>) -> Result<Range<usize>> {
        if !plain {
            let message =
                "a gather does not join `Items`: move each shard's, and chain their iterators";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        self.0.borrow_mut().push(Field {
            path: at.text(),
            text: None,
            axis: None,
            unmarked: false,
        });
        Ok(0..count)
    }

    fn joins(&self) -> bool {
        true
    }

    fn other(&self, value: &dyn Debug, variant: bool, at: &Path<'_>) {
        let mut text = format!("{value:?}");
        // Equal hash sets list their items in different orders.
        if let Some(items) = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            let mut items: Vec<_> = items.split(", ").collect();
            items.sort_unstable();
            text = format!("{{{}}}", items.join(", "));
        }
        let unmarked = !variant && !at.is_whole();
        self.0.borrow_mut().push(Field { path: at.text(), text: Some(text), axis: None, unmarked });
    }
}

/// Brings shards to one device under the whole's type, and joins their leaves into the first.
pub(super) struct Joiner<Whole> {
    transfer: Transfer,
    request: Request<'static>,
    source: ShardSource,
    shards: Vec<Whole>,
    fields: Vec<Field>,
}

impl<Whole: Tree<Moves>> Joiner<Whole> {
    pub fn new(device: impl Device, source: ShardSource) -> Self {
        let request = Request::to(device, Copying::IfApart);
        Self {
            transfer: Transfer::default(),
            request,
            source,
            shards: Vec::new(),
            fields: Vec::new(),
        }
    }

    pub fn add<X>(&mut self, shard: &X) -> Result<()>
    where
        Whole: Rebuild<X>,
    {
        let (fields, number) = (Fields::default(), self.shards.len());
        self.shards.push(self.transfer.rebuild_at(
            shard,
            self.request,
            &Path::ROOT,
            Some(&fields),
        )?);
        let fields = fields.0.into_inner();
        if let Some(field) =
            fields.iter().find(|field| field.unmarked && self.source == ShardSource::Replicas)
        {
            let message = "it has no rows, so the result would hold one replica's value: return a value for each \
                           row and reduce them afterwards, or, if it is the same for any rows, make it a field \
                           marked `#[typetorch(copy)]`";
            return Err(Error::new(ErrorKind::Shape, message).at(&field.path));
        }
        if number == 0 {
            self.fields = fields;
            return Ok(());
        }
        compare(&self.fields, &fields, number)?;
        // A shard that has all the rows of a static batch does not show which axis counts them.
        self.fields
            .iter_mut()
            .zip(fields)
            .for_each(|(known, field)| known.axis = known.axis.or(field.axis));
        Ok(())
    }

    pub fn finish(mut self) -> Result<Whole> {
        if self.shards.is_empty() {
            return Err(Error::new(ErrorKind::Invalid, "there are no shards to gather"));
        }
        self.transfer.finish(self.shards.iter_mut().map(|shard| shard as _))?;
        self.fields.retain(|field| field.text.is_none());
        let mut columns: Vec<Vec<NodeMut<'_>>> = self.fields.iter().map(|_| Vec::new()).collect();
        for shard in &mut self.shards {
            let mut columns = columns.iter_mut();
            each_node_mut(shard, |_, node| {
                if matches!(node, NodeMut::Tensor(_) | NodeMut::Rows(_)) {
                    columns.next().expect("the walks meet the same nodes").push(node);
                }
                Ok(())
            })?;
        }
        let mut joined = FxHashMap::default();
        for (field, column) in self.fields.iter().zip(columns) {
            join(column, field.axis, &mut joined).map_err(|error| error.at(&field.path))?;
        }
        Ok(self.shards.swap_remove(0))
    }
}

/// Fails unless shard `number` has the fields and the plain data of the `first`.
fn compare(first: &[Field], other: &[Field], number: usize) -> Result<()> {
    let same = first
        .iter()
        .zip(other)
        .take_while(|(a, b)| (&a.path, &a.text) == (&b.path, &b.text))
        .count();
    let (path, message) = match (first.get(same), other.get(same)) {
        (None, None) => return Ok(()),
        (Some(a), Some(b)) if a.path == b.path => {
            let [ours, theirs] = [a, b].map(|field| field.text.as_deref().unwrap_or("joined"));
            let [ours, theirs] =
                [ours, theirs].map(|text| printable(&text[..text.floor_char_boundary(80)]));
            let fix =
                "of plain data, a gather joins only a list in a field marked `#[typetorch(split)]`";
            (&a.path, format!("it is {ours} in shard 0 and {theirs} in shard {number}: {fix}"))
        }
        (a, b) => {
            let extra = a.filter(|a| other.iter().all(|field| field.path != a.path)).or(b).or(a);
            (&extra.expect("one has it").path, format!("only one of shards 0 and {number} has it"))
        }
    };
    Err(Error::new(ErrorKind::Shape, message).at(path))
}

/// The results so far by the tensors that went into them, which are kept so that no id is reused.
type Memo = FxHashMap<(Vec<Id>, Option<usize>), (tch::Tensor, Vec<tch::Tensor>)>;

/// Joins one field's nodes into the first of them.
fn join(column: Vec<NodeMut<'_>>, axis: Option<usize>, memo: &mut Memo) -> Result<()> {
    let (mut tensors, mut lists) = (Vec::new(), Vec::new());
    for node in column {
        match node {
            NodeMut::Tensor(leaf) => tensors.push(leaf),
            NodeMut::Rows(rows) => lists.push(rows),
            _ => {}
        }
    }
    match (&mut tensors[..], &mut lists[..]) {
        ([], [first, others @ ..]) => {
            others.iter_mut().for_each(|other| first.append(&mut **other))
        }
        (tensors, []) => {
            let parts: Vec<_> = tensors.iter().map(|leaf| leaf.tch.shallow_clone()).collect();
            let key =
                (parts.iter().map(|part| Ok(inspect(part)?.id)).collect::<Result<Vec<_>>>()?, axis);
            if !memo.contains_key(&key) && key.0.iter().any(|&id| id != 0) {
                let mut whole = concatenate(&parts, axis)?;
                if tensors[0].declared.role == Role::Parameter {
                    whole = whole.f_detach()?.f_set_requires_grad(parts[0].requires_grad())?;
                }
                memo.insert(key.clone(), (whole, parts));
            }
            if let Some((whole, _)) = memo.get(&key) {
                tensors[0].declared.check_shape(whole)?;
                *tensors[0].tch = whole.shallow_clone();
            }
        }
        _ => {
            return Err(Error::new(
                ErrorKind::Shape,
                "it is a tensor in some shards and a list in others",
            ));
        }
    }
    Ok(())
}

/// The parts end to end along `axis`, or with no axis, the value that they all have.
fn concatenate(parts: &[tch::Tensor], axis: Option<usize>) -> Result<tch::Tensor> {
    let first = inspect(&parts[0])?;
    for (number, part) in parts.iter().enumerate().skip(1) {
        let meta = inspect(part)?;
        let differ = |kind, ours: String, theirs: String| {
            Err(Error::new(kind, format!("it is {ours} in shard 0 and {theirs} in shard {number}")))
        };
        let mut sizes = first.sizes().iter().zip(meta.sizes()).enumerate();
        if first.sizes().len() != meta.sizes().len()
            || sizes.any(|(index, (a, b))| a != b && Some(index) != axis)
        {
            return differ(
                ErrorKind::Shape,
                format!("{:?}", first.sizes()),
                format!("{:?}", meta.sizes()),
            );
        }
        if first.kind()? != meta.kind()? {
            return differ(ErrorKind::DType, dtype::name(first.kind()?), dtype::name(meta.kind()?));
        }
        if axis.is_none() && meta.strided && !part.f_allclose(&parts[0], 0.0, 0.0, true)? {
            let message = format!(
                "it has no batch axis to be joined along, yet shards 0 and {number} differ in it"
            );
            return Err(Error::new(ErrorKind::Shape, message));
        }
    }
    Ok(match axis {
        Some(axis) if !first.strided || parts.iter().any(tch::Tensor::requires_grad) => {
            tch::Tensor::f_cat(parts, axis as i64)?
        }
        Some(axis) => {
            let mut sizes = first.sizes().to_vec();
            sizes[axis] = parts.iter().map(|part| part.size()[axis]).sum();
            fill_from(allocate(&sizes, first.kind()?, first.device()?)?, parts, axis)?
        }
        None => parts[0].f_to_device_(parts[0].device(), first.kind()?, false, true)?,
    })
}

/// Writes `parts` end to end into `whole`. On the host, libtorch would use one thread for it.
fn fill_from(whole: tch::Tensor, parts: &[tch::Tensor], axis: usize) -> Result<tch::Tensor> {
    let metas = parts.iter().map(inspect).collect::<Result<Vec<_>>>()?;
    let is_plain = metas
        .iter()
        .all(|meta| meta.contiguous && meta.device().is_ok_and(|device| device.is_cpu()));
    if axis > 0 || !is_plain || whole.numel() < 1 << 16 {
        return Ok(tch::Tensor::f_cat_out(&whole, parts, axis as i64)?);
    }
    let places =
        whole.f_split_with_sizes(Vec::from_iter(metas.iter().map(|meta| meta.sizes()[0])), 0)?;
    let writes = places.iter().zip(&metas).map(|(tensor, meta)| {
        Ok(Overwrite { tensor, source: Source::Memory(meta.bytes()?), kind: meta.kind()? })
    });
    overwrite(&writes.collect::<Result<Vec<_>>>()?)?;
    Ok(whole)
}
