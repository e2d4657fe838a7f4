use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
struct Head<D: Device> {
    weight: Parameter<S2<784, 10>, f32, D>,
}

impl<D: Device> Head<D> {
    fn forward(&self, x: &Tensor<S2<1, 784>, f32, D>) -> Tensor<S2<1, 10>, f32, D> {
        x.matmul(&self.weight)
    }
}

fn call(gpu: &Head<Cuda<0>>, cpu_batch: &Tensor<S2<1, 784>, f32, Cpu>) {
    let _ = gpu.forward(cpu_batch);
}

fn add(a: &Head<Cuda<0>>, b: &Head<Cuda<1>>) {
    let _ = &a.weight + &b.weight;
}

fn main() {}
