//! A reshape means one thing, or is refused.

use typetorch::prelude::*;

use crate::reference::{HERE, Here, panic_of, sample_sized};

#[derive(Axis)]
struct Seq;
#[derive(Axis)]
struct Hidden;
#[derive(Axis)]
struct Heads;
#[derive(Axis)]
struct Head;

type Floats<S> = Tensor<S, f32, Here>;

fn hidden() -> Floats<shape![Batch, Seq, Hidden]> {
    sample_sized(&[2, 5, 576], 0)
}

#[track_caller]
fn refused<S: Shape>(result: typetorch::Result<Floats<S>>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn heads_split_by_a_given_length_and_merge_again() {
    let (x, heads) = (hidden(), 9);
    let split = x.reshape(to![Batch, Seq, Heads = heads, Head]);
    assert!(split.as_tch().equal(&x.as_tch().view([2, 5, 9, 64])));
    assert_eq!(x.reshape(to![Batch, Seq, Heads, Head = 2 * 32]).shape(), [2, 5, 9, 64]);
    assert_eq!(x.reshape(to![Batch, Seq = 5, Heads = 9, -1,]).shape(), [2, 5, 9, 64]);
    assert_eq!(x.reshape(to![Dyn, Seq, Heads = 9, Head]).shape(), [2, 5, 9, 64]);
    assert_eq!(x.reshape(to![Batch = 10, Hidden]).shape(), [10, 576]);
    assert_eq!(x.erase_shape().reshape(to![Batch = 2, -1]).shape(), [2, 2880]);
    assert!(split.reshape(to![Batch, Seq, Hidden]).equal(&x));
    let uneven = panic_of(|| x.reshape(to![Batch, Seq, Heads = 7, Head]));
    assert!(uneven.contains("576 is not a multiple of 7"), "{uneven}");
}

#[test]
fn two_unknown_lengths_are_refused() {
    refused(hidden().try_reshape::<shape![Batch, Seq, Heads, Head]>(), "`Heads = n`");
    refused(hidden().erase_shape().try_reshape::<shape![Batch, Dyn]>(), "`Batch = n`");
    let unnamed = hidden().relabel::<shape![Dyn, Dyn, Dyn]>();
    refused(unnamed.try_reshape::<shape![Dyn, Dyn]>(), "`Dyn = n`");
    let scores: Floats<shape![Seq, Seq]> = sample_sized(&[3, 3], 0);
    refused(scores.try_reshape::<shape![Seq]>(), "which `Seq` is which");
}

#[test]
fn no_call_moves_a_name_without_its_elements() {
    let x: Floats<shape![Batch, Seq]> = sample_sized(&[3, 3], 0);
    refused(x.try_reshape::<shape![Seq, Batch]>(), "`transpose`");
    refused(x.try_reshape::<shape![Seq, Dyn]>(), "`transpose`");
    refused(x.reshape_sized::<shape![Seq, Batch]>([3, 3]), "`transpose`");
    refused(x.narrow_shape::<shape![Seq, Batch]>(), "`transpose`");
    refused(x.narrow_type::<shape![Dyn, Batch], f32, Here>(), "`transpose`");

    let by_head = hidden().reshape(to![Batch, Seq, Heads = 9, Head]).transpose(Seq, Heads);
    refused(by_head.try_reshape::<shape![Batch, Seq, Hidden]>(), "`transpose`");
    refused(by_head.reshape_sized::<shape![Batch, Seq, Hidden]>([2, 5, 576]), "`transpose`");
    let unsplit = hidden().reshape_sized::<shape![Batch, Heads, Seq, Head]>([2, 9, 5, 64]);
    refused(unsplit, "`transpose`");

    let around: Floats<shape![Dyn, Seq, Dyn]> = sample_sized(&[2, 5, 6], 0);
    refused(around.try_reshape::<shape![4, Seq, 3]>(), "`transpose`");
}

#[test]
fn an_empty_batch_keeps_the_width_of_its_rows() {
    // PyTorch's `torch.zeros(0, 2, 5, 5).flatten(1)` has the shape [0, 50].
    let x: Floats<shape![Batch, 2, Dyn, Dyn]> = Tensor::zeros_sized([0, 2, 5, 5], HERE);
    assert_eq!(x.reshape(to![Batch, Dyn]).shape(), [0, 50]);
    assert_eq!(x.reshape_as::<shape![Batch, 5, Dyn]>().shape(), [0, 5, 10]);
    refused(x.try_reshape::<shape![Batch, 7]>(), "50 != 7");
    refused(x.try_reshape::<shape![Batch, Dyn, 7]>(), "50 is not a multiple of 7");
    refused(Floats::<shape![Batch, 0]>::from_slice(&[], HERE), "any length would fit");
}
