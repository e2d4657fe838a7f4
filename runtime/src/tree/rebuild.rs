//! Rebuilding a value under another type. A [`Policy`] says what each leaf becomes.

use std::{fmt::Debug, ops::Range};

use tch::Kind;

use self::InferredTarget::{All, Ambiguous, NoParameter};
use super::{LeafRef, LeafRequest, LeafType, Moves, Path, Site, Tree};
use crate::device::{AnyDevice, Device, Placement};
use crate::dtype::DType;
use crate::error::Result;

/// `Self` has the structure of `Source`, on other devices or in other dtypes.
///
/// It is the bound of [`convert`](crate::ToDevice::convert), and `#[derive(ToDevice)]` implements it.
///
/// ```
/// use typetorch::{nn::Linear, prelude::*, tree::Rebuild};
///
/// fn twice<A: ToDevice, B: Rebuild<A>>(model: &A) -> typetorch::Result<[B; 2]> {
///     Ok([model.convert()?, model.convert()?])
/// }
/// let _: [Linear<2, 2, CpuN<1>, f64>; 2] = twice(&Linear::<2, 2, Cpu>::new(Cpu))?;
/// # Ok::<(), typetorch::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Source}` cannot be converted to `{Self}`",
    note = "a conversion changes devices and floating-point dtypes, and nothing else",
    note = "a type parameter that no move should change can be marked `#[typetorch(fixed)]`"
)]
pub trait Rebuild<Source>: Tree<Moves> + Sized {
    /// How the type's parameters differ from the source's.
    const CHANGE: TypeChange = TypeChange::NONE;

    /// Copies the structure. The new leaves hold the source's tensors until the call that made `cx`
    /// replaces them, so the result must not be used for anything else.
    fn rebuild(source: &Source, at: &Path<'_>, cx: Context<'_>) -> Result<Self>;
}

/// Decides where each leaf of a rebuilt value goes. By default, everything stays.
pub(crate) trait Policy {
    /// The device of `leaf` once it has the type `new`.
    fn tensor(
        &self,
        leaf: LeafRef<'_>,
        _new: &LeafType,
        _: &Path<'_>,
        _: Context<'_>,
    ) -> Result<AnyDevice> {
        Ok(leaf.device.unwrap_or_default())
    }

    /// The new value of a field that holds a device, given its old and new placement (`None` for a `tch::Device`).
    fn device(
        &self,
        now: AnyDevice,
        _types: Option<[Placement; 2]>,
        _: &Path<'_>,
        _: Context<'_>,
    ) -> Result<AnyDevice> {
        Ok(now)
    }

    /// What to ask of a user's [`Leaf`](super::Leaf) that is at `location`.
    fn custom(
        &self,
        _location: Option<AnyDevice>,
        _: &Path<'_>,
        _: Context<'_>,
    ) -> Result<LeafRequest> {
        Ok(LeafRequest { device: None, dtype: None, may_share: false })
    }

    /// Where the stage at a path is to run, given where it does.
    fn site(&self, site: Option<&Site>, _: &Path<'_>, _: Context<'_>) -> Option<Site> {
        site.cloned()
    }

    /// The dtype that dynamic floats get.
    fn dtype(&self, _: &Path<'_>, _: Context<'_>) -> Option<Kind> {
        None
    }
}

/// Decides which rows of a batch a rebuilt value keeps.
pub(crate) trait BatchPolicy {
    /// A handle on the part of `leaf` that becomes a leaf of the type `new`.
    fn tensor(&self, leaf: LeafRef<'_>, new: &LeafType, at: &Path<'_>) -> Result<tch::Tensor>;

    /// The part of a list that has `count` rows. `plain` says that its items hold no tensor.
    fn rows(&self, count: usize, plain: bool, at: &Path<'_>) -> Result<Range<usize>>;

    /// Is told of data that has no rows: a plain value, or the name of an enum's `variant`.
    fn other(&self, _value: &dyn Debug, _variant: bool, _: &Path<'_>) {}

    /// Whether the value is one of several shards that are being joined.
    fn joins(&self) -> bool {
        false
    }
}

/// A new value around further handles on the tensors of `source`.
pub(crate) fn with_same_tensors<T: Rebuild<T>>(source: &T) -> Result<T> {
    rebuild_with(source, None)
}

/// The same under another type, which must be true of those tensors. `batch` is shown each leaf.
pub(crate) fn rebuild_with<A, B: Rebuild<A>>(
    source: &A,
    batch: Option<&dyn BatchPolicy>,
) -> Result<B> {
    struct Stay;
    impl Policy for Stay {}
    B::rebuild(source, &Path::ROOT, Context::new(&Stay, batch))
}

/// What a rebuild carries down the tree. Only this crate can make one.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub(crate) policy: &'a dyn Policy,
    pub(crate) batch: Option<&'a dyn BatchPolicy>,
    /// What the nearest enclosing type that has such parameters does with its devices and dtypes.
    pub(crate) change: TypeChange,
    pub(crate) in_optimizer: bool,
    /// In an optimizer, the path of the parameter that the state is for.
    pub(crate) state_of: Option<&'a str>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(policy: &'a dyn Policy, batch: Option<&'a dyn BatchPolicy>) -> Self {
        Self { policy, batch, change: TypeChange::NONE, in_optimizer: false, state_of: None }
    }

    /// The context for the inside of a value whose type parameters undergo `change`.
    #[inline]
    pub fn within(self, TypeChange { device, dtype }: TypeChange) -> Self {
        let change = TypeChange {
            device: device.or(self.change.device),
            dtype: dtype.or(self.change.dtype),
        };
        Self { change, ..self }
    }

    /// The new value of a field that holds a device.
    pub fn device<A: Device, B: Device>(self, device: A, at: &Path<'_>) -> Result<B> {
        let device =
            self.policy.device(device.to_any(), Some([A::PLACEMENT, B::PLACEMENT]), at, self);
        Ok(B::assume(device.map_err(|error| error.at(at))?, crate::sealed::Token))
    }

    /// Says which variant an enum has, since a gather must find the same in every shard.
    #[inline]
    pub fn variant(self, name: &str, at: &Path<'_>) {
        self.batch.inspect(|batch| batch.other(&format_args!("{name}"), true, at));
    }

    /// Reports a plain value, since a gather must find the same in every shard.
    #[inline]
    pub(super) fn plain<T: Debug>(self, value: &T, at: &Path<'_>) {
        self.batch.filter(|_| size_of::<T>() > 0).inspect(|batch| batch.other(value, false, at));
    }
}

/// What a change of type parameters does to devices and dtypes.
///
/// A conversion names no device, so dynamic leaves learn from this where their struct is going.
#[derive(Clone, Copy)]
pub struct TypeChange {
    pub(crate) device: InferredTarget<AnyDevice>,
    pub(crate) dtype: InferredTarget<Kind>,
}

#[derive(Clone, Copy)]
pub(crate) enum InferredTarget<T> {
    /// The type has no such parameter, so the enclosing type decides.
    NoParameter,
    /// Every such parameter changes, and to this.
    All(T),
    /// Some parameters stay, or they change to different targets, so dynamic tensors stay as they are.
    Ambiguous,
}

impl<T> InferredTarget<T> {
    fn or(self, outer: Self) -> Self {
        if let NoParameter = self { outer } else { self }
    }
}

const fn equal(a: AnyDevice, b: AnyDevice) -> bool {
    use AnyDevice::{Cpu, Cuda, Mps};
    matches!((a, b), (Cpu(a), Cpu(b)) | (Cuda(a), Cuda(b)) if a == b)
        || matches!((a, b), (Mps, Mps))
}

impl TypeChange {
    /// No parameter is a device or a dtype.
    pub const NONE: Self = Self { device: NoParameter, dtype: NoParameter };

    /// A device parameter goes from `A` to `B`.
    pub const fn device<A: Device, B: Device>() -> Self {
        let device = match (A::PLACEMENT, B::PLACEMENT) {
            (Placement::Fixed(a), Placement::Fixed(b)) if equal(a, b) => Ambiguous,
            (_, Placement::Fixed(b)) => All(b),
            _ => Ambiguous,
        };
        Self { device, ..Self::NONE }
    }

    /// A dtype parameter goes from `A` to `B`.
    pub const fn dtype<A: DType, B: DType>() -> Self {
        let dtype = match (A::KIND, B::KIND) {
            (Some(a), Some(b)) if a as u8 == b as u8 => Ambiguous,
            (_, Some(b)) => All(b),
            _ => Ambiguous,
        };
        Self { dtype, ..Self::NONE }
    }

    /// Both changes at once.
    pub const fn and(self, other: Self) -> Self {
        let device = match (self.device, other.device) {
            (NoParameter, only) | (only, NoParameter) => only,
            (All(a), All(b)) if equal(a, b) => self.device,
            _ => Ambiguous,
        };
        let dtype = match (self.dtype, other.dtype) {
            (NoParameter, only) | (only, NoParameter) => only,
            (All(a), All(b)) if a as u8 == b as u8 => self.dtype,
            _ => Ambiguous,
        };
        Self { device, dtype }
    }
}
