//! Derives a small model, then moves, casts and replicates it, and prints what went where.

use typetorch::prelude::*;

/// A language model in miniature. Its output layer is tied to its embedding.
#[derive(ToDevice, Replicate, Parameters)]
struct Model<D: Device, T: Float = f32> {
    embedding: Parameter<S2<1000, 64>, T, D>,
    blocks: Vec<Block<D, T>>,
    output: Parameter<S2<1000, 64>, T, D>,
}

#[derive(ToDevice, Replicate, Parameters)]
struct Block<D: Device, T: Float> {
    weight: Parameter<S2<64, 64>, T, D>,
    bias: Parameter<S1<64>, T, D>,
}

impl<D: Device, T: Float> Model<D, T> {
    fn new(device: D) -> Self {
        let embedding = Parameter::new(Tensor::randn(device));
        let block = || Block {
            weight: Parameter::new(Tensor::randn(device)),
            bias: Parameter::new(Tensor::zeros(device)),
        };
        Self { output: embedding.tied(), embedding, blocks: vec![block(), block()] }
    }

    fn report(&self, title: &str) {
        let tied = self.embedding.as_tch().data_ptr() == self.output.as_tch().data_ptr();
        println!(
            "\n{title}: {} parameters, output tied to embedding: {tied}",
            self.parameter_count()
        );
        for (path, parameter) in self.named_parameters() {
            let (shape, kind) = (format!("{:?}", parameter.shape()), parameter.as_tch().kind());
            println!("  {path:<16} {shape:<11} {:<9} {}", format!("{kind:?}"), parameter.device());
        }
    }
}

/// `device` is a type here, so the moved model and its batch cannot end up apart.
fn move_to<D: Device>(model: &Model<Cpu>, device: D) -> typetorch::Result<()> {
    let moved: Model<D> = model.to_device(device)?;
    moved.report(&format!("Moved to {device}"));
    moved.to_dtype::<bf16>()?.report("Cast to bf16");
    Ok(())
}

fn main() -> typetorch::Result<()> {
    let model: Model<Cpu> = Model::new(Cpu);
    model.report("Built on the CPU");

    // Without a GPU, logical CPU devices run the same code.
    let devices = match select_device() {
        AnyDevice::Cpu(_) => [AnyDevice::Cpu(1), AnyDevice::Cpu(2)],
        gpu => [gpu, AnyDevice::Cpu(1)],
    };
    with_device!(devices[0], |device| move_to(&model, device))?;

    for (replica, device) in model.replicate(devices)?.iter().zip(devices) {
        replica.report(&format!("Replica on {device}"));
    }

    let missing = model.to_device(Cuda::<99>).err().expect("no machine has 100 GPUs");
    println!("\nA move that fails changes nothing, and says why:\n  {missing}");
    Ok(())
}
