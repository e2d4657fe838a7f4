//! The buckets of a model's gradients, and sums that are on their way to being one.

use tch::{Kind, Tensor};

use super::World;
use super::buckets::{self, Bucket};
use super::division::OUTSIDE;
use super::layout::Layout;
use super::summary::Format;
use crate::device::AnyDevice;
use crate::error::Result;

/// What the gradients in a bucket have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Route {
    /// Where their sum belongs.
    pub device: AnyDevice,
    /// Every replica has them there.
    pub pinned: bool,
    pub owner: Option<usize>,
    unit: usize,
}

pub(super) struct GradientBuckets {
    /// Their members' numbers count the trainable parameters. A backward pass fills them from the last.
    pub all: Vec<(Route, Bucket)>,
    /// The bucket of each trainable parameter, and its position among the members.
    pub of: Vec<(usize, usize)>,
    pub format: Format,
    /// The first bucket has room for the summary.
    pub carry_summary: bool,
    /// How many bytes of sharded gradients may be on their way: about one stage's.
    pub window: usize,
    bf16: bool,
}

impl GradientBuckets {
    /// A gradient has its parameter's strides, which an optimizer's kernel needs. With several ranks, whose
    /// strides may differ, it is row-major.
    pub fn new(layout: &Layout, devices: &[AnyDevice], world: &World) -> Result<Self> {
        let settings = layout.settings;
        let members = layout.trainable().enumerate().map(|(number, (_, entry))| {
            let (pinned, owner, unit) = (entry.pinned(), entry.owner, entry.unit);
            let device = pinned.unwrap_or(devices[owner.unwrap_or(0) % devices.len()]);
            (number, &*entry.tensor, Route { device, pinned: pinned.is_some(), owner, unit })
        });
        let mut all = buckets::fill(members, settings.bucket_bytes, world.size() == 1)?;
        let (format, may_carry) =
            (Format::of(layout, world), world.size() > 1 && settings.ranks == 1);
        // A bucket with one member may have no vector of its own to extend.
        let wide =
            (0..all.len()).filter(|&index| matches!(all[index].1.kind, Kind::Float | Kind::Double));
        let carrier = wide.min_by_key(|&index| all[index].1.members.len() == 1);
        let carrier = carrier.filter(|_| may_carry && !settings.bf16);
        if let Some(carrier) = carrier {
            all[..=carrier].rotate_right(1);
            all[0].1.extend(format.len());
        }
        let (mut of, mut units) =
            (vec![(0, 0); layout.trainable().count()], vec![0; layout.entries.len() + 1]);
        for (index, (route, bucket)) in all.iter().enumerate() {
            (0..)
                .zip(&bucket.members)
                .for_each(|(place, member)| of[member.number] = (index, place));
            units[route.unit] += bucket.bytes();
        }
        units[OUTSIDE] = units[OUTSIDE].min(settings.bucket_bytes);
        let carry_summary = carrier.is_some();
        let window = units.into_iter().max().unwrap_or(0);
        Ok(Self { all, of, format, carry_summary, window, bf16: settings.bf16 })
    }

    /// The dtype in which a bucket of this `kind` travels. Ranks send theirs at a scale that is not chosen
    /// for the batch at hand, and that `f16` might not hold.
    pub fn on_the_way(&self, kind: Kind, between_ranks: bool) -> Kind {
        match kind {
            Kind::Half | Kind::Float | Kind::Double if self.bf16 => Kind::BFloat16,
            Kind::Half if between_ranks => Kind::Float,
            _ => kind,
        }
    }
}

/// A bucket's gradient of the sum over some items, divided by `unit`. The sum itself could overflow `f16`.
pub(super) struct Sum {
    pub vector: Tensor,
    pub unit: f64,
}

impl Sum {
    pub fn in_unit(mut self, unit: f64) -> Result<Self> {
        if unit != self.unit {
            drop(self.vector.f_mul_(&Tensor::from(self.unit / unit))?);
        }
        Ok(Self { unit, ..self })
    }

    pub fn in_kind(self, kind: Kind) -> Result<Self> {
        Ok(Self { vector: self.vector.f_to_kind(kind)?, ..self })
    }

    /// Adds this to `total`, in the wider of their dtypes.
    pub fn add_to(self, total: &mut Option<Self>) -> Result<()> {
        *total = Some(match total.take() {
            Some(mut total) => {
                if self.vector.f_kind()?.elt_size_in_bytes()
                    > total.vector.f_kind()?.elt_size_in_bytes()
                {
                    total = total.in_kind(self.vector.f_kind()?)?;
                }
                let unit = total.unit.max(self.unit);
                let mut total = total.in_unit(unit)?;
                drop(total.vector.f_add_(&self.in_unit(unit)?.vector)?);
                total
            }
            None => self,
        });
        Ok(())
    }
}
