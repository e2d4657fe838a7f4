//! Transfers that go round the ring of staging buffers, 48 MiB, more than once.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use typetorch::prelude::*;
use typetorch::tch::Kind::{self, BFloat16, Float};
use typetorch_tests::{cards, seeded};

use crate::support::{HOST, assert_same, convert, on_cards, put, random, read, zeros_like};

/// 68 MiB even as `bf16`: one tensor larger than a buffer, runs of small ones, and odd layouts.
fn model(kind: Kind) -> Vec<tch::Tensor> {
    let small = |count| (0..count).map(move |i| random(&[i % 7, 33], kind));
    let mut model = vec![random(&[3001, 3001], kind)];
    for _ in 0..5 {
        model.extend([random(&[2003, 2501], kind), random(&[601, 503], kind).tr()]);
        model.extend(small(40));
    }
    model.push(random(&[], kind));
    model
}

#[test]
fn a_large_model_goes_to_a_card_and_back() {
    on_cards(|[card]| {
        let model = model(Float);
        let moved = model.to_device(card)?;
        assert_same(&moved, card, &model);
        assert_eq!(moved[2].stride(), model[2].stride());
        assert_same(&moved.to_device(card)?, card, &model);
        assert_same(&moved.to_device(HOST)?, HOST, &model);
        Ok(())
    });
}

#[test]
fn a_large_model_is_cast_on_its_way_in_either_direction() {
    on_cards(|[card]| {
        let wide = model(Float);
        let narrow = put(&wide, HOST, BFloat16);
        let widened = put(&narrow, HOST, Float);
        let (wide_there, narrow_there) = (put(&wide, card, Float), put(&narrow, card, BFloat16));
        assert_same(&convert::<Cpu, f32, Cuda<0>, bf16>(&wide)?, card, &narrow);
        assert_same(&convert::<Cpu, bf16, Cuda<0>, f32>(&narrow)?, card, &widened);
        assert_same(&convert::<Cuda<0>, f32, Cpu, bf16>(&wide_there)?, HOST, &narrow);
        assert_same(&convert::<Cuda<0>, bf16, Cpu, f32>(&narrow_there)?, HOST, &widened);
        assert_same(&wide_there.to_dtype::<bf16>()?, card, &narrow);
        Ok(())
    });
}

#[test]
fn a_large_model_goes_between_cards_with_and_without_a_cast() {
    on_cards(|[first, second]| {
        let wide = model(Float);
        let narrow = put(&wide, HOST, BFloat16);
        let there = put(&wide, first, Float);
        assert_same(&there.to_device(second)?, second, &wide);
        let cast = convert::<Cuda<0>, f32, Cuda<1>, bf16>(&there)?;
        assert_same(&cast, second, &narrow);
        let back = convert::<Cuda<1>, bf16, Cuda<0>, f32>(&cast)?;
        assert_same(&back, first, &put(&narrow, HOST, Float));
        Ok(())
    });
}

#[test]
fn a_large_model_is_replicated_on_every_card() {
    on_cards(|[first]| {
        let model = model(BFloat16);
        let devices = [&cards()[..], &[HOST]].concat();
        for source in [&model, &put(&model, first, BFloat16)] {
            for (replica, &device) in source.replicate(&devices)?.iter().zip(&devices) {
                assert_same(replica, device, &model);
            }
        }
        Ok(())
    });
}

#[test]
fn a_large_model_is_saved_from_a_card_and_loaded_onto_one_in_either_dtype() {
    on_cards(|[card]| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        for stored in [Float, BFloat16] {
            let model = model(stored);
            put(&model, card, stored).save(&path)?;
            assert_same(&read(&path), HOST, &model);
            for kind in [Float, BFloat16] {
                let mut loaded = zeros_like(&model, card, kind);
                loaded.load(&path)?;
                assert_same(&loaded, card, &put(&model, HOST, kind));
            }
        }
        Ok(())
    });
}

#[test]
fn any_list_of_tensors_survives_any_route() {
    on_cards(|[_]| {
        let kinds = [Kind::Bool, Kind::Int64, BFloat16, Float, Kind::Double, Kind::ComplexHalf];
        let tensor = (0..40i64, 1..40i64, 0..3, prop::sample::select(kinds.to_vec()));
        let device = prop::sample::select([&cards()[..], &[HOST]].concat());
        let cases = (prop::collection::vec(tensor, 1..60), prop::collection::vec(device, 1..5));
        let outcome = TestRunner::new(seeded(48)).run(&cases, |(tensors, route)| {
            let tensor = |&(rows, columns, layout, kind)| {
                let table = (random(&[rows + 1, columns + 1], Float) * 9).to_kind(kind);
                [table.narrow(0, 1, rows), table.tr(), table.narrow(1, 1, columns)][layout as usize]
                    .shallow_clone()
            };
            let model: Vec<_> = tensors.iter().map(tensor).collect();
            let mut moved = model.to_device(HOST)?;
            for (step, &device) in route.iter().enumerate() {
                moved = if step == 0 { &model } else { &moved }.to_device(device)?;
            }
            for (found, expected) in moved.iter().zip(&model) {
                prop_assert_eq!(found.kind(), expected.kind());
                let wide = |x: &tch::Tensor| x.to(tch::Device::Cpu).to_kind(Kind::ComplexDouble);
                prop_assert!(wide(found).equal(&wide(expected)));
            }
            Ok(())
        });
        outcome.unwrap();
        Ok(())
    });
}
