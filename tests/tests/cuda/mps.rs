//! libtorch's MPS back end is never used from two threads. None of this needs the device.

use std::sync::mpsc;
use std::thread;

use typetorch::nn::Linear;
use typetorch::prelude::*;
use typetorch::{Leaf, LeafRequest};

#[test]
fn batches_for_mps_are_made_on_the_consumers_thread() {
    let (sender, threads) = mpsc::channel();
    let batches = (0..3).inspect(move |_| sender.send(thread::current().id()).unwrap());
    assert_eq!(batches.prefetch_to(Mps).count(), 3);
    assert_eq!(Vec::from_iter(threads), [thread::current().id(); 3]);
}

#[test]
fn mps_cannot_be_one_of_several_replicas() {
    for other in [AnyDevice::Mps, AnyDevice::Cpu(0)] {
        let refused = DataParallel::new(Linear::<2, 2, Cpu>::new(Cpu), [other, AnyDevice::Mps]);
        let error = refused.err().unwrap().to_string();
        assert!(error.contains("several threads use MPS"), "{error}");
    }
}

#[test]
fn a_model_on_mps_cannot_be_shared() {
    #[derive(ToDevice)]
    #[typetorch(leaf)]
    struct OnMps;

    impl Leaf for OnMps {
        fn transfer(&self, _: LeafRequest) -> typetorch::Result<Self> {
            Ok(Self)
        }

        fn location(&self) -> Option<AnyDevice> {
            Some(AnyDevice::Mps)
        }
    }

    #[derive(ToDevice)]
    struct Model {
        weights: OnMps,
    }

    let error = Shared::new(Model { weights: OnMps }).err().unwrap().to_string();
    assert!(error.starts_with("`weights`: libtorch crashes if several threads"), "{error}");
}
