use typetorch::prelude::*;

fn past_the_end<B: Dim>(x: &Tensor<shape![B, 50257], f32, Cpu>) {
    let _ = x.select(Last, at!(50257));
}

fn before_the_start(x: &Tensor<S1<3>, f32, Cpu>) {
    let _ = x.select(At::<0>, at!(-4));
}

fn main() {}
