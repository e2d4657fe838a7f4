//! Axes that the user names.

use typetorch::prelude::*;

use crate::reference::{HERE, Here, agrees, sample, sample_sized};

#[derive(Axis)]
struct Seq;

#[derive(Axis)]
#[allow(dead_code)]
struct Rgb<T = f32> {
    red: T,
    green: T,
    blue: T,
}

#[derive(Axis)]
#[typetorch(crate = ::typetorch)]
#[allow(dead_code)]
struct Patch<T>([[Rgb<T>; 2]; 256], bool, #[cfg(any())] f32);

type Floats<S> = Tensor<S, f32, Here>;

fn clip() -> Floats<shape![Batch, Rgb, Seq]> {
    sample_sized(&[2, 3, 4], 0)
}

#[test]
fn a_struct_is_as_long_as_its_fields() {
    assert_eq!(Floats::<shape![Rgb<u8>, Patch<f32>]>::zeros(HERE).shape(), [3, 1537]);
    let error = Floats::<shape![Seq, Rgb]>::try_zeros([9, 4], HERE).unwrap_err();
    assert!(error.to_string().starts_with("expected shape [Seq, Rgb], found [9, 4]"), "{error}");
}

#[test]
fn axes_are_found_by_name() {
    agrees::<shape![Batch, Seq], _, _>("select", &clip().select(axis::<Rgb>(), at!(2)));
    agrees::<shape![Batch, Rgb, Seq], _, _>("narrow", &clip().narrow(Seq, 1, 2));
    agrees::<shape![Seq, Rgb, Batch], _, _>("transpose", &clip().transpose(Batch, Seq));
    let permuted = clip().permute((Seq, Batch, axis::<Rgb>()));
    agrees::<shape![Seq, Batch, Rgb], _, _>("permute", &permuted);

    let rows: Floats<shape![Batch, Rgb]> = sample_sized(&[2, 3], 0);
    agrees::<shape![Rgb], _, _>("mean_dim f32", &rows.mean_dim(Batch));
    assert_eq!((clip().size(Seq), clip().size(axis::<Rgb>())), (4, 3));
}

#[test]
fn a_run_time_axis_keeps_its_name_when_joined() {
    let longer: Floats<shape![Batch, Rgb, Seq]> = clip().cat(&clip(), Seq);
    let channels: Floats<shape![Batch, 6, Seq]> = clip().cat(&clip(), axis::<Rgb>());
    assert_eq!([longer.shape(), channels.shape()], [[2, 3, 8], [2, 6, 4]]);
}

#[test]
fn named_and_positional_shapes_convert_and_mix() {
    let positional: Floats<S2<2, 3>> = sample(3);
    let named: Floats<shape![Batch, Rgb]> = positional.relabel();
    let back: Floats<shape![Dyn, 3]> = named.relabel();
    assert_eq!(back.as_tch().data_ptr(), positional.as_tch().data_ptr());
    agrees::<shape![Batch, Rgb], _, _>("broadcast [3] [2, 3]", &(sample::<S1<3>, f32>(0) - &named));

    let one: Floats<shape![One]> = sample::<S1<1>, f32>(0).relabel();
    let stretched: Floats<S1<50257>> = &one + Floats::<S1<50257>>::zeros(HERE);
    assert_eq!(stretched.max().item(), one.relabel::<S1<1>>().item());
}

#[test]
fn a_reshape_gives_each_named_axis_its_own_length() {
    assert_eq!(clip().reshape(to![Batch, 3, Seq, One]).shape(), [2, 3, 4, 1]);
    assert_eq!(clip().reshape(to![Dyn, Seq]).shape(), [6, 4]);
    assert!(clip().try_reshape::<shape![Batch, 3]>().is_err());
    assert!(clip().select(Seq, 0).try_reshape::<shape![Batch, 1]>().is_err());
}
