//! What a plan does to cards: their peaks, the copies that overlap, and running out of memory.

use std::{thread, time::Duration};

use typetorch::{ErrorKind, prelude::*};
use typetorch_tests::process::{alone, alone_with};
use typetorch_tests::{simulator::Simulator, skip};

use crate::model::{BLOCK, CPU, Rows, Saved, WIDTH, assert_close, spread, values, with_room};

const CARDS: [AnyDevice; 3] = [AnyDevice::Cuda(0), AnyDevice::Cuda(1), AnyDevice::Cuda(2)];

fn simulator() -> Option<Simulator> {
    Simulator::find().or_else(|| {
        skip("a plan on cards: it needs simulated ones");
        None
    })
}

#[test]
fn each_cards_peak_is_within_its_budget() {
    let Some(simulator) = simulator() else { return };
    alone_with(&[("SIM_CUDA_DEVICES", "3")], || {
        let saved = Saved::new(30);
        for (cards, blocks, host) in
            [(1, 10, 0), (1, 7, 99), (3, 10, 4), (3, 16, 0), (1, 14, 200), (3, 20, 200)]
        {
            let budgets =
                CARDS[..cards].iter().fold(Budgets::free(), |all, &x| all.on(x, blocks * BLOCK));
            let budgets = with_room(budgets.on(CPU, (2 + host) * BLOCK));
            let within = |plan: &Plan| {
                let peaks = CARDS.map(|card| simulator.take_peak(card));
                assert!(peaks.iter().all(|&peak| peak <= blocks * BLOCK), "{peaks:?}\n{plan}");
                assert!(peaks[0] > blocks * BLOCK / 3, "{peaks:?}\n{plan}");
            };
            CARDS.iter().for_each(|&card| _ = simulator.take_peak(card));
            let (mut model, mut whole) = (saved.resting(), saved.whole());
            let plan = Plan::for_inference(&model, &budgets).unwrap();
            plan.apply(&mut model).unwrap();
            assert_close(&model.infer().unwrap(), &whole.infer().unwrap());
            within(&plan);
            if blocks < 10 {
                continue;
            }

            model = saved.resting();
            if host < 200 {
                model.add_adapters().and(whole.add_adapters()).unwrap();
            }
            model.recompute_stages(true).unwrap();
            let plan = Plan::for_training(&model, &budgets.on(CPU, (8 + host) * BLOCK)).unwrap();
            CARDS.iter().for_each(|&card| _ = simulator.take_peak(card));
            plan.apply(&mut model).unwrap();
            assert_close(&model.train_for(2).unwrap(), &whole.train_for(2).unwrap());
            within(&plan);
        }
    });
}

#[test]
fn the_next_stages_weights_arrive_while_this_ones_kernels_wait_and_are_never_stale() {
    let Some(simulator) = simulator() else { return };
    alone(|| {
        let saved = Saved::new(3);
        for place in [Place::Host, Place::File] {
            let (mut model, mut whole) = (saved.resting(), saved.whole());
            spread(&mut model, Budgets::free().on(CARDS[0], 1 << 30).pin("blocks", place));
            let run = |model: &crate::model::Net, block: usize, x: &Rows<AnyDevice>| {
                no_grad(|| model.blocks[block].run(x, |block, x| block.forward(x, None))).unwrap()
            };
            let x = Rows::randn_sized([4, WIDTH], CPU);
            let on_card = x.to_device(CARDS[0]).unwrap();
            let stages_uploaded = || simulator.count(c"uploaded_bytes") as u64 / BLOCK;
            let until = |stages| {
                let mut waits = (0..6000).map(|_| thread::sleep(Duration::from_millis(10)));
                assert!(waits.any(|()| stages_uploaded() >= stages));
            };
            simulator.reset_counters();
            let first = run(&model, 0, &on_card);
            until(2);
            assert!(simulator.count(c"kernels") > 0 && simulator.count(c"kernels_run") == 0);
            let second = run(&model, 1, &first);
            until(3);
            assert_close(&second.to_vec(), &run(&whole, 1, &run(&whole, 0, &x)).to_vec());
            assert_eq!(stages_uploaded(), 3);

            for one in [&mut model, &mut whole] {
                one.part_mut("blocks.2").unwrap().map_parameters(|_, x| x * 3.0).unwrap();
            }
            assert_close(&run(&model, 2, &on_card).to_vec(), &run(&whole, 2, &x).to_vec());
        }
    });
}

#[test]
fn a_cache_stays_on_its_stages_card() {
    let Some(_) = simulator() else { return };
    alone_with(&[("SIM_CUDA_DEVICES", "2")], || {
        let mut model = Saved::new(2).whole();
        let budgets = Budgets::free().on(CARDS[0], 1 << 30).on(CARDS[1], 1 << 30);
        spread(&mut model, budgets.pin("blocks.1", Place::On(CARDS[1])));
        let mut caches = [None, Some(Rows::zeros_sized([4, WIDTH], CPU))];
        let result = no_grad(|| model.forward(&mut caches)).unwrap();
        assert_eq!((result.device(), caches.devices()), (CARDS[0], CARDS[..2].to_vec()));
    });
}

#[test]
fn a_plan_that_a_card_cannot_take_changes_nothing_and_free_memory_gives_one_that_it_can() {
    let Some(_) = simulator() else { return };
    alone_with(&[("SIM_CUDA_BYTES", "1000000"), ("SIM_CUDA_DEVICES", "2")], || {
        let saved = Saved::new(40);
        let (mut model, whole) = (saved.resting(), saved.whole());
        let plan = spread(&mut model, Budgets::free());
        let places = [Place::On(CARDS[0]), Place::On(CARDS[1]), Place::Host];
        assert!(places.iter().all(|&place| plan.places().any(|x| x.1 == place)), "{plan}");

        let too_much = Plan::for_inference(&model, &"cuda:1=1GB".parse().unwrap()).unwrap();
        assert_eq!(too_much.apply(&mut model).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(values(&model), values(&whole));
        assert_close(&model.infer().unwrap(), &whole.infer().unwrap());
    });
}
