//! The models that the benchmarks measure, as the shapes of their tensors.

use typetorch::prelude::*;

/// GPT-2's 148 tensors: 475 MiB of `f32`.
pub fn large() -> Vec<Vec<i64>> {
    let layer = [[768, 2304], [768, 768], [768, 3072], [3072, 768]]
        .into_iter()
        .flat_map(|[inputs, outputs]| [vec![inputs, outputs], vec![outputs], vec![768]]);
    let rest = [vec![50257, 768], vec![1024, 768], vec![768], vec![768]];
    layer.cycle().take(12 * 12).chain(rest).collect()
}

/// 2,000 tensors of 1,024 or 32 elements.
pub fn small() -> Vec<Vec<i64>> {
    [vec![32, 32], vec![32]].into_iter().cycle().take(2000).collect()
}

/// 3,000 tensors of 1 to 4,096 elements, whose sides are all sorts of numbers.
pub fn uneven() -> Vec<Vec<i64>> {
    let side = |index: i64, step: i64| 1 + index * step % 64;
    (0..3000)
        .map(|index| {
            if index % 3 == 0 {
                vec![side(index, 7)]
            } else {
                vec![side(index, 37), side(index / 5, 11)]
            }
        })
        .collect()
}

/// ResNet-18's 62 parameters: 45 MiB.
pub fn resnet18() -> Vec<Vec<i64>> {
    let mut convolutions = vec![(64, 3, 7)];
    for (inputs, width) in [(64, 64), (64, 128), (128, 256), (256, 512)] {
        convolutions.extend([
            (width, inputs, 3),
            (width, width, 3),
            (width, width, 3),
            (width, width, 3),
        ]);
        convolutions.extend((inputs != width).then_some((width, inputs, 1)));
    }
    let normed = |(outputs, inputs, kernel)| {
        [vec![outputs, inputs, kernel, kernel], vec![outputs], vec![outputs]]
    };
    convolutions.into_iter().flat_map(normed).chain([vec![1000, 512], vec![1000]]).collect()
}

/// Between 20 and 400 matrices, whose sides are spread evenly on a log scale up to 2,048.
pub fn drawn(seed: u64) -> Vec<Vec<i64>> {
    manual_seed(seed);
    let draws = Tensor::<S1<801>, f64, Cpu>::rand(Cpu).to_vec();
    let side = |draw: &f64| (11.0 * draw).exp2() as i64;
    draws[1..]
        .chunks(2)
        .take(20 + (380.0 * draws[0]) as usize)
        .map(|sides| sides.iter().map(side).collect())
        .collect()
}

/// A model of random parameters.
pub type Model<D> = Vec<Parameter<AnyShape, AnyDType, D>>;

/// Random `f32` parameters of these shapes.
pub fn model(shapes: &[Vec<i64>]) -> Model<Cpu> {
    let sizes = |shape: &Vec<i64>| shape.iter().map(|&size| size as usize).collect::<Vec<_>>();
    shapes.iter().map(|shape| Parameter::uniform_sized(sizes(shape), 1.0, Cpu)).collect()
}
