use typetorch::prelude::*;

fn product(x: &Tensor<S2<2, 2>, f32, Cpu>, y: &Tensor<S2<2, 2>, f64, Cpu>) {
    let _ = x.matmul(y);
}

fn subtract_masks(a: &Tensor<S1<2>, bool, Cpu>, b: &Tensor<S1<2>, bool, Cpu>) {
    let _ = a - b;
}

fn subtract_a_mask(a: &Tensor<S1<2>, f32, Cpu>, b: &Tensor<S1<2>, bool, Cpu>) {
    let _ = a - b;
}

fn mean_of_integers(x: &Tensor<S1<2>, i64, Cpu>) {
    let _ = x.mean();
}

fn generic<T: Float>(x: &Tensor<S1<2>, T, Cpu>, y: &Tensor<S1<2>, f32, Cpu>) {
    let _ = x + y;
}

fn single_precision_number(x: &Tensor<S1<2>, f32, Cpu>, rate: f32) {
    let _ = x * rate;
}

fn main() {}
