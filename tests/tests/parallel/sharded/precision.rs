//! Sharded stages that compute in 16 bits.

use typetorch::optim::{LossScaler, Sgd};
use typetorch::prelude::*;

use super::model::{IN_ORDER, Net, net, rows, stage_by_stage};
use crate::model::weights;
use typetorch_tests::launch::{in_two_ranks, own_device};

#[test]
fn a_scaled_run_in_f16_skips_and_takes_the_steps_of_whole_replicas() {
    in_two_ranks(|world, _| {
        let run = |options: ParallelOptions| {
            let mut model: Net<Cpu, AnyDType> = net(0).to_dtype::<f32>().unwrap().erase_dtypes();
            model.set_stage_arithmetic::<f16>().unwrap();
            let mut parallel =
                DataParallel::new_with(model, [own_device(world)], &options).unwrap();
            let mut optimizer = Sgd::new(parallel.model(), 0.05).unwrap();
            let mut scaler = LossScaler::new().initial_exponent(20);
            let step = |step| {
                let x = world.shard(&rows(step, 7).cast::<f32>().erase_dtypes()).unwrap();
                let passed = parallel.backward(&x, |_, net, x| {
                    Ok(Loss::mean(net.loss(&x, &IN_ORDER)?, x.size(Batch)).scaled(&scaler))
                });
                passed.and_then(|_| scaler.step(&mut optimizer, parallel.model_mut())).unwrap()
            };
            (Vec::from_iter((0..12).map(step)), weights(&parallel.whole_model(Cpu).unwrap()))
        };
        let (sharded, replicated) = (run(stage_by_stage()), run(ParallelOptions::new()));
        assert!(!sharded.0[0] && sharded.0[11], "{:?}", sharded.0);
        assert_eq!(sharded, replicated);
    });
}
