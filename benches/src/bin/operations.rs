//! What a typed operation costs over the same tch call, on tensors of 16 elements.

use std::hint::black_box;
use std::time::Instant;

use typetorch::prelude::*;
use typetorch::tch::{Device as Raw, Kind, Reduction};

/// Calls in one timing: short, so that most timings escape the scheduler.
const CALLS: u32 = 200;
/// Pairs of timings for each operation.
const ROUNDS: usize = 1001;
/// The highest ratio that the project accepts.
const TARGET: f64 = 1.05;

/// Nanoseconds for one call of `op`, freeing its result included.
#[inline(never)]
fn time<R>(op: &impl Fn() -> R) -> f64 {
    let start = Instant::now();
    for _ in 0..CALLS {
        black_box(op());
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints one row. Each ratio is of two adjacent timings, in alternating order, so drift cancels.
fn compare<A, B>(name: &str, typed: impl Fn() -> A, plain: impl Fn() -> B) {
    let pair = |round: usize| match round % 2 {
        0 => (time(&typed), time(&plain)),
        _ => {
            let first = time(&plain);
            (time(&typed), first)
        }
    };
    let pairs: Vec<_> = (0..ROUNDS).map(pair).collect();
    let (typed, plain) = (median(pairs.iter().map(|p| p.0)), median(pairs.iter().map(|p| p.1)));
    let ratio = median(pairs.iter().map(|(typed, plain)| typed / plain));
    let verdict = if ratio <= TARGET { "" } else { "  over the target" };
    println!("{name:<22} {typed:>9.0} {plain:>9.0} {ratio:>7.3}{verdict}");
}

fn main() {
    let x: Tensor<S2<4, 4>, f32, Cpu> = Tensor::randn(Cpu);
    let (y, mask, row) = (x.randn_like(), x.gt(0), x.select(At::<0>, 0));
    let (any_x, any_y, batch) = (x.erase(), y.erase(), x.relabel::<shape![Batch, 4]>());
    let labels = Tensor::from_array([0_i64, 1, 2, 3], Cpu);
    let (a, b, m, r, l) = (x.as_tch(), y.as_tch(), mask.as_tch(), row.as_tch(), labels.as_tch());

    println!("Operations on 16 elements, in ns; the target is a ratio of at most {TARGET}");
    println!("{:<22} {:>9} {:>9} {:>7}", "", "typetorch", "tch", "ratio");
    compare("add", || &x + &y, || a + b);
    compare("add, broadcast", || &x + &row, || a + r);
    compare("add, fully dynamic", || &any_x + &any_y, || a + b);
    compare("multiply by a number", || &x * 2.0, || a * 2.0);
    compare("compare", || x.lt(&y), || a.lt_tensor(b));
    compare("where", || x.where_(&mask, &y), || a.where_self(m, b));
    compare("relu", || x.relu(), || a.relu());
    compare("softmax", || x.softmax(Last), || a.softmax(-1, None));
    compare("sum", || x.sum(), || a.sum(None));
    compare("mean along an axis", || batch.mean_dim(Batch), || a.mean_dim(0, false, None));
    compare("matmul", || x.matmul(&y), || a.matmul(b));
    compare("matmul, fully dynamic", || any_x.matmul(&any_y), || a.matmul(b));
    compare("linear", || x.linear(&y, Some(&row)), || a.linear(b, Some(r)));
    compare("select", || x.select(At::<0>, at!(1)), || a.select(0, 1));
    compare("narrow", || x.narrow(Last, 1, Const::<2>), || a.narrow(-1, 1, 2));
    compare("transpose", || x.t(), || a.transpose(-2, -1));
    compare("reshape", || x.reshape(to![2, 8]), || a.reshape([2, 8]));
    compare("reshape, with a batch", || batch.reshape(to![Batch, 2, 2]), || a.reshape([-1, 2, 2]));
    compare("reshape, dynamic", || any_x.reshape(to![Dyn, 8]), || a.reshape([-1, 8]));
    let loose = batch.relabel::<shape![Batch, Dyn]>();
    compare("reshape, 2 run-time", || loose.reshape(to![Batch, Dyn, 2]), || a.reshape([4, -1, 2]));
    compare("cat", || x.cat(&y, Last), || tch::Tensor::cat(&[a, b], -1));
    compare(
        "embedding",
        || x.embedding(&labels),
        || tch::Tensor::embedding(a, l, -1, false, false),
    );
    let stage = Stage::new(y.clone());
    compare("add, in a plain stage", || stage.run(&x, |y, x| x + y), || a + b);
    compare("cast", || x.cast::<f64>(), || a.to_kind(Kind::Double));
    compare("mse_loss", || x.mse_loss(&y), || a.mse_loss(b, Reduction::Mean));
    compare(
        "cross_entropy",
        || x.cross_entropy(&labels),
        || a.cross_entropy_loss::<&tch::Tensor>(l, None, Reduction::Mean, -100, 0.0),
    );
    compare(
        "zeros",
        || Tensor::<S2<4, 4>, f32, _>::zeros(Cpu),
        || tch::Tensor::zeros([4, 4], (Kind::Float, Raw::Cpu)),
    );
}
