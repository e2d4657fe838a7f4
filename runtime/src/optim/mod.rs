//! Optimizers whose state moves, saves and loads with the model.
//!
//! ```
//! use typetorch::nn::Linear;
//! use typetorch::optim::{AdamW, Group};
//! use typetorch::prelude::*;
//!
//! let mut model: Linear<4, 1, Cpu> = Linear::new(Cpu);
//! let mut optimizer =
//!     AdamW::builder(1e-2).group(Group::new("bias").weight_decay(0.0)).build(&model)?;
//!
//! let x: Tensor<S2<8, 4>, f32, Cpu> = Tensor::randn(Cpu);
//! model.forward(&x).mse_loss(&Tensor::<S2<8, 1>, f32, Cpu>::ones(Cpu)).backward();
//! optimizer.step(&mut model)?;
//!
//! let (mut model, mut optimizer) = (model, optimizer).into_device(CpuN::<1>)?;
//! optimizer.step(&mut model)?;
//! # Ok::<(), typetorch::Error>(())
//! ```

mod builder;
mod kernels;
mod pairing;
mod resume;
mod scaler;
mod schedule;
mod state;
mod update;
mod widened;

pub use builder::{Builder, Group};
pub use scaler::LossScaler;
pub(crate) use scaler::expect_room;
pub use schedule::Schedule;

use self::state::OptimizerState;
use crate::sys::fused::Method;
use crate::{AnyDevice, Parameters, Replicate, Result, ToDevice};

/// Updates a model's parameters from their gradients.
///
/// An optimizer has no handle on the model. It keeps its state by parameter path, so one type
/// serves every model, and `(model, optimizer)` is a value like any other. The [module](self) has an
/// example, and [`step`](Self::step) says how it fails.
pub trait Optimizer: Replicate + ToDevice<On<AnyDevice> = Self> + Parameters + Send {
    /// Updates each trainable parameter that has a gradient, once, in place. The gradients stay.
    ///
    /// A 16-bit parameter follows the run that it would have in `f32`.
    ///
    /// It is an error if no parameter has a gradient, if one's went to a copy of it, or if the state is
    /// on another device or for another model. The error names the parameter, and nothing has changed.
    fn step<M: Parameters + ?Sized>(&mut self, model: &mut M) -> Result<()>;

    /// The learning rate, before any [`Group`] scales it.
    fn learning_rate(&self) -> f64;

    /// Sets the learning rate, which checkpoints keep. A step refuses one that is negative or not
    /// finite.
    #[doc(alias("set_lr"))]
    fn set_learning_rate(&mut self, rate: f64);
}

macro_rules! optimizers {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, ToDevice, Replicate, Parameters)]
        pub struct $name {
            #[typetorch(flatten)]
            state: OptimizerState,
        }

        impl $name {
            /// An optimizer for `model` with PyTorch's default settings.
            pub fn new<M: Parameters + ?Sized>(model: &M, learning_rate: f64) -> Result<Self> {
                Self::builder(learning_rate).build(model)
            }

            /// Starts from PyTorch's default settings.
            pub fn builder(learning_rate: f64) -> Builder<Self> {
                Builder::new(Method::$name, learning_rate, |state| Self { state })
            }

            /// Gives each parameter's state the device that the parameter has, as after
            /// a move of the model alone, or one that left some parameters pinned.
            pub fn follow<M: Parameters + ?Sized>(&mut self, model: &M) -> Result<()> {
                self.state.follow(model)
            }
        }

        impl Optimizer for $name {
            fn step<M: Parameters + ?Sized>(&mut self, model: &mut M) -> Result<()> {
                self.state.step(model)
            }

            fn learning_rate(&self) -> f64 {
                self.state.lr.get()
            }

            fn set_learning_rate(&mut self, rate: f64) {
                self.state.lr.set(rate).expect("it is a number on the host");
            }
        }
    )*};
}

optimizers! {
    /// Stochastic gradient descent, with momentum if that is set.
    Sgd;
    /// Adam. Its weight decay is added to the gradient.
    Adam;
    /// Adam with weight decay that acts on the parameter directly.
    AdamW;
}
