//! The remaining public calls, small and large, each against the nearest thing in plain tch.

use anyhow::Result;
use typetorch::nn::{BatchNorm2d, Conv2d, Conv2dConfig, Linear};
use typetorch::optim::LossScaler;
use typetorch::prelude::*;
use typetorch::tch::nn::{self, Module, ModuleT, OptimizerConfig, VarStore};
use typetorch::tch::{Device as Raw, Kind};
use typetorch_benches::shapes;
use typetorch_benches::timing::{Millis, race, report, timed_each};

/// Enough calls of `work` to take about 2 ms.
fn calls<T>(work: impl FnMut() -> T) -> Result<usize> {
    Ok((2.0 / timed_each(2, work)?).ceil() as usize)
}

fn compare<A, B>(
    name: &str,
    mut ours: impl FnMut() -> A,
    mut theirs: impl FnMut() -> B,
) -> Result<()> {
    let calls = calls(&mut theirs)?;
    let [ours, theirs] =
        race(3, [&mut || timed_each(calls, &mut ours), &mut || timed_each(calls, &mut theirs)])?;
    report(name, ours, ("tch", theirs), None);
    Ok(())
}

/// For a call that tch has nothing like.
fn alone<A>(name: &str, mut ours: impl FnMut() -> A) -> Result<()> {
    let calls = calls(&mut ours)?;
    let [ours] = race(3, [&mut || timed_each(calls, &mut ours)])?;
    println!("  {name:<36} {:>9}", Millis(ours.median));
    Ok(())
}

fn batches(rows: usize) -> Result<()> {
    println!("A batch of {rows} by 784");
    let x: Tensor<shape![Batch, 784], f32, Cpu> = Tensor::randn_sized([rows, 784], Cpu);
    let (devices, data) = ([0, 1, 2, 3].map(AnyDevice::Cpu), x.to_vec());
    let copy = |tensor: &tch::Tensor| tensor.to_device_(Raw::Cpu, Kind::Float, false, true);
    compare(
        "scatter over 4",
        || x.scatter(devices).unwrap(),
        || x.as_tch().chunk(4, 0).iter().map(copy).collect::<Vec<_>>(),
    )?;
    let shards = x.scatter(devices)?;
    let parts = Vec::from_iter(shards.iter().map(Tensor::as_tch));
    compare("gather from 4", || shards.gather(Cpu).unwrap(), || tch::Tensor::cat(&parts, 0))?;
    compare(
        "a tensor's to_dtype",
        || x.to_dtype::<bf16>().unwrap(),
        || x.as_tch().to_kind(Kind::BFloat16),
    )?;
    compare("to_vec", || x.to_vec(), || Vec::<f32>::try_from(x.as_tch().view(-1)).unwrap())?;
    let make = || Tensor::<shape![Batch, 784], f32, Cpu>::from_slice(&data, Cpu).unwrap();
    compare("from_slice", make, || tch::Tensor::from_slice(&data).view([-1, 784]))?;

    let store = VarStore::new(Raw::Cpu);
    let (ours, theirs) =
        (Linear::<784, 64, Cpu>::new(Cpu), nn::linear(store.root(), 784, 64, Default::default()));
    compare("Linear", || ours.forward(&x), || theirs.forward(x.as_tch()))?;
    let images = x.narrow(Batch, 0, rows.min(256)).reshape(to![Batch, 4, 14, 14]);
    let (ours, theirs) = (
        Conv2d::<4, 8, Cpu>::new(Conv2dConfig::kernel(3), Cpu),
        nn::conv2d(store.root(), 4, 8, 3, Default::default()),
    );
    compare("Conv2d", || ours.forward(&images), || theirs.forward(images.as_tch()))?;
    let (ours, theirs) =
        (BatchNorm2d::<4, Cpu>::new(Cpu), nn::batch_norm2d(store.root(), 4, Default::default()));
    compare("BatchNorm2d", || ours.forward(&images), || theirs.forward_t(images.as_tch(), true))
}

fn models(name: &str, shapes: &[Vec<i64>]) -> Result<()> {
    println!("{name}");
    let (mut model, mut store) = (shapes::model(shapes), VarStore::new(Raw::Cpu));
    for (index, shape) in shapes.iter().enumerate() {
        store.root().ones(&index.to_string(), shape).sum(None).backward();
        model[index].sum().backward();
    }
    compare("named_parameters", || model.named_parameters(), || store.variables())?;
    let count = || store.trainable_variables().iter().map(tch::Tensor::numel).sum::<usize>();
    compare("parameter_count", || model.parameter_count(), count)?;
    let optimizer = nn::Sgd::default().build(&store, 0.1)?;
    compare(
        "clip_gradient_norm",
        || model.clip_gradient_norm(1e9).unwrap(),
        || optimizer.clip_grad_norm(1e9),
    )?;
    let toggle = || model.freeze("**").and_then(|()| model.unfreeze("**")).unwrap();
    compare("freeze and unfreeze", toggle, || (store.freeze(), store.unfreeze()))?;
    alone("summary", || model.summary().to_string())?;
    alone("device", || model.device().unwrap())?;
    alone("bytes_per_device", || model.bytes_per_device())?;
    let mut slot = Some(model);
    alone("erase_device and narrow_device", || {
        slot = slot.take().map(|model| model.erase_device().narrow_device(Cpu).unwrap())
    })?;
    let shared = Shared::new(slot).map_err(typetorch::Error::from)?;
    alone("a shared model's instance", || shared.instance().unwrap())
}

fn trees(name: &str, shapes: &[Vec<i64>]) -> Result<()> {
    println!("{name}, as a tree");
    let (mut average, model) = (shapes::model(shapes), shapes::model(shapes));
    let handles = |model: &shapes::Model<Cpu>| {
        Vec::from_iter(model.iter().map(|p| p.as_tch().shallow_clone()))
    };
    let (mut own, other) = (handles(&average), handles(&model));
    let lerp = || {
        no_grad(|| own.iter_mut().zip(&other).for_each(|(own, other)| drop(own.lerp_(other, 1e-3))))
    };
    compare("lerp_towards", || average.lerp_towards(&model, 1e-3).unwrap(), lerp)?;
    let doubled =
        || Vec::from_iter(other.iter().map(|p| no_grad(|| p * 2.0).set_requires_grad(true)));
    compare("map_tensors", || model.map_tensors(|_, tensor| tensor * 2.0).unwrap(), doubled)?;
    let cast = || Vec::from_iter(other.iter().map(|p| p.to_kind(Kind::BFloat16)));
    compare("cast", || model.cast::<bf16>().unwrap(), cast)?;
    let backward = |copies: &mut dyn Iterator<Item = &tch::Tensor>| {
        tch::Tensor::stack(&Vec::from_iter(copies.map(|copy| copy.view(-1).get(0))), 0)
            .sum(None)
            .backward();
    };
    compare(
        "cast and backward",
        || backward(&mut model.cast::<bf16>().unwrap().iter().map(|p| p.as_tch())),
        || backward(&mut cast().iter()),
    )?;
    alone("a part's parameter_count", || model.part("1*").unwrap().parameter_count())
}

/// A chain of `depth` structs, each inside the last.
fn deep(depth: usize) -> Result<()> {
    #[derive(Parameters)]
    struct Level {
        weight: Parameter<S1<4>, f32, Cpu>,
        next: Vec<Level>,
    }
    println!("A chain of {depth} levels");
    let level = |next| vec![Level { weight: Parameter::normal(1.0, Cpu), next }];
    let mut chain = (0..depth).fold(Vec::new(), |next, _| level(next));
    alone("named_parameters", || chain.named_parameters())?;
    alone("summary", || chain.summary().to_string())?;
    alone("freeze", || chain.freeze("**.weight").unwrap())
}

/// The calls around a training step and a plan, on stages of these shapes.
fn stages(name: &str, shapes: &[Vec<i64>]) -> Result<()> {
    println!("{name}, as stages");
    let new = || Vec::from_iter(shapes.chunks(10).map(|some| Stage::new(shapes::model(some))));
    alone("outline", || outline(new))?;
    let mut model = new().erase_device();
    let budgets = Budgets::free().on(Cpu, 1 << 40);
    alone("Plan::for_inference", || Plan::for_inference(&model, &budgets).unwrap())?;
    alone("tensor_table", || model.tensor_table().unwrap())?;
    alone("recompute_stages", || model.recompute_stages(false).unwrap())?;
    let mut layers = Vec::from_iter(shapes.iter().map(|_| Linear::<1, 1, Cpu>::new(Cpu)));
    let visit = |_: &str, _: &mut Linear<1, 1, Cpu>| Ok(());
    alone("visit_modules", || layers.visit_modules(visit).unwrap())?;
    let other = model.to_device(AnyDevice::Cpu(0))?;
    alone("zip_tensors", || model.zip_tensors(&other, |_, own, other| *own += other).unwrap())?;
    model.flatten_parameters().iter().for_each(|weight| weight.sum().backward());
    let mut scaler = LossScaler::new();
    alone("LossScaler::update", || scaler.update(&mut model).unwrap())
}

fn main() -> Result<()> {
    batches(32)?;
    batches(32_768)?;
    models("2,000 small tensors", &shapes::small())?;
    models("GPT-2", &shapes::large())?;
    trees("2,000 small tensors", &shapes::small())?;
    trees("GPT-2", &shapes::large())?;
    stages("2,000 small tensors", &shapes::small())?;
    stages("GPT-2", &shapes::large())?;
    [128, 512].into_iter().try_for_each(deep)
}
