use typetorch::prelude::*;

fn widths(shards: (Tensor<S2<4, 3>, f32, Cpu>, Tensor<S2<4, 5>, f32, CpuN<1>>)) {
    let _ = shards.gather(Cpu);
}

fn dtypes(shards: (Tensor<S1<4>, f32, Cpu>, Tensor<S1<4>, f64, CpuN<1>>)) {
    let _ = shards.gather(Cpu);
}

fn too_long(batch: Tensor<S1<60000>, f32, Cpu>) {
    let _ = batch.scatter((Cpu, CpuN::<1>));
}

fn main() {}
