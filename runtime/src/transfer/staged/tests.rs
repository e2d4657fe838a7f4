//! The routes to, from and between GPUs, run between logical CPUs.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tch::{Kind, Tensor};

use super::{Link, RING};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::inspect;
use crate::sys::stream::queue_copies;
use crate::transfer::batch::{self, Job, Tensors};

/// A device that copies only when it is waited for. Reading a result early, or reusing a buffer
/// early, therefore gives wrong values.
#[derive(Default)]
struct Lazy {
    queued: Vec<(Tensor, Tensor)>,
    done: usize,
    buffers: usize,
    /// The host bytes that crossed the link.
    sent: usize,
    buffer_ids: Vec<usize>,
    fail_after: Option<usize>,
}

impl Link for Lazy {
    type Mark = usize;

    const BUFFER: usize = 1024;

    fn buffer(&mut self, len: usize) -> Result<Tensor> {
        assert!(len <= Self::BUFFER);
        let buffer = Tensor::zeros([len as i64], (Kind::Uint8, tch::Device::Cpu));
        self.buffers += 1;
        self.buffer_ids.push(inspect(&buffer)?.storage);
        Ok(buffer)
    }

    fn queue(&mut self, pairs: Vec<(Tensor, Tensor)>) -> Result<()> {
        if self.fail_after.is_some_and(|copies| self.queued.len() >= copies) {
            return Err(Error::new(ErrorKind::Torch, "the device failed"));
        }
        for side in pairs.iter().flat_map(|(to, from)| [to, from]) {
            if self.buffer_ids.contains(&inspect(side)?.storage) {
                self.sent += side.numel() * side.kind().elt_size_in_bytes();
            }
        }
        self.queued.extend(pairs);
        Ok(())
    }

    fn mark(&mut self) -> Result<usize> {
        Ok(self.queued.len())
    }

    fn wait(&mut self, mark: usize) -> Result<()> {
        queue_copies(&self.queued[self.done.min(mark)..mark])?;
        self.done = self.done.max(mark);
        Ok(())
    }
}

type Route = fn(&[Job<'_>], &mut Lazy) -> Result<Tensors>;

const STAGED: [Route; 2] = [batch::upload, batch::download];
const DIRECT: [Route; 2] =
    [|jobs, _| batch::between_devices(jobs), |jobs, _| batch::one_by_one(jobs)];

fn send(route: Route, sources: &[Tensor], kind: Kind, link: &mut Lazy) -> Result<Tensors> {
    let facts = sources.iter().map(inspect).collect::<Result<Vec<_>>>()?;
    let jobs =
        facts.iter().map(|facts| Job::of_tensor(facts, AnyDevice::Cpu(1), Some(kind), false));
    route(&jobs.collect::<Result<Vec<_>>>()?, link)
}

fn random(rows: i64, columns: i64, kind: Kind) -> Tensor {
    Tensor::randn([rows, columns], (Kind::Float, tch::Device::Cpu)).to_kind(kind)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_result_is_read_early_and_no_buffer_is_reused_early(
        shapes in prop::collection::vec((0..40i64, 1..40i64, any::<bool>()), 1..24),
        from in prop::sample::select(&[Kind::BFloat16, Kind::Float, Kind::Double][..]),
        to in prop::sample::select(&[Kind::Half, Kind::Float, Kind::Double][..]),
    ) {
        let source = |&(rows, columns, turned)| {
            let tensor = random(rows + 1, columns, from).narrow(0, 1, rows);
            if turned { tensor.tr() } else { tensor }
        };
        let sources: Vec<_> = shapes.iter().map(source).collect();
        for route in STAGED.into_iter().chain(DIRECT) {
            let mut link = Lazy::default();
            let results = send(route, &sources, to, &mut link).unwrap();
            prop_assert!(link.buffers <= RING && link.done == link.queued.len());
            prop_assert_eq!(results.len(), sources.len());
            for (result, source) in results.iter().zip(&sources) {
                prop_assert!(result.kind() == to && result.equal(&source.to_kind(to)));
            }
        }
    }
}

#[test]
fn a_cast_happens_on_the_side_that_sends_fewer_bytes() {
    for route in STAGED {
        for (from, to) in [(Kind::Float, Kind::BFloat16), (Kind::BFloat16, Kind::Float)] {
            let mut link = Lazy::default();
            send(route, &[random(100, 100, from)], to, &mut link).unwrap();
            assert_eq!(link.sent, 2 * 100 * 100);
        }
    }
}

#[test]
fn a_failure_leaves_no_copy_in_flight() {
    for route in STAGED {
        let mut link = Lazy { fail_after: Some(5), ..Lazy::default() };
        let error =
            send(route, &[random(100, 100, Kind::Float)], Kind::Float, &mut link).unwrap_err();
        assert_eq!(error.to_string(), "the device failed");
        assert_eq!((link.done, link.queued.len()), (5, 5));
    }
}
