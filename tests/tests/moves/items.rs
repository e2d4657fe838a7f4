//! Every form of struct and enum derives.

use std::fmt::Debug;
use std::marker::PhantomData;

use typetorch::prelude::*;

use crate::models::{Head, Vector, names, values, vector};

const ONE: Option<AnyDevice> = Some(AnyDevice::Cpu(1));

#[test]
fn tuple_unit_and_empty_items_derive() {
    #[derive(ToDevice, Replicate, Parameters)]
    struct Pair<D: Device>(Vector<D>, f64, Vector<D>);
    #[derive(Debug, PartialEq, ToDevice, Replicate, Parameters)]
    struct Relu;
    #[derive(ToDevice, Replicate, Parameters)]
    enum Never {}

    let pair: Pair<CpuN<1>> = Pair(vector(Cpu), 0.5, vector(Cpu)).to_device(CpuN::<1>).unwrap();
    assert_eq!((names(&pair), pair.1), (vec!["0".into(), "2".into()], 0.5));
    assert_eq!(Relu.to_device(CpuN::<1>).unwrap(), Relu);
    assert!(None::<Never>.to_device(CpuN::<1>).unwrap().is_none());
}

#[test]
fn an_enum_moves_keeps_its_variant_and_lists_its_parameters() {
    #[derive(ToDevice, Replicate, Parameters)]
    enum Activation<D: Device> {
        Relu,
        Prelu(Vector<D>),
        Affine { scale: Vector<D>, shift: Vector<D> },
    }

    let all = [
        Activation::Relu,
        Activation::Prelu(vector(Cpu)),
        Activation::Affine { scale: vector(Cpu), shift: vector(Cpu) },
    ];
    let moved: [Activation<CpuN<1>>; 3] = all.to_device(CpuN::<1>).unwrap();
    assert!(matches!(moved, [Activation::Relu, Activation::Prelu(_), Activation::Affine { .. }]));
    assert_eq!(names(&moved), ["1.0", "2.scale", "2.shift"]);
    assert_eq!(moved.device().unwrap(), ONE);
}

#[test]
fn const_and_lifetime_parameters_defaults_and_where_clauses_derive() {
    #[derive(ToDevice, Replicate, Parameters)]
    struct Layer<'a, 'b: 'a, const N: usize, B, D = Cpu, T = f32, const BIAS: bool = true>
    where
        B: Dim,
        D: Device + Debug + Copy,
        T: Float,
    {
        name: &'a &'b str,
        weight: Parameter<shape![B, { N }], T, D>,
    }

    let layer = Layer::<2, Const<3>> { name: &"fc", weight: Parameter::new(Tensor::ones(Cpu)) };
    let moved: Layer<2, Const<3>, CpuN<1>, f64> =
        layer.to_device(CpuN::<1>).unwrap().to_dtype().unwrap();
    assert_eq!((*moved.name, moved.weight.to_vec()), ("fc", vec![1.0; 6]));
}

#[test]
fn a_wrapper_changes_its_inner_type_with_the_move() {
    #[derive(ToDevice, Replicate, Parameters)]
    struct Residual<F> {
        inner: F,
    }

    let model = Residual { inner: Residual { inner: vec![Head::new(Cpu)] } };
    let moved: Residual<Residual<Vec<Head<CpuN<1>>>>> = model.to_device(CpuN::<1>).unwrap();
    let cast: Residual<Residual<Vec<Head<CpuN<1>, f16>>>> = moved.to_dtype().unwrap();
    assert_eq!(names(&cast), ["inner.inner.0.weight", "inner.inner.0.bias"]);
}

#[test]
fn a_struct_with_a_bound_works_as_a_field_and_with_convert() {
    trait Layer {}
    impl<D: Device> Layer for Head<D> {}
    #[derive(ToDevice, Replicate, Parameters)]
    struct Residual<F: Layer>(F);
    #[derive(ToDevice, Replicate, Parameters)]
    struct Net<D: Device>(Residual<Head<D>>);

    let net = Net(Residual(Head::new(Cpu)));
    assert_eq!(net.to_device(CpuN::<1>).unwrap().device().unwrap(), ONE);
    let converted: Residual<Head<CpuN<1>>> = net.0.convert().unwrap();
    assert_eq!(converted.device().unwrap(), ONE);
    let replaced: Residual<Head<CpuN<2>>> = converted.replace_device(CpuN::<1>, CpuN::<2>).unwrap();
    let listed: Vec<Residual<Head<Cpu>>> = typetorch::convert(&vec![replaced]).unwrap();
    assert_eq!(values(listed[0].0.weight.as_tch()), values(net.0.0.weight.as_tch()));
}

#[test]
fn recursive_and_mutually_recursive_types_derive() {
    #[derive(ToDevice, Replicate, Parameters)]
    struct Node<D: Device> {
        value: Vector<D>,
        left: Option<Box<Self>>,
        children: Vec<Self>,
        forest: Option<Forest<D>>,
    }
    #[derive(ToDevice, Replicate, Parameters)]
    struct Forest<D: Device>(Vec<Node<D>>);

    let leaf = || Node { value: vector(Cpu), left: None, children: vec![], forest: None };
    let tree = Node {
        left: Some(Box::new(leaf())),
        children: vec![leaf()],
        forest: Some(Forest(vec![leaf()])),
        ..leaf()
    };
    let moved = tree.to_device(CpuN::<1>).unwrap();
    assert_eq!(names(&moved), ["value", "left.value", "children.0.value", "forest.0.0.value"]);
    assert_eq!(moved.device().unwrap(), ONE);
}

#[test]
fn parameters_that_hold_no_tensor_keep_their_type() {
    struct Training;
    trait Config {
        type Shape: Shape;
    }
    impl Config for Training {
        type Shape = S1<3>;
    }
    #[derive(ToDevice, Replicate, Parameters)]
    struct Model<C: Config, Marker, F, D: Device> {
        weight: Parameter<C::Shape, f32, D>,
        marker: PhantomData<Marker>,
        #[typetorch(skip)]
        on: PhantomData<D>,
        #[typetorch(skip)]
        schedule: F,
    }
    #[derive(ToDevice, Replicate, Parameters)]
    struct Outer<#[typetorch(fixed)] C: Config, D: Device>(Model<C, Training, fn(f64) -> f64, D>);

    let model = Model {
        weight: vector(Cpu),
        marker: PhantomData,
        on: PhantomData,
        schedule: f64::sqrt as _,
    };
    let moved: Outer<Training, CpuN<1>> = Outer(model).to_device(CpuN::<1>).unwrap();
    assert_eq!(((moved.0.schedule)(4.0), moved.device().unwrap()), (2.0, ONE));
}

#[test]
fn a_bound_under_another_name_is_marked() {
    use typetorch::{Device as Place, Float as Real};
    #[derive(ToDevice, Replicate)]
    struct Model<#[typetorch(device)] D: Place, #[typetorch(float)] T: Real>(Vector<D, T>);

    let moved: Model<CpuN<1>, f64> =
        Model(vector(Cpu)).to_device(CpuN::<1>).unwrap().to_dtype().unwrap();
    assert_eq!((moved.device().unwrap(), moved.0.as_tch().kind()), (ONE, tch::Kind::Double));
}

#[test]
fn any_field_name_private_types_and_cfg_fields_derive() {
    #[derive(ToDevice, Parameters)]
    struct Private<D: Device>(Vector<D>);
    #[derive(ToDevice, Replicate, Parameters)]
    pub struct Public<D: Device> {
        r#type: Vector<D>,
        __at: Vector<D>,
        größe: Vector<D>,
        #[cfg(any())]
        absent: NoSuchType,
        #[cfg_attr(all(), typetorch(rename = "ln.weight"))]
        norm: Vector<D>,
        #[typetorch(flatten)]
        hidden: Private<D>,
    }

    let v = || vector(Cpu);
    let model = Public { r#type: v(), __at: v(), größe: v(), norm: v(), hidden: Private(v()) };
    assert_eq!(
        names(&model.to_device(CpuN::<1>).unwrap()),
        ["type", "__at", "größe", "ln.weight", "0"]
    );
}

#[test]
fn an_item_from_a_macro_derives() {
    macro_rules! layer {
        ($name:ident<$d:ident: $bound:path, $f:ident> { $($field:ident: $ty:ty),* }) => {
            #[derive(ToDevice, Replicate, Parameters)]
            struct $name<$d: $bound, $f> { $($field: $ty,)* extra: Vector<$d> }
        };
    }
    layer!(Made<D: Device, F> { device: D, inner: F, weight: Vector<D> });

    let made = Made { device: Cpu, inner: vector(Cpu), weight: vector(Cpu), extra: vector(Cpu) };
    let moved: Made<AnyDevice, Vector<AnyDevice>> = made.to_device(AnyDevice::Cpu(1)).unwrap();
    assert_eq!((Some(moved.device), moved.device().unwrap()), (ONE, ONE));
    assert_eq!(names(&moved), ["inner", "weight", "extra"]);
}

#[test]
fn each_of_to_device_and_parameters_works_alone() {
    #[derive(ToDevice)]
    struct Moves<D: Device>(Vector<D>);
    #[derive(Parameters)]
    struct Named<D: Device>(Vector<D>, #[typetorch(skip)] std::fs::File);

    assert_eq!(Moves(vector(Cpu)).to_device(CpuN::<1>).unwrap().device().unwrap(), ONE);
    assert_eq!(Named(vector(Cpu), tempfile::tempfile().unwrap()).parameter_count(), 3);
}

#[test]
fn a_struct_with_very_many_fields_derives() {
    macro_rules! wide {
        ($($field:ident)*) => {{
            #[derive(ToDevice, Replicate, Parameters)]
            struct Wide<D: Device> { $($field: Vector<D>,)* #[typetorch(skip)] rate: f64, device: D }
            (Wide { $($field: vector(Cpu),)* rate: 0.5, device: Cpu }, [$(stringify!($field)),*])
        }};
    }
    let (wide, fields) = wide!(a b c d e f g h i j k l m n o p q r s t u v w x y z aa bb cc dd);
    let moved = wide.to_device(CpuN::<1>).unwrap();
    assert_eq!(
        (names(&moved), moved.rate, moved.device),
        (fields.map(String::from).into(), 0.5, CpuN::<1>)
    );
    assert_eq!((moved.device().unwrap(), moved.dd.to_vec()), (ONE, wide.dd.to_vec()));
}
