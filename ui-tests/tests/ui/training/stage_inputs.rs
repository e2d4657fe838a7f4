use typetorch::{nn::Linear, prelude::*};

fn main() {
    let stage = Stage::new(Linear::<4, 4, Cpu>::new(Cpu));
    let (x, name) = (Tensor::<S1<4>, f32, _>::ones(Cpu), String::new());
    let _ = stage.run(name, |_, _| ());
    let _ = stage.forward(&x);
}
