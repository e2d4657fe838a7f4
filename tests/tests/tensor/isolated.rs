//! Behaviour that depends on the whole process's state, so each test runs in a process of its own.

use typetorch::prelude::*;
use typetorch_tests::process::alone;

use crate::reference::{HERE, agrees, panic_of};

#[test]
fn a_seed_gives_pytorchs_samples() {
    alone(|| {
        manual_seed(7);
        agrees("seeded randn", &Tensor::<S2<2, 3>, f32, _>::randn(HERE));
        agrees("seeded rand", &Tensor::<S1<4>, f64, _>::rand(HERE));
        agrees("seeded randint", &Tensor::<S1<6>, i64, _>::randint(-5..5, HERE));
        agrees("seeded dropout", &Tensor::<S1<8>, f32, _>::ones(HERE).dropout(0.5, true));
    });
}

#[test]
fn a_panic_points_at_the_callers_line() {
    alone(|| {
        let (sender, places) = std::sync::mpsc::channel();
        std::panic::set_hook(Box::new(move |panic| {
            let place = panic.location().unwrap();
            sender.send((place.file().to_owned(), place.line())).unwrap();
        }));
        let x = <Tensor>::zeros_sized([2, 3], HERE.into());
        let lines = [
            (panic_of(|| &x + x.t()), line!()),
            (panic_of(|| 1 - x.gt(0).erase_dtype()), line!()),
            (panic_of(|| x.matmul(&x)), line!()),
            (panic_of(|| x.sum_dim(At::<2>)), line!()),
            (panic_of(|| x.reshape_as::<S1<5>>()), line!()),
            (panic_of(|| x.cast::<f32>().item()), line!()),
            (panic_of(|| Tensor::<(), f32, _>::zeros(Cuda::<100>)), line!()),
        ];
        drop(std::panic::take_hook());
        let expected = lines.map(|(_, line)| (file!().to_owned(), line));
        assert_eq!(places.try_iter().collect::<Vec<_>>(), expected);
    });
}
