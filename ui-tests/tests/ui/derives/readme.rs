use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
struct Head<D: Device> {
    weight: Parameter<S2<784, 10>, f32, D>,
    dropout: f64,
}

fn main() -> typetorch::Result<()> {
    let head = Head { weight: Parameter::new(Tensor::randn(Cpu)), dropout: 0.1 };
    let moved: Head<CpuN<1>> = head.to_device(CpuN::<1>)?; // or `Cuda::<0>`
    let batch: Tensor<S2<32, 784>, f32, Cpu> = Tensor::randn(Cpu);
    println!("{:?}", batch.matmul(&moved.weight).shape());
    Ok(())
}
