//! The inference mode, and whole-model calls in it and on what it made.

use typetorch::nn::Linear;
use typetorch::prelude::*;

use crate::reference::panic_of;

#[test]
fn it_records_nothing_and_ends_with_a_panic_too() {
    let (layer, x) = (Linear::<2, 2, Cpu>::new(Cpu), Tensor::<S2<1, 2>, f32, _>::ones(Cpu));
    let y = inference_mode(|| layer.forward(&x));
    assert!(!y.requires_grad() && y.equal(&layer.forward(&x)));
    assert!(panic_of(|| y.fill_(0)).contains("inference tensor"));
    assert!(layer.forward(&y.clone()).requires_grad());
    panic_of(|| inference_mode(|| x.select(Last, 5)));
    assert!(layer.forward(&x).requires_grad());
}

#[test]
fn a_model_is_built_moved_saved_and_shared_in_it() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, x) =
        (folder.path().join("model.safetensors"), Tensor::<S2<1, 2>, f64, _>::ones(Cpu));
    let original = Linear::<2, 2, Cpu, f64>::new(Cpu);
    original.save(&path)?;
    let moved = inference_mode(|| {
        let built = Checkpoint::open(&path)?.build(|| Linear::<2, 2, CpuN<1>, f64>::new(CpuN))?;
        built.save(&path)?;
        assert!(original.cast::<f32>()?.forward(&x.cast()).is_finite().all().item());
        built.to_device(Cpu)
    })?;
    let trained = moved.to_device(Cpu)?;
    trained.forward(&x).sum().backward();
    assert_eq!(trained.weight.grad().unwrap().to_array(), [[1.0; 2]; 2]);
    assert!(Shared::new(moved)?.instance()?.forward(&x).equal(&original.forward(&x)));
    Ok(())
}
