use typetorch::prelude::*;

fn other_axes(a: &Tensor<S2<2, 3072>, f32, Cpu>, b: &Tensor<S2<2, 768>, f32, Cpu>) {
    let _ = a.cat(b, At::<0>);
}

fn too_long_to_add(a: &Tensor<S1<1000>, f32, Cpu>, b: &Tensor<S1<25>, f32, Cpu>) {
    let _ = a.cat(b, At::<0>);
}

fn main() {}
