//! The time for each leaf, as the number of leaves grows.

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_benches::timing::{Millis, race, timed};

pub fn run() -> Result<()> {
    println!("\nA copy's time for each leaf of 32 floats");
    for leaves in [2_000, 20_000, 200_000] {
        let leaf = |_| Parameter::<S1<32>, f32, Cpu>::new(Tensor::ones(Cpu));
        let apart: Vec<_> = (0..leaves).map(leaf).collect();
        let pairs: Vec<_> = (0..leaves).map(|index| apart[index / 2].tied()).collect();
        let one: Vec<_> = (0..leaves).map(|_| apart[0].tied()).collect();
        let storage = tch::Tensor::ones([16 * leaves as i64 + 16], tch::kind::FLOAT_CPU);
        let windows: Vec<_> =
            (0..leaves as i64).map(|index| storage.narrow(0, 16 * index, 32)).collect();
        let times = race(
            1,
            [
                &mut || timed(|| apart.to_device(Cpu)),
                &mut || timed(|| pairs.to_device(Cpu)),
                &mut || timed(|| one.to_device(Cpu)),
                &mut || timed(|| windows.to_device(Cpu)),
            ],
        )?;
        let [apart, pairs, one, windows] = times.map(|times| Millis(times.median / leaves as f64));
        println!(
            "  {leaves:>7} leaves: {apart} apart, {pairs} tied in pairs, {one} all tied, {windows} overlapping"
        );
    }
    Ok(())
}
