//! Joining shards into one batch.

use rustc_hash::FxHashMap;

use super::Divisible;
use super::shards::Join;
use crate::device::Device;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::moves::{Rewrite, Staging, ToDevice};
use crate::sys::inspect::{Id, inspect};
use crate::transfer::allocate;
use crate::tree::{
    Copying, Cut, Moves, Node, NodeMut, Path, Plain, Request, Retag, Role, Walk, batch_axis,
    each_tensor,
};

/// A device on which `Shards`, a tuple of up to 8 or a `Vec`, can be joined.
#[diagnostic::on_unimplemented(
    message = "`{Shards}` are not shards of one batch",
    label = "these cannot be gathered on `{Self}`",
    note = "shards, in a tuple or a `Vec`, may differ only in their device and in the length of the batch axis"
)]
pub trait GatherFrom<Shards>: Device {
    /// The joined batch.
    type Whole;

    #[doc(hidden)]
    fn whole(self, shards: &Shards, origin: Origin) -> Result<Self::Whole>;
}

/// Where shards come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// A scatter, which copies to every shard what has no rows.
    Scatter,
    /// A closure on each replica. What has no rows there, such as a count, is only one shard's.
    Replicas,
}

#[diagnostic::do_not_recommend]
impl<D: Device, X: Divisible<D>> GatherFrom<Vec<X>> for D {
    type Whole = X::Shard;

    fn whole(self, shards: &Vec<X>, origin: Origin) -> Result<X::Shard> {
        let mut joiner = Joiner::new(self, origin);
        shards.iter().try_for_each(|shard| joiner.add(shard))?;
        joiner.finish()
    }
}

#[diagnostic::do_not_recommend]
impl<D: Device, X: ToDevice> GatherFrom<(X,)> for D {
    type Whole = X::On<D>;

    fn whole(self, shards: &(X,), _: Origin) -> Result<X::On<D>> {
        shards.0.to_device(self)
    }
}

/// The type of a tuple of shards, end to end on `D`.
pub trait Joined<D> {
    type Out;
}

impl<D, X> Joined<D> for (X,) {
    type Out = X;
}

macro_rules! tuples {
    ($([$($index:tt $shard:ident)*])*) => {$(
        impl<D, A: Rewrite<Join<D>, B>, B, $($shard),*> Joined<D> for (A, B, $($shard,)*)
        where
            (A::Out, $($shard,)*): Joined<D>,
        {
            type Out = <(A::Out, $($shard,)*) as Joined<D>>::Out;
        }

        #[diagnostic::do_not_recommend]
        impl<D: Device, A: Walk<Moves>, B: Walk<Moves>, $($shard: Walk<Moves>),*> GatherFrom<(A, B, $($shard,)*)> for D
        where
            (A, B, $($shard,)*): Joined<D, Out: Retag<A> + Retag<B> $(+ Retag<$shard>)*>,
        {
            type Whole = <(A, B, $($shard,)*) as Joined<D>>::Out;

            fn whole(self, shards: &(A, B, $($shard,)*), origin: Origin) -> Result<Self::Whole> {
                let mut joiner = Joiner::new(self, origin);
                joiner.add::<A>(&shards.0)?;
                joiner.add::<B>(&shards.1)?;
                $(joiner.add::<$shard>(&shards.$index)?;)*
                joiner.finish()
            }
        }
    )*};
}

tuples! {
    []
    [2 C]
    [2 C 3 E]
    [2 C 3 E 4 F]
    [2 C 3 E 4 F 5 G]
    [2 C 3 E 4 F 5 G 6 H]
    [2 C 3 E 4 F 5 G 6 H 7 I]
}

/// A tensor or a list of rows that every shard has.
struct Field {
    path: String,
    axis: Option<usize>,
}

/// Brings shards to one device under the whole's type, and joins their leaves into the first.
struct Joiner<Whole> {
    staging: Staging,
    request: Request<'static>,
    shards: Vec<Whole>,
    fields: Vec<Field>,
    plain: Vec<Plain>,
    origin: Origin,
}

impl<Whole: Walk<Moves>> Joiner<Whole> {
    fn new(device: impl Device, origin: Origin) -> Self {
        let request = Request { cut: Cut::Joining, ..Request::to(device, Copying::IfNeeded) };
        Self {
            staging: Staging::default(),
            request,
            shards: Vec::new(),
            fields: Vec::new(),
            plain: Vec::new(),
            origin,
        }
    }

    fn add<X: Walk<Moves>>(&mut self, shard: &X) -> Result<()>
    where
        Whole: Retag<X>,
    {
        let retagged: Whole = self.staging.retag(shard, &Path::ROOT, self.request)?;
        let mut shapes = Vec::new();
        each_tensor(&retagged, |_, leaf| {
            shapes.push(leaf.spec.axes);
            Ok(())
        })?;
        let (mut shapes, mut fields) = (shapes.into_iter(), Vec::new());
        shard.walk(&Path::ROOT, &mut |at, node| {
            let axis = match node {
                Node::Tensor(leaf) => {
                    let axis = batch_axis(leaf, shapes.next().flatten(), at)
                        .map_err(|error| error.at(at))?;
                    if axis.is_none()
                        && self.origin == Origin::Replicas
                        && !at.is_whole()
                        && leaf.tch.defined()
                    {
                        return Err(no_rows().at(at));
                    }
                    axis
                }
                Node::Rows(_) => None,
                Node::Custom { .. } => return Ok(()),
            };
            fields.push(Field { path: at.to_string(), axis });
            Ok(())
        })?;

        let plain = self.staging.take_plain();
        if let Some(result) =
            plain.iter().find(|plain| plain.unmarked && self.origin == Origin::Replicas)
        {
            return Err(no_rows().at(&result.path));
        }

        let number = self.shards.len();
        self.shards.push(retagged);
        if number == 0 {
            (self.fields, self.plain) = (fields, plain);
            return Ok(());
        }
        let missing = |from: &[Field], among: &[Field]| {
            from.iter()
                .find(|field| among.iter().all(|other| other.path != field.path))
                .map(|field| field.path.clone())
        };
        if !fields.iter().map(|field| &field.path).eq(self.fields.iter().map(|field| &field.path)) {
            let path = missing(&self.fields, &fields).or_else(|| missing(&fields, &self.fields));
            let message = format!("only one of shards 0 and {number} has it");
            return Err(Error::new(ErrorKind::Shape, message).at(path.unwrap_or_default()));
        }
        // A shard that has all the rows of a static batch does not show which axis counts them.
        self.fields
            .iter_mut()
            .zip(fields)
            .for_each(|(known, field)| known.axis = known.axis.or(field.axis));
        compare(&self.plain, &plain, number)
    }

    fn finish(mut self) -> Result<Whole> {
        if self.shards.is_empty() {
            return Err(Error::new(ErrorKind::Invalid, "there are no shards to gather"));
        }
        self.staging.settle(
            &mut self
                .shards
                .iter_mut()
                .map(|shard| shard as &mut dyn Walk<Moves>)
                .collect::<Vec<_>>(),
        )?;

        let mut columns: Vec<Vec<NodeMut<'_>>> = self.fields.iter().map(|_| Vec::new()).collect();
        for shard in &mut self.shards {
            let mut columns = columns.iter_mut();
            shard.walk_mut(&Path::ROOT, &mut |_, node| {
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

fn no_rows() -> Error {
    let message = "it has no rows, so the result would hold one replica's value: return a value for each \
                   row and reduce them afterwards, or, if it is the same for any rows, make it a field \
                   marked `#[typetorch(copy)]`";
    Error::new(ErrorKind::Shape, message)
}

/// Fails unless shard `number` has the plain data of the `first`.
fn compare(first: &[Plain], other: &[Plain], number: usize) -> Result<()> {
    let same = first.iter().zip(other).take_while(|(a, b)| a == b).count();
    let (path, message) = match (first.get(same), other.get(same)) {
        (None, None) => return Ok(()),
        (Some(a), Some(b)) if a.path == b.path => {
            let [ours, theirs] = [a, b].map(|plain| {
                printable(&plain.text[..plain.text.floor_char_boundary(80)]).to_string()
            });
            let fix =
                "of plain data, a gather joins only a list in a field marked `#[typetorch(split)]`";
            (&a.path, format!("it is {ours} in shard 0 and {theirs} in shard {number}: {fix}"))
        }
        (Some(a), b) => {
            let extra = b.filter(|_| other.len() > first.len()).unwrap_or(a);
            (&extra.path, format!("only one of shards 0 and {number} has it"))
        }
        (None, Some(b)) => (&b.path, format!("only one of shards 0 and {number} has it")),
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
            NodeMut::Mode(_) | NodeMut::Growing(_) => {}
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
                if tensors[0].spec.role == Role::Parameter {
                    whole = whole.f_detach()?.f_set_requires_grad(parts[0].requires_grad())?;
                }
                memo.insert(key.clone(), (whole, parts));
            }
            if let Some((whole, _)) = memo.get(&key) {
                tensors[0].spec.check_shape(whole)?;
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
        let facts = inspect(part)?;
        let differ = |kind, ours: String, theirs: String| {
            Err(Error::new(kind, format!("it is {ours} in shard 0 and {theirs} in shard {number}")))
        };
        let mut sizes = first.sizes().iter().zip(facts.sizes()).enumerate();
        if first.sizes().len() != facts.sizes().len()
            || sizes.any(|(index, (a, b))| a != b && Some(index) != axis)
        {
            return differ(
                ErrorKind::Shape,
                format!("{:?}", first.sizes()),
                format!("{:?}", facts.sizes()),
            );
        }
        if first.kind()? != facts.kind()? {
            return differ(
                ErrorKind::DType,
                dtype::name(first.kind()?),
                dtype::name(facts.kind()?),
            );
        }
        if axis.is_none() && facts.strided && !part.f_allclose(&parts[0], 0.0, 0.0, true)? {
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
            tch::Tensor::f_cat_out(
                &allocate(&sizes, first.kind()?, first.device()?)?,
                parts,
                axis as i64,
            )?
        }
        None => parts[0].f_to_device_(parts[0].device(), first.kind()?, false, true)?,
    })
}
