//! Answers requests on several threads from one copy of a model's weights.

use std::{cell::RefCell, thread};

use anyhow::Result;
use typetorch::prelude::*;

const WIDTH: usize = 256;
const THREADS: usize = 4;

type State<D> = Tensor<S2<1, WIDTH>, f32, D>;

/// A recurrent cell that remembers a request's history, as a KV cache does.
#[derive(ToDevice)]
struct Cell<D: Device> {
    weight: Parameter<S2<WIDTH, WIDTH>, f32, D>,
    history: RefCell<Vec<State<D>>>,
}

impl<D: Device> Cell<D> {
    fn step(&self, input: &State<D>) {
        let mut history = self.history.borrow_mut();
        let state = (history.last().unwrap_or(input).matmul(&self.weight) + input).tanh();
        history.push(state);
    }
}

fn answer<D: Device>(shared: &Shared<Cell<D>>, device: D, length: usize) -> Result<String> {
    // Each request starts from the shared state, so from an empty history.
    let cell = shared.instance()?;
    for _ in 0..length {
        cell.step(&Tensor::randn(device));
    }
    let (remembered, address) = (cell.history.borrow().len(), cell.weight.as_tch().data_ptr());
    Ok(format!("a request of {length} steps remembered {remembered}, with weights at {address:?}"))
}

fn serve<D: Device + 'static>(device: D) -> Result<()> {
    let cell = Cell { weight: Parameter::new(Tensor::randn(device)), history: RefCell::default() };
    for (device, bytes) in cell.bytes_per_device()? {
        println!("{THREADS} threads share {} KiB of weights on {device}", bytes / 1024);
    }
    let shared = &Shared::new(cell)?;
    thread::scope(|scope| {
        let request = |number| scope.spawn(move || answer(shared, device, 10 * number));
        for worker in Vec::from_iter((1..=THREADS).map(request)) {
            println!("{}", worker.join().expect("a worker panicked")?);
        }
        Ok(())
    })
}

fn main() -> Result<()> {
    with_device!(select_device(), |device| serve(device))
}
