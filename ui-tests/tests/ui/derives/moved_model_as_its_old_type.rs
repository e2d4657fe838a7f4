use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
struct Head<D: Device> {
    weight: Parameter<S2<784, 10>, f32, D>,
}

fn reassign(mut head: Head<Cpu>) {
    head = head.to_device(Cuda::<0>).unwrap();
}

fn reuse(head: Head<Cpu>) {
    let _gpu = head.into_device(Cuda::<0>);
    let _ = head.parameter_count();
}

fn main() {}
