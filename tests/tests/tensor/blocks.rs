//! The parts of today's models, written once for any axes.

use typetorch::nn::LinearOf;
use typetorch::prelude::*;

#[derive(Axis)]
struct Seq;
#[derive(Axis)]
struct Heads;
#[derive(Axis)]
struct Hidden;

fn counting<S: Shape>(sizes: &[usize]) -> Tensor<S, f32, Cpu> {
    let values = Vec::from_iter((0..sizes.iter().product()).map(|i: usize| i as f32));
    Tensor::from_slice_sized(sizes, &values, Cpu).unwrap()
}

#[test]
fn axes_split_and_merge_with_const_generics_and_generic_axes() {
    fn there_and_back<B: Dim, N: Axis, const W: usize, const H: usize, T: Float, D: Device>(
        x: &Tensor<shape![B, N, { W }], T, D>,
    ) -> [Vec<usize>; 5] {
        let by_length = x.reshape(to![B, N, Heads = H, Dyn]);
        let by_const = x.reshape(to![B, N, { H }, Dyn]);
        let by_number = x.reshape(to![B, N, Heads, 2]);
        let merged: Tensor<shape![B, N, { W }], T, D> = by_length.reshape(to![B, N, { W }]);
        assert!(merged.erase().equal(&x.erase()));
        let named = by_const.reshape(to![B, N, Hidden]);
        [by_length.shape(), by_const.shape(), by_number.shape(), merged.shape(), named.shape()]
    }
    fn named<const W: usize>(x: &Tensor<shape![Batch, Seq, { W }], f32, Cpu>) -> Vec<usize> {
        x.reshape(to![Batch, Seq, Heads, 3]).reshape(to![Batch, Seq, Hidden]).shape()
    }
    let expected = [&[2, 5, 4, 3][..], &[2, 5, 4, 3], &[2, 5, 6, 2], &[2, 5, 12], &[2, 5, 12]];
    assert_eq!(there_and_back::<Batch, Seq, 12, 4, _, _>(&counting(&[2, 5, 12])), expected);
    assert_eq!(there_and_back::<Const<2>, Seq, 12, 4, _, _>(&counting(&[2, 5, 12])), expected);
    assert_eq!(there_and_back::<Dyn, Seq, 12, 4, _, _>(&counting(&[2, 5, 12])), expected);
    assert_eq!(named::<1536>(&counting(&[1, 2, 1536])), [1, 2, 1536]);
}

#[test]
fn a_norm_and_a_residual_block_take_any_shape_that_ends_in_their_width() {
    fn block<W: Dim, S: EndsWith<W>, T: Float, D: Device>(x: &Tensor<S, T, D>) -> Tensor<S, T, D> {
        let device = x.device();
        let up: LinearOf<W, Hidden, D, T> = LinearOf::without_bias_sized(2, 3, device);
        let middle: LinearOf<Hidden, Hidden, D, T> = LinearOf::without_bias_sized(3, 3, device);
        let down: LinearOf<Hidden, W, D, T> = LinearOf::without_bias_sized(3, 2, device);
        no_grad(|| {
            [up.weight.erase(), middle.weight.erase(), down.weight.erase()].map(|w| w.fill_(1))
        });
        let scale = Tensor::<(W,), T, D>::ones_sized([2], device);

        let mut y = &scale * (x.mean_keepdim(Last) * x) * &scale * x.mean_keepdim(Last);
        y += down.forward(&up.forward(x));
        let deep = down.forward(&middle.forward(&up.forward(x)));
        deep + (x + down.forward(&up.forward(x))) + y
    }
    // For [0, 1]: y is [0, 0.25] + 3, the deep path gives 9, and the residual one [3, 4].
    let expected = [15.0, 16.25];
    assert_eq!(block::<Const<2>, S1<2>, _, _>(&counting(&[2])).to_vec(), expected);
    assert_eq!(block::<Const<2>, (Batch, Dyn), _, _>(&counting(&[1, 2])).to_vec(), expected);
    assert_eq!(block::<Seq, (Batch, One, Seq), _, _>(&counting(&[1, 1, 2])).to_vec(), expected);
    assert_eq!(block::<Const<2>, AnyShape, _, _>(&counting(&[1, 2])).to_vec(), expected);
}

#[test]
fn a_generic_float_keeps_its_dtype_beside_masks_and_integers() {
    fn masked_mean<T: Float>(x: &Tensor<S1<3>, T, Cpu>) -> Tensor<(), T, Cpu> {
        let (mask, counts) = (x.gt(0), Tensor::from_array([5_i64, 1, 2], Cpu));
        (&counts * x * &mask).sum() / (&mask * &counts).sum()
    }
    let x = Tensor::from_array([-1.0_f32, 1.0, 4.0], Cpu);
    assert_eq!(masked_mean(&x.cast::<bf16>()).item(), bf16::from_f32(3.0));
    assert_eq!(masked_mean(&x.cast::<f64>().erase_dtype()).dtype(), tch::Kind::Double);
}

#[test]
fn a_shape_has_up_to_eight_typed_axes() {
    let x: Tensor<S8<1, 2, 1, 2, 1, 2, 2, 3>, f32, Cpu> = counting(&[1, 2, 1, 2, 1, 2, 2, 3]);
    let product: Tensor<S7<1, 2, 1, 2, 1, 2, 2>, f32, Cpu> = x.matmul(&x.t()).sum_dim(At::<7>);
    assert_eq!(product.to_array()[0][0][0][0][0][0], [19.0, 64.0]);
    assert_eq!((&x + &x).reshape(to![48]).reshape(to![Batch, 1, 1, 2, 2, 2, 2, 3]).shape()[0], 1);
    let (shard, _) = x.transpose(At::<0>, At::<1>).scatter((Cpu, CpuN::<1>)).unwrap();
    assert_eq!(shard.shape(), [1, 1, 1, 2, 1, 2, 2, 3]);
    assert_eq!(x.unsqueeze(Last).narrow_shape::<AnyShape>().unwrap().dim(), 9);
}

#[test]
fn what_a_device_lacks_still_compiles_where_the_device_is_not_written_out() {
    fn wide<D: Device>(device: D) -> bool {
        Tensor::<S1<1>, f64, D>::try_zeros([1], device).is_ok()
    }
    let product = with_device!(Cpu, |device| {
        let ones = Tensor::<S2<2, 2>, i64, _>::ones(device);
        ones.matmul(&ones).cast::<f64>().sum().item()
    });
    assert_eq!((wide(Cpu), wide(Mps), product), (true, false, 8.0));
    let () = Tensor::<(), f32, _>::zeros(Cpu).replicate(()).unwrap();
}
