//! What a call asks for, and what that means for each leaf.

use std::{cell::RefCell, fmt::Debug};

use tch::Kind;

use super::retag::Shift;
use super::{Change, Cut, LeafRef, Path, Role, Spec};
use crate::device::{AnyDevice, Device, Placement};
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sealed::Token;
use crate::sys::inspect::inspect;

/// A move, cast or conversion. A leaf's own type overrules it.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub route: Route,
    /// The dtype for dynamic floats.
    pub dtype: Option<Kind>,
    pub copying: Copying,
    /// The device was named by a scoped value, so scoped leaves may follow it.
    pub scoped: bool,
    /// Take `route` and `dtype` from the types' own changes.
    pub infer: bool,
    /// What happens to the rows of a batch.
    pub cut: Cut<'a>,
    /// Copies from the host to a card overlap the work that is queued there.
    pub background: bool,
}

/// Where dynamic leaves go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Stay,
    To(AnyDevice),
    Replace { from: AnyDevice, to: AnyDevice },
}

/// When a leaf's elements are copied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copying {
    /// The result is independent of the source.
    Always,
    /// The source is consumed, so a leaf that is already in place is kept.
    IfNeeded,
    /// A leaf that is not already in place is an error.
    Never,
}

impl Request<'_> {
    /// An independent copy, of which only the types decide the place.
    pub const STAY: Self = Self {
        route: Route::Stay,
        dtype: None,
        copying: Copying::Always,
        scoped: false,
        infer: false,
        cut: Cut::Whole,
        background: false,
    };

    /// A move to `device`.
    pub fn to<D: Device>(device: D, copying: Copying) -> Self {
        let scoped = D::PLACEMENT == Placement::Scoped;
        Self { route: Route::To(device.to_any()), copying, scoped, ..Self::STAY }
    }
}

/// What must happen to one leaf.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub role: Role,
    pub device: AnyDevice,
    /// `None` keeps the dtype.
    pub kind: Option<Kind>,
    /// It is in place already, and the call allows keeping it.
    pub keep: bool,
    /// As in [`Request`].
    pub background: bool,
}

/// What retagging has met so far.
#[derive(Default)]
pub(crate) struct Tally {
    /// One for each tensor, in walking order.
    pub orders: Vec<Order>,
    /// Whether any leaf obeyed the route; `None` until a leaf is met.
    pub moved: Option<bool>,
    /// Whether any float took the requested dtype; `None` until a float is met.
    pub cast: Option<bool>,
    /// The value includes an optimizer, so its copy trains by itself.
    pub has_optimizer: bool,
    /// In a gather, the data that is no tensor and no list of rows.
    pub plain: Vec<Plain>,
}

/// Data of one shard that a gather cannot join, and so must find in every shard.
#[derive(PartialEq)]
pub(crate) struct Plain {
    pub path: String,
    pub text: String,
    /// It could be a result, such as a count: it is no enum's variant, and is not marked `copy`.
    pub unmarked: bool,
}

/// A request on its way down a tree. Only this crate can make one.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub(crate) request: &'a Request<'a>,
    pub(crate) tally: &'a RefCell<Tally>,
}

impl<'a> Context<'a> {
    /// Runs `retag` for the inside of a value whose type parameters undergo `change`.
    #[inline]
    pub fn within<T>(self, change: Change, retag: impl FnOnce(Context<'_>) -> T) -> T {
        let mut request = *self.request;
        if request.infer {
            match change.device {
                Shift::Silent => {}
                Shift::To(device) => request.route = Route::To(device),
                Shift::Unclear => request.route = Route::Stay,
            }
            match change.dtype {
                Shift::Silent => {}
                Shift::To(kind) => request.dtype = Some(kind).filter(|&kind| dtype::is_float(kind)),
                Shift::Unclear => request.dtype = None,
            }
        }
        retag(Context { request: &request, tally: self.tally })
    }

    /// Tells a gather about plain data.
    #[inline]
    pub(super) fn note_plain<T: Debug>(self, at: &Path<'_>, value: &T) {
        if matches!(self.request.cut, Cut::Joining) && size_of::<T>() > 0 {
            self.note(at, value, !at.is_whole());
        }
    }

    /// Tells a gather which variant an enum has.
    #[inline]
    pub fn note_variant(self, at: &Path<'_>, name: &str) {
        if matches!(self.request.cut, Cut::Joining) {
            self.note(at, &format_args!("{name}"), false);
        }
    }

    #[inline(never)]
    fn note(self, at: &Path<'_>, value: &dyn Debug, unmarked: bool) {
        let mut text = format!("{value:?}");
        // Equal hash sets list their items in different orders.
        if let Some(items) = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            let mut items: Vec<_> = items.split(", ").collect();
            items.sort_unstable();
            text = format!("{{{}}}", items.join(", "));
        }
        self.tally.borrow_mut().plain.push(Plain { path: at.to_string(), text, unmarked });
    }

    /// The new value of a field that holds a device.
    pub fn device<A: Device, B: Device>(self, device: A, at: &Path<'_>) -> Result<B> {
        let device = self.destination(A::PLACEMENT, B::PLACEMENT, device.to_any(), false);
        Ok(B::assume(device.map_err(|error| error.at(at))?, Token))
    }

    /// Where the route sends something that is on `now`, if anywhere.
    pub(super) fn routed(self, now: AnyDevice, raw: bool) -> Option<AnyDevice> {
        match self.request.route {
            Route::To(device) => Some(device),
            Route::Replace { from, to } if agree(now, from, raw) => Some(to),
            _ => None,
        }
    }

    fn destination(
        self,
        old: Placement,
        new: Placement,
        now: AnyDevice,
        raw: bool,
    ) -> Result<AnyDevice> {
        match (old, new) {
            (_, Placement::Fixed(device)) => Ok(device),
            (_, Placement::Dynamic) => Ok(self.routed(now, raw).unwrap_or(now)),
            (_, Placement::Scoped) if self.request.scoped => {
                Ok(self.routed(now, raw).unwrap_or(now))
            }
            (Placement::Scoped, Placement::Scoped) => Ok(now),
            (_, Placement::Scoped) => {
                let message = "only `to_device(device)`, with the replica's own device value, \
                               puts a tensor on a replica";
                Err(Error::new(ErrorKind::Device, message))
            }
        }
    }

    /// Notes that something on `now` goes to `device`, and says whether it is in place already.
    pub(super) fn note_move(self, now: AnyDevice, device: AnyDevice, raw: bool) -> Result<bool> {
        let in_place = agree(now, device, raw);
        if !in_place && self.request.copying == Copying::Never {
            let message = format!(
                "expected a tensor on {device}, found one on {now}: `into_device` moves it"
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        *self.tally.borrow_mut().moved.get_or_insert(false) |=
            self.routed(now, raw) == Some(device);
        Ok(in_place)
    }

    /// Decides what happens to `leaf`, whose new type says `spec`. Returns its new device.
    pub(super) fn order(self, leaf: LeafRef<'_>, spec: &Spec) -> Result<AnyDevice> {
        let (role, background) = (spec.role, self.request.background);
        let mut order =
            Order { role, device: AnyDevice::Cpu(0), kind: None, keep: true, background };
        if let Some(now) = leaf.location()? {
            let raw = spec.role == Role::Raw;
            order.device = self.destination(leaf.spec.placement, spec.placement, now, raw)?;
            let in_place = self.note_move(now, order.device, raw)?;
            order.kind = self.cast(leaf, spec)?;
            order.keep =
                in_place && order.kind.is_none() && self.request.copying != Copying::Always;
        }
        self.tally.borrow_mut().orders.push(order);
        Ok(order.device)
    }

    /// The dtype that `leaf` must change to, if it must.
    fn cast(self, leaf: LeafRef<'_>, spec: &Spec) -> Result<Option<Kind>> {
        if self.request.dtype.is_none() && (spec.kind.is_none() || spec.kind == leaf.spec.kind) {
            return Ok(None);
        }
        let now = leaf.spec.kind.map_or_else(|| inspect(leaf.tch)?.kind(), Ok)?;
        let float = dtype::has_gradients(now) || dtype::is_float8(now);
        let wanted = match self.request.dtype.filter(|_| float) {
            Some(part) if dtype::is_complex(now) => Some(complex_of(part)?),
            wanted => wanted,
        };
        let kind = spec.kind.or(wanted);
        if float {
            *self.tally.borrow_mut().cast.get_or_insert(false) |= kind == wanted;
        }
        Ok(kind.filter(|&kind| kind != now))
    }
}

/// The complex dtype whose parts are `part`.
fn complex_of(part: Kind) -> Result<Kind> {
    match part {
        Kind::Half => Ok(Kind::ComplexHalf),
        Kind::Float => Ok(Kind::ComplexFloat),
        Kind::Double => Ok(Kind::ComplexDouble),
        _ => {
            let message =
                format!("it is complex, and no complex dtype has parts of {}", dtype::name(part));
            Err(Error::new(ErrorKind::DType, message))
        }
    }
}

/// Whether two devices count as one. A raw tensor on the CPU agrees with every logical CPU.
pub(crate) fn agree(a: AnyDevice, b: AnyDevice, raw: bool) -> bool {
    a == b || (raw && a.is_cpu() && b.is_cpu())
}
