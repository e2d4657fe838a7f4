//! Several threads on one model's weights.

use std::{cell::RefCell, thread};

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_tests::devices_but_mps;

type Row = Tensor<S2<1, 2>, f32, AnyDevice>;

#[derive(ToDevice)]
struct Decoder {
    weight: Parameter<S2<2, 2>, f32>,
    head: Parameter<S2<2, 2>, f32>,
    transposed: Tensor<S2<2, 2>, f32>,
    raw_weight: tch::Tensor,
    /// State that is written in place, behind no cell.
    total: Row,
    cache: RefCell<Vec<Row>>,
    mode: Mode,
}

impl Decoder {
    fn new(device: AnyDevice) -> Self {
        let weight = Parameter::new(Tensor::<S2<2, 2>, f32>::ones(device));
        Self {
            head: weight.tied(),
            transposed: weight.t(),
            weight,
            raw_weight: tch::Tensor::from(1f32).to(device.into()).set_requires_grad(true),
            total: Tensor::zeros(device),
            cache: RefCell::default(),
            mode: Mode::Train,
        }
    }

    fn step(&self, x: &Row) {
        let y = x.matmul(&self.weight);
        self.total.as_tch().shallow_clone().f_add_(y.as_tch()).map(drop).unwrap();
        self.cache.borrow_mut().push(y);
    }

    fn addresses(&self) -> [usize; 4] {
        [self.weight.as_tch(), self.head.as_tch(), self.transposed.as_tch(), &self.raw_weight]
            .map(|tensor| tensor.data_ptr().addr())
    }
}

#[test]
fn threads_share_the_weights_and_keep_their_own_state() -> Result<()> {
    for device in devices_but_mps() {
        // A move packs tensors into one allocation, which must not look like an outside handle.
        let model = Decoder::new(Cpu.into()).to_device(device)?;
        let addresses = model.addresses();
        let shared = Shared::new(model)?;
        let workers = Vec::from_iter((1..=4).map(|steps| {
            let shared = shared.clone();
            thread::spawn(move || {
                let model = shared.instance().unwrap();
                (0..steps).for_each(|_| model.step(&Tensor::ones(device)));
                assert_eq!(model.addresses(), addresses);
                assert_eq!(model.cache.borrow().len(), steps);
                assert_eq!(model.total.to_vec(), [2.0 * steps as f32; 2]);
            })
        }));
        workers.into_iter().for_each(|worker| worker.join().unwrap());
        assert_eq!(shared.instance()?.total.to_vec(), [0.0; 2]);
    }
    Ok(())
}

#[test]
fn sharing_freezes_the_model() -> Result<()> {
    for device in devices_but_mps() {
        let model = Decoder::new(device);
        model.weight.as_tch().sum(None).backward();
        let model = Shared::new(model)?.instance()?;
        model.step(&Tensor::ones(device));
        assert!(!model.cache.borrow()[0].requires_grad() && !model.raw_weight.requires_grad());
        assert!(!model.weight.as_tch().grad().defined());
        assert_eq!(model.mode, Mode::Eval);
    }
    Ok(())
}

#[test]
fn a_handle_kept_outside_cannot_reach_the_shared_weights() -> Result<()> {
    let handles: [fn(&Decoder) -> tch::Tensor; 3] = [
        |model| model.weight.tied().as_tch().shallow_clone(),
        |model| model.weight.as_tch().get(0),
        |model| model.weight.as_tch().detach(),
    ];
    for device in devices_but_mps() {
        for keep in handles {
            let model = Decoder::new(device);
            let (outside, before) = (keep(&model), model.addresses());
            let trainable = outside.requires_grad();
            let model = Shared::new(model)?.instance()?;
            assert_eq!(outside.requires_grad(), trainable, "the outside handle is not frozen");
            let _ = outside.detach().fill_(9);

            assert_eq!(model.transposed.to_vec(), [1.0; 4]);
            let [weight, head, transposed, raw] = model.addresses();
            assert_eq!((head, transposed, raw), (weight, weight, before[3]));
        }
    }
    Ok(())
}

#[test]
fn sparse_and_undefined_tensors_are_shared_too() -> Result<()> {
    let sparse = Parameter::new(Tensor::<S1<3>, f32, _>::ones(Cpu).to_sparse());
    let model = Shared::new((sparse, tch::Tensor::new()))?.instance()?;
    assert!(model.0.is_sparse() && !model.1.defined());
    assert_eq!(model.0.to_dense().to_vec(), [1.0; 3]);
    Ok(())
}

#[test]
fn no_write_reaches_the_shared_weights() -> anyhow::Result<()> {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use typetorch::{nn::Linear, optim::Sgd};

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("layer.safetensors");
    Linear::<2, 2, Cpu>::new(Cpu).save(&path)?;
    let shared = Shared::new(std::cell::RefCell::new(Linear::<2, 2, Cpu>::new(Cpu)))?;
    let (instance, other) = (shared.instance()?, shared.instance()?);
    let (before, mut handle) = (other.borrow().weight.to_vec(), instance.borrow().weight.tied());

    let mut layer = instance.borrow_mut();
    let assigned = catch_unwind(AssertUnwindSafe(|| handle += 1.0)).unwrap_err();
    layer.unfreeze("**")?;
    layer.weight.sum().backward();
    let errors = [
        *assigned.downcast::<String>().unwrap(),
        layer.load(&path).unwrap_err().to_string(),
        layer.map_parameters(|_, old| old.zeros_like()).unwrap_err().to_string(),
        Sgd::new(&*layer, 1.0)?.step(&mut *layer).unwrap_err().to_string(),
    ];
    for error in errors {
        assert!(
            error.contains("a weight of a `Shared` model") && !error.contains("partly"),
            "{error}"
        );
    }
    assert_eq!(other.borrow().weight.to_vec(), before);
    layer.to_device(Cpu)?.load(&path)?;

    drop(handle.as_tch().detach().zero_());
    assert_eq!(shared.instance().err().unwrap().path(), Some("weight"));
    Ok(())
}
