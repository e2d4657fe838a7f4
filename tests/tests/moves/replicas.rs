//! Copies are independent of their source and of each other.

use typetorch::ErrorKind;
use typetorch::prelude::*;
use typetorch_tests::devices;

use crate::models::{Head, is_one_parameter, nudge, values, vector};

#[test]
fn replicas_are_independent_also_on_one_device() {
    let head = Head::new(Cpu);
    let before = values(head.weight.as_tch());
    let replicas = head.replicate([devices(), devices()].concat()).unwrap();
    for (index, replica) in replicas.iter().enumerate() {
        assert_eq!(values(replica.weight.as_tch()), before);
        assert!(replica.weight.grad().is_none());
        assert_eq!(replica.devices(), [devices()[index % devices().len()]]);
        nudge(replica.weight.as_tch(), 1.0);
        replica.backward();
    }
    assert_eq!(values(head.weight.as_tch()), before);
    assert!(head.weight.grad().is_none());
}

#[test]
fn a_tuple_of_eight_devices_gives_eight_types_with_their_own_ties() {
    let weight = vector(Cpu);
    let devices =
        (Cpu, CpuN::<1>, CpuN::<2>, CpuN::<3>, CpuN::<4>, CpuN::<5>, AnyDevice::Cpu(6), CpuN::<7>);
    let (first, .., last) = (weight.tied(), weight).replicate(devices).unwrap();
    let _: &Parameter<S1<3>, f32, CpuN<7>> = &last.0;
    assert!(is_one_parameter(last.0.as_tch(), last.1.as_tch()));
    assert!(!is_one_parameter(first.0.as_tch(), last.0.as_tch()));
}

#[test]
fn a_pinned_field_is_copied_where_it_is() {
    #[derive(ToDevice, Replicate)]
    struct Offloaded<D: Device>(Head<D>, Head<Cpu>);

    let model = Offloaded(Head::new(Cpu), Head::new(Cpu));
    let (replica,) = model.replicate((CpuN::<1>,)).unwrap();
    assert_eq!(replica.devices(), [AnyDevice::Cpu(1), AnyDevice::Cpu(0)]);
    nudge(replica.1.bias.as_tch(), 1.0);
    assert_ne!(values(replica.1.bias.as_tch()), values(model.1.bias.as_tch()));
}

#[test]
fn a_tuple_of_values_goes_pairwise_to_a_tuple_of_devices() {
    let (head, weight) = (Head::new(Cpu), vector(Cpu));
    let tied = (weight.tied(), weight.tied());
    let moved: (Head<CpuN<1>>, Parameter<_, _, CpuN<2>>) =
        (head, weight).to_devices((CpuN::<1>, CpuN::<2>)).unwrap();
    assert_eq!(moved.devices(), [AnyDevice::Cpu(1), AnyDevice::Cpu(2)]);
    assert_eq!(tied.to_devices((CpuN::<1>, CpuN::<2>)).unwrap_err().kind(), ErrorKind::Tie);
}
