use typetorch::prelude::*;

fn grow(a: &Tensor<S2<50257, 768>, f32, Cpu>, b: &Tensor<S2<3, 768>, f32, Cpu>) {
    let _ = a.cat_to(b, At::<0>, total!(50261));
}

fn main() {}
