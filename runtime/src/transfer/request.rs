//! What a call asks for, and the policy that works out from it where each leaf goes.

use std::cell::{Cell, RefCell};

use tch::Kind;

use crate::device::{AnyDevice, Device, Placement};
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::outline::is_outlining;
use crate::sys::inspect::inspect;
use crate::tree::{
    Context, InferredTarget, LeafRef, LeafRequest, LeafType, Path, Policy, Role, Selection, Site,
    same_device,
};

/// A move, cast or conversion. A leaf whose new type names a device or a dtype gets that instead.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub route: Route,
    /// The dtype for dynamic floats.
    pub dtype: Option<Kind>,
    pub copying: Copying,
    /// The device was given as a replica's own, so leaves whose type is a replica's may go there.
    pub scoped: bool,
    /// Take `route` and `dtype` from the changes in the types' parameters.
    pub infer: bool,
    /// `route` and `dtype` apply only at these paths.
    pub only: Option<&'a Selection>,
    /// Copies from the host to a card overlap the work that is queued there.
    pub background: bool,
    /// The copies are bare values, which neither require a gradient nor bring one.
    pub detached: bool,
    /// It takes no scratch memory on a card, whose budget has no room for any.
    pub lean: bool,
}

/// Where leaves go whose new type names no device.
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
    /// A leaf that is already in place is kept.
    IfNeeded,
    /// The same, but a cache must be all the copy's own, not only those of its tensors that are converted.
    ButCaches,
    /// As `IfNeeded`, for a caller that will copy it anyway: logical CPUs count as one place.
    IfApart,
    /// A leaf that is not already in place is an error.
    Never,
}

impl Request<'_> {
    /// An independent copy. A tensor changes device or dtype only if its new type names another.
    pub const STAY: Self = Self {
        route: Route::Stay,
        dtype: None,
        copying: Copying::Always,
        scoped: false,
        infer: false,
        only: None,
        background: false,
        detached: false,
        lean: false,
    };

    /// A move to `device`.
    pub fn to<D: Device>(device: D, copying: Copying) -> Self {
        let scoped = D::PLACEMENT == Placement::Scoped;
        Self { route: Route::To(device.to_any()), copying, scoped, ..Self::STAY }
    }
}

/// What must happen to one tensor.
#[derive(Clone, Copy)]
pub(super) struct Destination {
    pub role: Role,
    pub device: AnyDevice,
    /// `None` keeps the dtype.
    pub kind: Option<Kind>,
    /// It is in place already, and the call allows keeping it.
    pub keep: bool,
    /// A hollow tensor gets its values. Otherwise its copy is hollow too.
    pub needs_values: bool,
    /// These three are as in [`Request`].
    pub background: bool,
    pub detached: bool,
    pub lean: bool,
}

/// Several values whose tensors are copied together.
///
/// A value from [`rebuild`](Self::rebuild) has its new type but still its source's tensors. It must
/// not reach the user before [`finish`](Self::finish) has replaced those.
#[derive(Default)]
pub(crate) struct Transfer {
    /// One for each tensor, in walking order.
    pub(super) destinations: RefCell<Vec<Destination>>,
    /// An optimizer is copied too, so the new parameters' gradients are not meant for the originals.
    pub(super) has_optimizer: Cell<bool>,
}

/// Applies a request to one value.
pub(crate) struct RequestPolicy<'a> {
    request: Request<'a>,
    transfer: &'a Transfer,
    /// Whether any leaf has followed the route; `None` until a leaf is met.
    moved: Cell<Option<bool>>,
    /// Whether any float has taken the dtype; `None` until a float is met.
    cast: Cell<Option<bool>>,
}

fn record(any: &Cell<Option<bool>>, followed: bool) {
    any.set(Some(followed || any.get() == Some(true)));
}

impl Policy for RequestPolicy<'_> {
    fn tensor(
        &self,
        leaf: LeafRef<'_>,
        new: &LeafType,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<AnyDevice> {
        let Request { background, detached, lean, copying, .. } = self.request;
        let (mut device, mut kind, mut keep) = (AnyDevice::Cpu(0), None, true);
        let mut needs_values = false;
        if let Some(now) = leaf.location()? {
            let raw = new.role == Role::Raw;
            let routed = self.routed(now, raw, at, cx);
            device = self.place(now, routed, [leaf.declared.placement, new.placement])?;
            let in_place =
                self.check_move(now, routed, device, raw || copying == Copying::IfApart)?;
            kind = self.new_kind(leaf, new, self.dtype(at, cx))?;
            let always =
                copying == Copying::Always || copying == Copying::ButCaches && at.transient;
            keep = in_place && kind.is_none() && !always;
            let is_sent = routed.is_some() && copying != Copying::Never || !in_place;
            needs_values = is_sent && !(device.is_cpu() && is_outlining());
        }
        let role = new.role;
        let destination =
            Destination { role, device, kind, keep, needs_values, background, detached, lean };
        self.transfer.destinations.borrow_mut().push(destination);
        Ok(device)
    }

    fn device(
        &self,
        now: AnyDevice,
        types: Option<[Placement; 2]>,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<AnyDevice> {
        self.transfer.has_optimizer.update(|known| known || cx.in_optimizer);
        self.place(
            now,
            self.routed(now, types.is_none(), at, cx),
            types.unwrap_or([Placement::Dynamic; 2]),
        )
    }

    fn custom(
        &self,
        location: Option<AnyDevice>,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<LeafRequest> {
        let device = match (location, self.route(at, cx)) {
            (Some(now), _) => {
                let routed = self.routed(now, false, at, cx);
                self.check_move(now, routed, routed.unwrap_or(now), false).map(|_| routed)?
            }
            (None, Route::To(device)) => Some(device).inspect(|_| record(&self.moved, true)),
            (None, _) => None,
        };
        // Only the leaf knows whether it has floats, so the cast may have an effect.
        record(&self.cast, true);
        let may_share = self.request.copying != Copying::Always;
        Ok(LeafRequest { device, dtype: self.dtype(at, cx), may_share })
    }

    fn site(&self, site: Option<&Site>, at: &Path<'_>, cx: Context<'_>) -> Option<Site> {
        let site = site?.clone();
        match self.route(at, cx) {
            Route::Stay => Some(site),
            Route::To(device) => self.request.only.map(|_| Site { device, ..site }),
            Route::Replace { from, to } => {
                let [device, home] =
                    [site.device, site.home].map(|x| if x == from { to } else { x });
                Some(Site { device, home, ..site })
            }
        }
    }

    fn dtype(&self, at: &Path<'_>, cx: Context<'_>) -> Option<Kind> {
        match cx.change.dtype {
            // The next step gives an optimizer's state the precision that its parameter needs.
            _ if cx.in_optimizer || !self.applies(at) => None,
            InferredTarget::All(kind) if self.request.infer => {
                Some(kind).filter(|&kind| dtype::is_float(kind))
            }
            _ => self.request.dtype,
        }
    }
}

impl<'a> RequestPolicy<'a> {
    pub fn new(request: Request<'a>, transfer: &'a Transfer) -> Self {
        Self { request, transfer, moved: Cell::new(None), cast: Cell::new(None) }
    }

    fn applies(&self, at: &Path<'_>) -> bool {
        self.request.only.is_none_or(|selection| selection.contains(&at.text()))
    }

    fn route(&self, at: &Path<'_>, cx: Context<'_>) -> Route {
        match cx.change.device {
            _ if !self.applies(at) => Route::Stay,
            InferredTarget::All(device) if self.request.infer => Route::To(device),
            _ => self.request.route,
        }
    }

    /// Where the route sends something that is on `now`, if anywhere.
    fn routed(
        &self,
        now: AnyDevice,
        raw: bool,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Option<AnyDevice> {
        match self.route(at, cx) {
            Route::To(device) => Some(device),
            Route::Replace { from, to } if same_device(now, from, raw) => Some(to),
            _ => None,
        }
    }

    /// The device of a leaf whose old and new types say `types`.
    fn place(
        &self,
        now: AnyDevice,
        routed: Option<AnyDevice>,
        types: [Placement; 2],
    ) -> Result<AnyDevice> {
        match types {
            [_, Placement::Fixed(device)] => Ok(device),
            [_, new] if new == Placement::Dynamic || self.request.scoped => {
                Ok(routed.unwrap_or(now))
            }
            [Placement::Scoped, _] => Ok(now),
            _ => {
                let message = "only `to_device(device)`, with the replica's own device value, \
                               puts a tensor on a replica";
                Err(Error::new(ErrorKind::Device, message))
            }
        }
    }

    /// Records that something on `now` goes to `device`, and says whether it is there already.
    fn check_move(
        &self,
        now: AnyDevice,
        routed: Option<AnyDevice>,
        device: AnyDevice,
        raw: bool,
    ) -> Result<bool> {
        let in_place = same_device(now, device, raw);
        if !in_place && self.request.copying == Copying::Never {
            let message = format!(
                "expected a tensor on {device}, found one on {now}: `into_device` moves it"
            );
            return Err(Error::between(device, now, message));
        }
        record(&self.moved, routed == Some(device));
        Ok(in_place)
    }

    /// The dtype that `leaf` must change to, if it must.
    fn new_kind(
        &self,
        leaf: LeafRef<'_>,
        new: &LeafType,
        asked: Option<Kind>,
    ) -> Result<Option<Kind>> {
        if asked.is_none() && (new.kind.is_none() || new.kind == leaf.declared.kind) {
            return Ok(None);
        }
        let now = leaf.declared.kind.map_or_else(|| inspect(leaf.tch)?.kind(), Ok)?;
        let float = dtype::has_gradients(now) || dtype::is_float8(now);
        let wanted = match asked.filter(|_| float) {
            Some(part)
                if dtype::is_float(part) && !(dtype::is_float(now) || dtype::is_float8(now)) =>
            {
                Some(complex_of(part)?)
            }
            wanted => wanted,
        };
        let kind = new.kind.or(wanted);
        if float {
            record(&self.cast, kind == wanted);
        }
        Ok(kind.filter(|&kind| kind != now))
    }

    /// Fails if the value had leaves, and the request reached none of them.
    pub fn refuse_no_effect(&self) -> Result<()> {
        let message = match (
            self.request.route,
            self.moved.get(),
            self.request.dtype,
            self.cast.get(),
        ) {
            (Route::To(device), Some(false), ..) => format!(
                "nothing would move to {device}, because each tensor's type pins it to another device: \
                 give the struct a parameter `D: Device`, and write `D` in its fields"
            ),
            (Route::Replace { from, to }, Some(false), ..) => format!(
                "nothing would move to {to}, because no tensor that is free to move is on {from}: \
                 `devices()` lists where they are, and a field moves if its device is a parameter `D: Device`"
            ),
            (.., Some(kind), Some(false)) => format!(
                "nothing would become {}, because each float tensor's type pins it to another dtype: \
                 give the struct a parameter `T: Float`, and write `T` in its fields",
                dtype::name(kind)
            ),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Pinned, message))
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
