//! Whether a built model trains or evaluates.

use typetorch::nn::{BatchNorm2d, Dropout};
use typetorch::prelude::*;

use crate::support::*;

#[derive(ToDevice, Replicate, Parameters)]
struct Model<D: Device> {
    dropout: Dropout,
    norm: BatchNorm2d<1, D>,
    /// As in a user's own layer.
    mode: Mode,
}

fn new() -> Model<Cpu> {
    Model { dropout: Dropout::new(1.0), norm: BatchNorm2d::new(Cpu), mode: Mode::Train }
}

fn built(construct: fn() -> Model<Cpu>) -> Model<Cpu> {
    Checkpoint::open(Folder::new().save(&new())).unwrap().build(construct).unwrap()
}

/// Whether each of the three parts trains.
fn trains(model: &Model<Cpu>) -> [bool; 3] {
    let x: Tensor<S4<2, 1, 2, 2>, f32, Cpu> = Tensor::ones(Cpu);
    let seen = model.norm.num_batches_tracked.item();
    drop(model.norm.forward(&x));
    let counted = model.norm.num_batches_tracked.item() > seen;
    [!model.dropout.forward(&x).equal(&x), counted, model.mode == Mode::Train]
}

#[test]
fn a_built_model_evaluates_under_no_grad_until_it_is_switched() {
    let both = |model: &Model<Cpu>| (trains(model), no_grad(|| trains(model)));
    let mut model = built(new).to_device(Cpu).unwrap();
    assert_eq!(both(&model), ([true; 3], [false; 3]));
    assert!(no_grad(|| model.mode == Mode::Eval) && model.mode != Mode::Eval);
    model.train();
    assert_eq!(both(&model), ([true; 3], [true; 3]));
    model.eval();
    assert_eq!(both(&model), ([false; 3], [false; 3]));
    assert_eq!(both(&new()), ([true; 3], [true; 3]));

    let evaluating = built(|| {
        let mut model = new();
        model.eval();
        model
    });
    assert_eq!(both(&evaluating), ([false; 3], [false; 3]));
}

#[test]
fn a_built_model_evaluates_in_infer() {
    let mut parallel =
        DataParallel::new(built(new), [AnyDevice::Cpu(0), AnyDevice::Cpu(1)]).unwrap();
    let x: Tensor<shape![Batch, 3], f32, Cpu> = Tensor::ones_sized([4, 3], Cpu);
    let y = parallel.infer(&x, |_, model, x| Ok(model.dropout.forward(&x))).unwrap();
    assert_eq!(y.to_vec(), [1.0; 12]);
}
