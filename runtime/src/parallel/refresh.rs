//! Brings the replicas up to date with the model.

use std::collections::BTreeMap;

use tch::Tensor;

use super::replicas::Replicas;
use super::{buckets, channel};
use crate::device::Device;
use crate::error::Result;
use crate::sys::Exchange;
use crate::sys::inspect::inspect;
use crate::sys::stream::queue_copies;

impl Replicas {
    /// Sends what has changed to the replicas on other devices, many tensors at a time. Each replica's
    /// thread copies the rest.
    pub fn refresh_other_devices(&mut self) -> Result<()> {
        // For each position, the model's tensor, and those of the replicas that lack its values.
        let mut stale = BTreeMap::<usize, (&Tensor, Vec<Option<&Tensor>>)>::new();
        let mut sent = Vec::new();
        for (replica, worker) in self.workers.iter().enumerate() {
            for (index, copy) in worker.stale(&self.revisions)? {
                let (own, original) = (&copy.pair.0, &copy.pair.1);
                if own.device() != original.device()
                    && original.device() == self.threads.devices[0].into()
                    && inspect(own)?.dense
                    && inspect(original)?.dense
                {
                    let none = || (original, vec![None; self.workers.len()]);
                    stale.entry(copy.position).or_insert_with(none).1[replica] = Some(own);
                    sent.push((replica, index));
                }
            }
        }
        let originals = stale.iter().map(|(&position, (original, _))| (position, *original, ()));
        for ((), bucket) in buckets::fill(originals, self.layout.settings.bucket_bytes, true)? {
            let members =
                Vec::from_iter(bucket.members.iter().map(|member| &stale[&member.number]));
            let vector =
                bucket.vector_of(&Vec::from_iter(members.iter().map(|member| member.0)))?;
            let (mut vectors, mut unpacking) = (vec![vector], Vec::new());
            for (replica, worker) in self.workers.iter().enumerate().skip(1) {
                let own = Vec::from_iter(members.iter().map(|member| member.1[replica]));
                if self.cards.is_none() && own.iter().all(Option::is_none) {
                    continue;
                }
                let direct = bucket.borrow(&Vec::from_iter(own.iter().flatten().copied()))?;
                let is_direct = direct.is_some();
                let vector = direct.map_or_else(|| bucket.allocate(worker.device.to_any()), Ok)?;
                let pairs = own.into_iter().zip(bucket.parts(&vector)?).filter(|_| !is_direct);
                unpacking.push(Vec::from_iter(
                    pairs.filter_map(|(own, part)| Some((own?.data(), part))),
                ));
                vectors.push(vector);
            }
            match (&self.cards, &mut vectors[..]) {
                (Some(cards), all) => {
                    channel::between_cards(cards, all, Exchange::From(0))?.finish()?
                }
                (None, [first, others @ ..]) => {
                    others.iter_mut().try_for_each(|to| to.f_copy_(first))?
                }
                (None, []) => {}
            }
            unpacking.iter().try_for_each(|pairs| queue_copies(pairs))?;
        }
        sent.into_iter().try_for_each(|(replica, index)| {
            self.workers[replica].set_fresh(index, &self.revisions)
        })
    }
}
