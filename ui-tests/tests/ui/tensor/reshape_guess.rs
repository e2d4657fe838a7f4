use typetorch::prelude::*;

#[derive(Axis)]
struct Seq;
#[derive(Axis)]
struct Hidden;
#[derive(Axis)]
struct Heads;
#[derive(Axis)]
struct Head;

fn two_unknown_lengths(x: &Tensor<shape![Batch, Seq, Hidden], f32, Cpu>) {
    let _ = x.reshape(to![Batch, Seq, Heads, Head]);
}

fn swapped(x: &Tensor<shape![Batch, Seq], f32, Cpu>) {
    let _ = x.reshape(to![Seq, Batch]);
}

fn split_in_the_wrong_place(x: &Tensor<shape![Batch, Seq, Hidden], f32, Cpu>, heads: usize) {
    let _ = x.reshape(to![Batch, Heads = heads, Seq, Head]);
}

fn merged_without_a_transpose(x: &Tensor<shape![Batch, 12, Seq, 64], f32, Cpu>) {
    let _ = x.reshape(to![Batch, Seq, 768]);
}

fn main() {}
