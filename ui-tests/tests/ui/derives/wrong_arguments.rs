use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
struct Head<D: Device> {
    weight: Parameter<S2<784, 10>, f32, D>,
}

fn not_a_device(head: &Head<Cpu>) {
    let _ = head.to_device(tch::Device::Cpu);
}

fn not_a_list(head: &Head<Cpu>) {
    let _ = head.replicate(Cuda::<0>);
}

fn not_a_float(head: &Head<Cpu>) {
    let _ = head.to_dtype::<i64>();
}

fn too_few(pair: &(Head<Cpu>, Head<Cpu>)) {
    let _ = pair.to_devices((Cuda::<0>,));
}

fn main() {}
