//! Which cards a program touches, the current card, and each card's generator.

use typetorch::nn::Linear;
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch::tch::Kind::Float;
use typetorch::{ErrorKind, Generator, current_card, set_current_card};
use typetorch_tests::{cards, devices};

use crate::support::{HOST, MIB, on_cards, random, simulated_with};

#[test]
fn a_rank_touches_only_its_own_card() {
    simulated_with(&[("LOCAL_RANK", "1")], |simulator, cards: [_; 3]| {
        let card = select_device();
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        let mut there = vec![random(&[20 * MIB], Float), random(&[3], Float)].to_device(card)?;
        there.save(&path)?;
        there.load(&path)?;
        there.to_dtype::<f16>()?.to_device(HOST)?;

        let mut parallel = DataParallel::new(Linear::<4, 4, Cpu>::new(Cpu), [card, card])?;
        let mut optimizer = AdamW::new(parallel.model(), 0.1)?;
        for batch in (0..3).map(|_| Tensor::<S2<6, 4>, f32, _>::ones(Cpu)).prefetch_to(card) {
            parallel.step(&mut optimizer, &batch?, |_, layer, x| {
                Ok(Loss::sum(layer.forward(&x).dropout(0.5, true).sum()))
            })?;
        }
        card.memory()?;
        there.free()?;
        assert_eq!(cards.map(|card| simulator.has_context(card)), [false, true, false]);
        Ok(())
    });
}

#[test]
fn the_current_card_is_each_threads_own_and_a_replicas_is_its_device() {
    on_cards(|[first]| {
        let last = *cards().last().unwrap();
        set_current_card(last)?;
        set_current_card(Cpu)?;
        assert_eq!(set_current_card(Cuda::<99>).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(current_card(), Some(last));
        assert_eq!(std::thread::spawn(current_card).join().unwrap(), Some(first));

        for devices in [vec![first], cards()] {
            let mut parallel = DataParallel::new(Linear::<4, 4, Cpu>::new(Cpu), devices)?;
            drop(parallel.infer(&Tensor::<S2<16, 4>, f32, _>::ones(Cpu), |device, _, x| {
                assert_eq!(current_card(), Some(device.to_any()));
                Ok(x)
            })?);
            assert_eq!(current_card(), Some(last));
        }
        let source = std::iter::once_with(move || current_card() == Some(last));
        assert_eq!(source.prefetch_to(last).next(), Some(Ok(true)));
        Ok(())
    });
}

#[test]
fn without_a_card_none_is_current() {
    assert_eq!(current_card().is_none(), cards().is_empty());
}

#[test]
fn a_devices_generator_is_seeded_saved_and_restored_by_itself() {
    on_cards(|[]| {
        let draw = |device| Tensor::<S1<8>, f32, AnyDevice>::rand(device).to_vec();
        let generators = || devices().into_iter().skip(1);
        for device in generators() {
            let generator = Generator::of(device).unwrap();
            manual_seed(5);
            let expected = draw(device);
            manual_seed(6);
            generator.manual_seed(5).unwrap();
            for other in generators() {
                let seed = Generator::of(other).unwrap().initial_seed();
                assert_eq!(seed, Ok(if other == device { 5 } else { 6 }));
            }
            let state = generator.state().unwrap();
            assert_eq!(draw(device), expected);
            assert_ne!(draw(device), expected);
            generator.set_state(&state).unwrap();
            assert_eq!(draw(device), expected);

            let cut_short = generator.set_state(&state.narrow(Last, 0, 3)).unwrap_err();
            assert!(cut_short.to_string().contains("no state of the generator"), "{cut_short}");
        }
        assert_eq!(Generator::of(Cuda::<99>).unwrap_err().kind(), ErrorKind::Unavailable);
        Ok(())
    });
}
