//! Forward passes that are generic over device, dtype and batch, with no where-clause.

use typetorch::prelude::*;

struct Head<D: Device, T: Float = f32> {
    weight: Parameter<S2<784, 10>, T, D>,
    bias: Parameter<S1<10>, T, D>,
}

impl<D: Device, T: Float> Head<D, T> {
    fn new(device: D) -> Self {
        Self {
            weight: Parameter::new(Tensor::full(0.5, device)),
            bias: Parameter::new(Tensor::ones(device)),
        }
    }

    fn forward<B: Dim>(&self, x: &Tensor<shape![B, 784], T, D>) -> Tensor<shape![B, 10], T, D> {
        x.matmul(&self.weight) + &self.bias
    }
}

#[test]
fn one_forward_pass_serves_every_kind_of_batch_dtype_and_device() {
    let fixed: Tensor<S2<2, 10>, f32, Cpu> = Head::new(Cpu).forward(&Tensor::ones(Cpu));
    assert_eq!(fixed.to_array(), [[393.0; 10]; 2]);

    let x: Tensor<shape![Batch, 784], f64, _> = Tensor::ones_sized([3, 784], CpuN::<1>);
    assert_eq!(Head::new(CpuN::<1>).forward(&x).to_vec(), [393.0; 30]);

    let device = AnyDevice::Cpu(2);
    let x: Tensor<shape![Dyn, 784]> = Tensor::ones_sized([1, 784], device);
    let y = Head::new(device).forward(&x);
    assert_eq!((y.device(), y.cast::<i64>().to_vec()), (device, vec![393; 10]));
}

fn normalise<B: Dim, const N: usize, T: Float, D: Device>(
    x: &Tensor<shape![B, { N }], T, D>,
) -> Tensor<shape![B, { N }], T, D> {
    let centred = x - x.mean_keepdim(Last);
    &centred / (centred.square().mean_keepdim(Last) + 1e-12).sqrt()
}

fn any_shape<S: Shape, T: Float, D: Device>(x: &Tensor<S, T, D>) -> Tensor<S, T, D> {
    let mut y = (2.0 * x - 1).where_(&x.gt(0.0), -x) / x.abs().max();
    y += x * 0.5;
    y.masked_fill(&(x.lt(0) & !x.is_nan()), 0.0).clamp(0.0, 10.0).pow(2).sqrt()
}

#[test]
fn arithmetic_on_generic_axes_and_shapes_keeps_its_type() {
    let x = Tensor::from_array([[1.0_f32, 3.0], [-4.0, 2.0]], Cpu);
    assert_eq!(normalise(&x).to_array(), [[-1.0, 1.0], [-1.0, 1.0]]);
    assert_eq!(any_shape(&x).to_array(), [[0.75, 2.75], [0.0, 1.75]]);
    assert_eq!(any_shape(&x.erase()).cast::<f32>().to_vec(), [0.75, 2.75, 0.0, 1.75]);
}

struct Dense<const I: usize, const O: usize, D: Device>(Parameter<S2<O, I>, f32, D>);

impl<const I: usize, const O: usize, D: Device> Dense<I, O, D> {
    fn forward<S: EndsWith<Const<I>>>(
        &self,
        x: &Tensor<S, f32, D>,
    ) -> Tensor<S::WithLast<Const<O>>, f32, D> {
        x.linear(&self.0, None)
    }
}

#[test]
fn layers_chain_on_any_shape_that_ends_with_their_width() {
    fn chain<S: EndsWith<Const<2>>, D: Device>(x: &Tensor<S, f32, D>) -> Vec<f32> {
        let up = Dense::<2, 3072, D>(Parameter::new(Tensor::ones(x.device())));
        let down = Dense::<3072, 1, D>(Parameter::new(Tensor::ones(x.device())));
        down.forward(&up.forward(x).softmax(Last)).round().to_vec()
    }
    let x: Tensor<S3<2, 3, 2>, f32, Cpu> = Tensor::ones(Cpu);
    assert_eq!(chain(&x), [1.0; 6]);
    assert_eq!(chain(&x.erase_shape()), [1.0; 6]);
    assert_eq!(chain(&x.select(At::<0>, 0).select(At::<0>, 0)), [1.0]);
}

#[derive(Axis)]
struct Seq;

type Hidden<B, T, D> = Tensor<shape![B, Seq, 8], T, D>;

fn self_attention<B: Dim, T: Float, D: Device>(x: &Hidden<B, T, D>) -> Hidden<B, T, D> {
    let heads = x.reshape_as::<shape![B, Seq, 2, 4]>().transpose(Seq, At::<2>);
    let scores = heads.matmul(&heads.t()) / 2.0;
    let by_hand = scores.softmax(Last).matmul(&heads);
    let difference = (&by_hand - heads.attention(&heads, &heads)).abs().max();
    assert!(difference.cast::<f64>().item() < 1e-5);
    by_hand.permute((At::<0>, Seq, At::<1>, Last)).reshape_as()
}

#[test]
fn attention_is_written_once_for_every_batch_axis() {
    let x: Hidden<Batch, f32, Cpu> = Tensor::randn_sized([3, 5, 8], Cpu);
    let y = self_attention(&x).to_vec();
    assert_eq!(self_attention(&x.relabel::<shape![Dyn, Seq, 8]>()).to_vec(), y);
    assert_eq!(self_attention(&x.narrow_shape::<shape![3, Seq, 8]>().unwrap()).to_vec(), y);
}

#[test]
fn an_index_into_a_fixed_axis_is_checked_beside_a_generic_one() {
    fn last_word<B: Dim, D: Device>(x: &Tensor<shape![B, 50257], f32, D>) -> Tensor<(B,), f32, D> {
        x.select(Last, at!(50256))
    }
    let x = Tensor::<S1<50257>, f32, _>::arange(Cpu).unsqueeze(At::<0>);
    assert_eq!(last_word(&x).to_vec(), [50256.0]);
}
