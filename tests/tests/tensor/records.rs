//! Axes with a const length, from an enum, and with fields.

use typetorch::prelude::*;

#[derive(Axis)]
struct Height<const N: usize>;

#[derive(Axis, Clone, Copy)]
enum Suit {
    Clubs,
    Hearts,
    Spades,
}

#[derive(Axis, Clone, Copy, Debug, PartialEq)]
struct Rgb<T = f32> {
    red: T,
    green: T,
    blue: T,
}

#[derive(Axis, Debug, PartialEq)]
struct Pixel {
    r#type: f32,
    colour: Rgb,
    position: [f32; 2],
    corners: [[f32; 2]; 2],
}

#[derive(Axis)]
struct Mixed(f32, i64);

#[test]
fn a_named_axis_can_have_a_const_length() {
    fn tops<const N: usize>(x: &Tensor<(Batch, Height<N>), i64, Cpu>) -> Vec<i64> {
        x.max_dim(Height::<N>).to_vec()
    }
    let x: Tensor<(Batch, Height<3>), i64, Cpu> =
        Tensor::from_slice(&[1, 5, 2, 9, 0, 3], Cpu).unwrap();
    assert_eq!(
        (tops(&x), Tensor::<(Height<7>,), f32, _>::zeros(Cpu).shape()),
        (vec![5, 9], vec![7])
    );
}

#[test]
fn an_enum_is_an_axis_and_its_variants_are_indices() {
    let counts: Tensor<(Suit,), i64, Cpu> = Tensor::arange(Cpu);
    let of = |suit| counts.select(axis::<Suit>(), suit).item();
    assert_eq!([Suit::Clubs, Suit::Hearts, Suit::Spades].map(of), [0, 1, 2]);
}

#[test]
fn records_go_to_tensors_and_back_and_their_fields_are_views() {
    let pixel = |n: f32| Pixel {
        r#type: n,
        colour: Rgb { red: n + 1.0, green: n + 2.0, blue: n + 3.0 },
        position: [n + 4.0, n + 5.0],
        corners: [[n + 6.0, n + 7.0], [n + 8.0, n + 9.0]],
    };
    let pixels = vec![pixel(0.0), pixel(10.0)];
    let x = Tensor::<(Batch, Pixel), f32, _>::from_nested(&pixels, Cpu).unwrap();
    assert_eq!(x.to_vec(), Vec::from_iter((0..20_u8).map(f32::from)));
    assert_eq!(x.to_nested::<Vec<Pixel>>().unwrap(), pixels);
    assert!(x.to_nested::<Vec<Rgb>>().is_err());

    let colours: Tensor<(Batch, Rgb), f32, Cpu> = x.field(field!(Pixel.colour));
    let greens: Tensor<(Batch,), f32, Cpu> = colours.field(field!(Rgb.green));
    let positions: Tensor<shape![Batch, 2], f32, Cpu> = x.field(field!(Pixel.position));
    assert_eq!(
        (greens.to_vec(), positions.to_vec()),
        (vec![2.0, 12.0], vec![4.0, 5.0, 14.0, 15.0])
    );
    assert_eq!(x.field(field!(Pixel.r#type)).to_vec(), [0.0, 10.0]);
    assert_eq!(x.field(field!(Pixel.corners)).shape(), [2, 4]);

    let bytes: Tensor<(Rgb<u8>,), u8, Cpu> =
        Tensor::from_array(Rgb { red: 1_u8, green: 2, blue: 3 }, Cpu);
    assert_eq!(bytes.field(field!(Rgb<u8>.blue)).item(), 3);
    assert_eq!(Tensor::<(Mixed,), f32, _>::arange(Cpu).field(field!(Mixed.1)).item(), 1.0);
}
