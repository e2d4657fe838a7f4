//! What a sharded model takes on each card.

use typetorch::nn::Linear;
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch_tests::process::alone_with;
use typetorch_tests::simulator::Simulator;
use typetorch_tests::{cards, skip};

use typetorch_tests::launch::{in_two_ranks, own_device};

const STAGES: u64 = 12;

/// Two layers of 1 MiB, and their biases.
const STAGE: u64 = (2 << 20) + 4096;

/// Each card's peak in steps of a model that is sharded over `owners`, against its share of the weights, their
/// gradients and AdamW's state, and some `stages`' weights and gradients.
fn check(devices: &[AnyDevice], owners: u64, stages: u64) {
    let Some(simulator) = Simulator::find() else {
        return skip("a card's peak: it needs the simulated cards");
    };
    for (recomputes, casts) in [(false, false), (true, false), (false, true)] {
        let stage = |_| Stage::new([(); 2].map(|()| Linear::<512, 512, Cpu>::new(Cpu)));
        let mut model = outline(|| Vec::from_iter((0..STAGES).map(stage))).erase_dtypes();
        model.recompute_stages(recomputes).unwrap();
        casts.then(|| model.set_stage_arithmetic::<f16>().unwrap());
        devices.iter().for_each(|&card| _ = simulator.take_peak(card));
        let mut parallel =
            DataParallel::new_with(model, devices, &ParallelOptions::new().shard_stages()).unwrap();
        let share = STAGES * STAGE / owners;
        assert!(devices.iter().all(|&card| simulator.take_peak(card) <= share + STAGE));

        let mut optimizer = AdamW::new(parallel.model(), 1e-3).unwrap();
        let x = Tensor::<shape![Batch, 512], f32, _>::randn_sized([devices.len(), 512], Cpu)
            .erase_dtypes();
        for _ in 0..3 {
            let stepped = parallel.step(&mut optimizer, &x, |_, stages, mut x| {
                for stage in stages {
                    x = stage.run(&x, |[a, b], x| b.forward(&a.forward(x).tanh()))?;
                }
                Ok(Loss::mean(x.square().mean(), 1))
            });
            stepped.unwrap();
        }
        for &card in devices {
            let peak = simulator.take_peak(card);
            assert!(
                (4 * share..4 * share + 2 * stages * STAGE).contains(&peak),
                "{peak} with a share of {share}"
            );
        }
    }
}

#[test]
fn a_rank_has_its_share_and_two_stages() {
    in_two_ranks(|world, _| check(&[own_device(world)], 2, 2));
}

#[test]
fn a_replica_has_a_further_stage_while_it_is_ahead_of_the_others() {
    alone_with(&[("SIM_CUDA_DEVICES", "3")], || check(&cards(), 3, 3));
}
