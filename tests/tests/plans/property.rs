//! Under any budgets and pins, one after the other, a model infers and trains as on one device.

use proptest::prelude::*;
use typetorch::{ErrorKind, Result, prelude::*};
use typetorch_tests::{devices_but_mps, seeded};

use crate::model::{BLOCK, Saved, assert_close, values, with_room};

/// The blocks that each device has room for, and pins as pairs of a stage and a place.
type Choice = (Vec<u64>, Vec<(usize, usize)>);

fn budgets((sizes, pins): &Choice) -> Budgets {
    let all = devices_but_mps();
    let devices = Vec::from_iter(all.iter().rev().take(sizes.len()).copied());
    let given = devices.iter().zip(sizes);
    let mut budgets = given.fold(Budgets::free(), |all, (&x, size)| all.on(x, size * BLOCK));
    let runs = |device: &&AnyDevice| device.is_cpu() == devices[0].is_cpu();
    let places = devices.iter().filter(runs).map(|&device| Place::On(device));
    let places = Vec::from_iter(places.chain([Place::Host, Place::File]));
    for &(stage, place) in pins {
        let pattern = ["table", "head", "blocks.0", "blocks.2", "blocks"][stage];
        budgets = budgets.pin(pattern, places[place % places.len()]);
    }
    with_room(budgets)
}

fn check(choices: &[Choice], adapters: bool, recompute: bool) -> Result<()> {
    let saved = Saved::new(5);
    let (mut model, mut whole) = (saved.resting(), saved.whole());
    if adapters {
        model.add_adapters().and(whole.add_adapters())?;
    }
    model.recompute_stages(recompute)?;
    for choice in choices {
        match Plan::for_training(&model, &budgets(choice)) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => continue,
            plan => plan?.apply(&mut model)?,
        }
        assert_close(&model.infer()?, &whole.infer()?);
        assert_close(&model.train_for(2)?, &whole.train_for(2)?);
        assert_close(&values(&model), &values(&whole));
        let pairs = model.flatten_parameters().into_iter().zip(whole.flatten_parameters());
        for (found, expected) in pairs {
            let gradient = |x: Parameter| x.grad().map_or(Vec::new(), |x| x.cast::<f32>().to_vec());
            assert_close(&gradient(found), &gradient(expected));
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn any_plans_give_one_devices_results(
        choices in prop::collection::vec(
            (prop::collection::vec(4..24_u64, 1..4), prop::collection::vec((0..5_usize, 0..9_usize), 0..3)),
            1..4,
        ),
        adapters: bool,
        recompute: bool,
    ) {
        check(&choices, adapters, recompute).unwrap();
    }
}
