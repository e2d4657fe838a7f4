//! Operations that reorder, repeat, pad or write in place.

use typetorch::prelude::*;

use crate::reference::{HERE, Here, agrees, panic_of, sample};

type Floats<S> = Tensor<S, f32, Here>;

fn x() -> Floats<S3<2, 3, 4>> {
    sample(0)
}

#[test]
fn rearrangements_agree() {
    let (values, indices) = x().sort(At::<1>);
    agrees("sort values", &values);
    agrees("sort indices", &indices);
    agrees("sort descending", &x().floor().abs().sort_descending(Last).1);
    agrees("flip", &x().flip(At::<1>));
    agrees("roll", &x().roll(Last, -1));
    agrees::<shape![2, Dyn, 4], _, _>("repeat_interleave", &x().repeat_interleave(At::<1>, 2));
    agrees("expand_as", &sample::<S1<4>, f32>(2).expand::<shape![Batch, 3, 4]>([2, 3, 4]));
    agrees::<shape![2, Dyn, 4], _, _>("pad", &x().pad(At::<1>, 1, 2, 9.0));
    agrees("normalize", &x().normalize(At::<1>));
    let ids = Tensor::from_array([[2_i64, 0, 1]; 2], HERE);
    agrees::<S3<2, 3, 4>, i64, _>("one_hot", &ids.one_hot(Const::<4>));
    agrees::<S2<3, 4>, f32, _>("outer", &sample::<S1<3>, i64>(0).outer(&sample::<S1<4>, f32>(2)));
}

#[test]
fn extreme_values_survive() {
    let padded = Tensor::from_array([1_i64], HERE).pad(Last, 0, 1, i64::MAX - 1);
    assert_eq!(padded.to_vec(), [1, i64::MAX - 1]);
    let halves = Tensor::from_array([[0.0_f32, 0.0], [6e4, 6e4]], HERE).cast::<f16>();
    let unit = halves.normalize(Last).cast::<f32>().to_array();
    assert_eq!(unit, [[0.0; 2], [f16::from_f32(0.5_f32.sqrt()).to_f32(); 2]]);
}

#[test]
fn draws_follow_the_weights_and_never_give_one_of_zero() {
    let weights = Tensor::from_array([[[1.0_f32, 0.0, 3.0]], [[0.0, 2.0, 0.0]]], HERE);
    let drawn: Tensor<S3<2, 1, 4000>, i64, Here> = weights.multinomial(Const::<4000>, true);
    let [[first], [second]] = drawn.one_hot(Const::<3>).sum_dim(At::<2>).to_array();
    assert!(first[1] == 0 && (first[2] - 3000).abs() < 200 && second == [0, 4000, 0]);
    assert_eq!(weights.select(At::<0>, 0).multinomial(2, false).sum().item(), 2);
    assert!(panic_of(|| weights.multinomial(2, false)).contains("from 1 that have a weight"));
}

#[test]
fn writes_in_place_agree_and_show_in_every_view() {
    let written = |case: &str, write: &dyn Fn(&Floats<S3<2, 3, 4>>)| {
        let x = x();
        let view = x.t();
        write(&x);
        agrees(case, &view.t());
    };
    let (row, ids) = (sample::<S1<4>, f32>(2), Tensor::from_array([2_i64, 0], HERE));
    let two = sample::<S3<2, 2, 4>, f32>(3);
    written("copy_", &|x| x.select(At::<1>, 1).copy_(&row));
    written("fill_", &|x| x.narrow(Last, 1, 2).fill_(7));
    written("masked_fill_", &|x| x.masked_fill_(&sample::<S2<3, 1>, bool>(0), -1.5));
    written("lerp_", &|x| x.lerp_(&row, 0.25));
    written("slice_assign_", &|x| x.slice_assign_(At::<1>, 1, &two));
    written("index_put_", &|x| x.index_put_(At::<1>, &ids, &two));
    let places = ids.unsqueeze(Last).expand::<S3<2, 2, 4>>([2, 2, 4]);
    written("index_put_", &|x| x.scatter_(At::<1>, &places, &two));
}

#[test]
fn of_repeated_indices_the_last_gives_the_value_and_takes_the_gradient() {
    let ids = Tensor::<S1<50_000>, i64, _>::zeros(HERE);
    for scatters in [false, true] {
        let (x, values) =
            (Floats::<S1<2>>::zeros(HERE), Floats::<S1<50_000>>::arange(HERE).with_grad());
        if scatters {
            x.scatter_(Last, &ids, &values)
        } else {
            x.index_put_(Last, &ids, &values)
        }
        x.sum().backward();
        let gradient = values.grad().unwrap();
        assert_eq!((x.to_array(), gradient.sum().item()), ([49_999.0, 0.0], 1.0));
        assert_eq!(gradient.select(Last, -1).item(), 1.0);
    }
}

#[test]
fn a_write_that_does_not_fit_changes_nothing() {
    let x = x().erase();
    let (long, other) = (sample::<S3<2, 1, 5>, f32>(0).erase(), x.cast::<f64>().erase());
    for (message, expected) in [
        (panic_of(|| x.copy_(&long)), "cannot broadcast axis `4` with axis `5`"),
        (panic_of(|| x.copy_(&other)), "different dtypes: `f32` and `f64`"),
        (panic_of(|| x.slice_assign_(At::<1>, 0, &long)), "`[2, 1, 4]` does not match"),
        (panic_of(|| x.slice_assign_(Last, 1, &x)), "cannot take 4 from an axis of length 4"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
    assert!(x.equal(&self::x()));

    let shared = Shared::new(Parameter::new(self::x())).unwrap();
    assert!(panic_of(|| shared.instance().unwrap().fill_(0)).contains("other threads are reading"));
}
