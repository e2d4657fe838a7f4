use typetorch::prelude::*;

#[derive(Clone)]
struct Progress;

#[derive(ToDevice, Parameters)]
struct Run {
    #[typetorch(stored)]
    progress: Progress,
}

#[derive(Parameters)]
struct Both(#[typetorch(stored, skip)] u32);

fn main() {}
