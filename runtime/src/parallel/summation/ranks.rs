//! Sends this process's sums to the other ranks: to a sharded bucket's owner, and to the other copies of the model.

use tch::{Kind, Tensor};

use super::{Flight, State, Summation};
use crate::device::AnyDevice;
use crate::error::Result;
use crate::parallel::{channel::Channel, sums::Sum, transit::Transit};
use crate::sys::Exchange;

impl Summation {
    /// `sum`, or zeros, as the ranks send the bucket `index`.
    fn to_send(&self, index: usize, sum: Option<Sum>) -> Result<Sum> {
        let ((route, bucket), unit) = (&self.buckets.all[index], self.setting.unit);
        let sum =
            sum.map_or_else(|| bucket.zeros(route.device).map(|vector| Sum { vector, unit }), Ok)?;
        sum.in_kind(self.buckets.on_the_way(bucket.kind, true))?.in_unit(unit)
    }

    /// This process's total of a bucket, ready to be sent.
    fn take_total(&self, state: &mut State, index: usize) -> Result<Sum> {
        let own = state.flights.iter().rposition(|flight| flight.0 == index);
        self.land(state, own.map_or(0, |position| position + 1))?;
        self.to_send(index, state.totals[index].take())
    }

    /// Starts to sum the total of a bucket over the ranks of `channel`.
    fn share(&self, state: &mut State, index: usize, channel: &Channel) -> Result<()> {
        let sum = self.take_total(state, index)?;
        let transit = channel.start(&sum.vector, Exchange::Sum)?;
        state.flights.push_back(Flight(index, transit, Some(sum)));
        Ok(())
    }

    /// The channel of a step whose ranks are all copies of each other, and send their buckets in one order.
    pub(super) fn usual_channel(&self) -> Option<&Channel> {
        let is_usual = self.setting.last && self.channel(|all| &all.within).is_none();
        self.channel(|all| &all.across).filter(|_| is_usual)
    }

    pub(super) fn share_ready(&self, state: &mut State) -> Result<()> {
        let Some(channel) = self.usual_channel() else { return Ok(()) };
        let kept = usize::from(self.buckets.carry_summary);
        while state.unshared > kept && state.summed[state.unshared - 1] {
            state.unshared -= 1;
            self.share(state, state.unshared, channel)?;
        }
        Ok(())
    }

    /// Whether this rank has all that it will add to a sharded bucket.
    pub fn is_summed(&self, index: usize) -> bool {
        self.state().summed[index]
    }

    /// The sharded buckets that this rank has a sum for.
    pub fn unsent(&self) -> Vec<usize> {
        let state = self.state();
        (0..state.unsent.len()).filter(|&index| state.unsent[index].is_some()).collect()
    }

    /// Starts to add what the ranks have of a sharded bucket so far to its owner's total. All must call it.
    pub fn send_to_owner(&self, index: usize) -> Result<()> {
        let channel = self.channel(|all| &all.within).expect("the model is sharded over ranks");
        let owner = self.buckets.all[index].0.owner.expect("the bucket is sharded");
        self.exchange(|state| {
            let sum = self.to_send(index, state.unsent[index].take())?;
            let transit = channel.start(&sum.vector, Exchange::SumTo(owner))?;
            state.flights.push_back(Flight(
                index,
                transit,
                (owner == channel.member).then_some(sum),
            ));
            self.land_older(state, index)
        })
    }

    /// After the last batch of a sharded step: the buckets with no owner, and the sums between copies.
    pub(super) fn share_sharded(&self, state: &mut State) -> Result<()> {
        let Some(within) = self.channel(|all| &all.within).filter(|_| self.setting.last) else {
            return Ok(());
        };
        for (index, (route, _)) in self.buckets.all.iter().enumerate().rev() {
            if route.owner.is_none() {
                self.share(state, index, within)?;
            }
            let is_held = route.owner.is_none_or(|owner| owner == within.member);
            if let Some(across) = self.channel(|all| &all.across).filter(|_| is_held) {
                self.share(state, index, across)?;
            }
        }
        Ok(())
    }

    /// The vector of the summary. In a usual step it is on its way, with the first bucket if that has room.
    pub(super) fn start_summary(
        &self,
        state: &mut State,
        write: impl Fn(&Tensor) -> Result<()>,
    ) -> Result<(Tensor, Transit)> {
        let (len, device) = (self.buckets.format.len() as i64, self.setting.devices[0]);
        let channel = self.usual_channel();
        if let Some(channel) = channel.filter(|_| self.buckets.carry_summary) {
            let sum = self.take_total(state, 0)?;
            let vector = sum.vector.f_narrow(0, -len, len)?;
            write(&vector)?;
            state.totals[0] = Some(sum);
            return self.share(state, 0, channel).map(|()| (vector, Transit::default()));
        }
        let kind = if device == AnyDevice::Mps { Kind::Float } else { Kind::Double };
        let vector = Tensor::f_empty([len], (kind, device.into()))?;
        write(&vector)?;
        let transit = channel.map(|channel| channel.start(&vector, Exchange::Sum)).transpose()?;
        Ok((vector, transit.unwrap_or_default()))
    }
}
