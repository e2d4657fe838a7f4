//! Parameters go to and from a `VarStore`.

use typetorch::interop::{copy_from_var_store, copy_to_var_store, to_var_store};
use typetorch::nn::{BatchNorm2d, Linear};
use typetorch::prelude::*;
use typetorch::tch::nn::{self, VarStore};
use typetorch::{ErrorKind, Result};

#[derive(Parameters)]
struct Typed<D: Device, T: Float> {
    norm: BatchNorm2d<2, D, T>,
    head: Linear<3, 4, D, T>,
}

fn typed<D: Device, T: Float>(device: D) -> Typed<D, T> {
    Typed { norm: BatchNorm2d::new(device), head: Linear::new(device) }
}

fn plain() -> (VarStore, nn::BatchNorm, nn::Linear) {
    let store = VarStore::new(tch::Device::Cpu);
    let norm = nn::batch_norm2d(store.root() / "norm", 2, Default::default());
    let head = nn::linear(store.root() / "head", 3, 4, Default::default());
    (store, norm, head)
}

#[test]
fn a_typed_model_takes_over_from_tch_and_hands_back() -> Result<()> {
    let x: Tensor<S4<5, 2, 2, 3>, f32, Cpu> = Tensor::randn(Cpu);
    let (store, norm, head) = plain();
    drop(x.as_tch().apply_t(&norm, true));
    let expected = x.as_tch().apply_t(&norm, false).apply(&head);

    let mut model = typed::<_, f64>(CpuN::<1>);
    copy_from_var_store(&mut model, &store)?;
    model.eval();
    let found = model.head.forward(&model.norm.forward(&x.cast().to_device(CpuN::<1>)?));
    assert!(found.cast::<f32>().as_tch().allclose(&expected, 1e-5, 1e-5, false));

    let (mut store, norm, head) = plain();
    copy_to_var_store(&model, &mut store)?;
    assert!(x.as_tch().apply_t(&norm, false).apply(&head).equal(&expected));
    Ok(())
}

#[test]
fn a_stores_file_loads_into_typed_layers() -> anyhow::Result<()> {
    let ((store, norm, _), folder) = (plain(), tempfile::tempdir()?);
    let path = folder.path().join("store.safetensors");
    store.save(&path)?;
    let checkpoint = typetorch::Checkpoint::open(path)?.keep("**.num_batches_tracked");
    let model = checkpoint.build(|| typed::<_, f32>(Cpu))?;
    assert!(model.norm.weight.as_tch().equal(&norm.ws.unwrap()));
    Ok(())
}

#[test]
fn one_error_lists_every_difference_and_nothing_is_written() {
    let mut store = VarStore::new(tch::Device::Cpu);
    drop(nn::batch_norm2d(store.root() / "norm", 2, Default::default()));
    drop((store.root() / "head").ones("weight", &[1, 3]));
    drop(store.root().ones("scale", &[]));

    let mut model = typed::<_, f32>(Cpu);
    let expected = "the model and the `VarStore` do not fit:\n  \
        `head.weight` is [4, 3] in the model and [1, 3] in the store\n  \
        `head.bias` is not in the store\n  \
        `scale` is not in the model\n";
    for outcome in [copy_from_var_store(&mut model, &store), copy_to_var_store(&model, &mut store)]
    {
        assert!(outcome.unwrap_err().to_string().starts_with(expected));
    }
    assert_eq!(model.norm.weight.to_vec(), [1.0; 2]);
    assert!(!store.variables()["norm.weight"].equal(model.norm.weight.as_tch()));
}

#[test]
fn a_tie_needs_one_name_and_refuses_two_values() -> Result<()> {
    let weight: Parameter<S1<2>, f32, Cpu> = Parameter::new(Tensor::zeros(Cpu));
    let mut model = [weight.tied(), weight];
    let store = VarStore::new(tch::Device::Cpu);
    drop(store.root().ones("1", &[2]));
    copy_from_var_store(&mut model, &store)?;
    assert_eq!(model[0].to_vec(), [1.0; 2]);

    drop(store.root().zeros("0", &[2]));
    assert_eq!(copy_from_var_store(&mut model, &store).unwrap_err().kind(), ErrorKind::Tie);
    assert_eq!(to_var_store(&model, Cpu)?.trainable_variables().len(), 1);
    Ok(())
}

#[test]
fn a_new_store_is_an_independent_copy() -> Result<()> {
    let mut model = typed::<_, f32>(Cpu);
    model.freeze("norm")?;
    let store = to_var_store(&model, Cpu)?;
    let variables = store.variables();
    assert_eq!((variables.len(), store.trainable_variables().len()), (7, 4));
    assert!(variables["head.weight"].requires_grad() && !variables["norm.weight"].requires_grad());
    assert!(variables["head.weight"].equal(model.head.weight.as_tch()));

    drop(variables["norm.running_var"].shallow_clone().zero_());
    assert_eq!(model.norm.running_var.to_vec(), [1.0; 2]);
    Ok(())
}

#[test]
#[should_panic(expected = "its gradient went to a copy")]
fn a_stores_optimizer_trains_its_own_model_and_refuses_a_moved_one() {
    use typetorch::interop::nn::OptimizerConfig;

    let store = VarStore::new(tch::Device::Cpu);
    let weight = store.root().ones("weight", &[2]);
    let mut optimizer = nn::Sgd::default().build(&store, 0.25).unwrap();
    optimizer.set_lr(0.5);
    optimizer.backward_step(&weight.sum(None));
    assert_eq!(Vec::<f32>::try_from(&weight).unwrap(), [0.5; 2]);
    optimizer.backward_step(&ToDevice::to_device(&weight, Cpu).unwrap().sum(None));
}
