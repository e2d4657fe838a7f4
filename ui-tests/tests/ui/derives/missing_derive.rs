use typetorch::prelude::*;

#[derive(ToDevice)]
struct Head(Parameter);

fn replicate(head: &Head) {
    let _ = head.replicate((Cpu, Cpu));
}

fn name(head: &Head) {
    let _ = head.named_parameters();
}

fn main() {}
