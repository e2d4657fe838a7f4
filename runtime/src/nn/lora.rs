//! A linear layer that can take a low-rank adapter.

use super::{Dropout, LinearOf};
use crate::error::{Error, ErrorKind, Result};
use crate::{AnyDevice, Const, Cpu, Device, Dim, Dyn, Float, LastAxis, Parameter, Tensor};
use crate::{Parameters, Replicate, ToDevice};

/// A [`Linear`](super::Linear) layer that can take a LoRA adapter, with peft's keys and arithmetic.
pub type LoraLinear<const I: usize, const O: usize, D = AnyDevice, T = f32> =
    LoraLinearOf<Const<I>, Const<O>, D, T>;

/// A [`LoraLinear`] from the axis `I` to the axis `O`. Without an adapter it is its `base`, with that one's keys.
///
/// ```
/// use typetorch::nn::{Linear, LoraLinear};
/// use typetorch::prelude::*;
///
/// let mut model: [LoraLinear<64, 64, Cpu>; 2] = [Linear::new(Cpu).into(), Linear::new(Cpu).into()];
/// model.freeze("")?;
/// model.visit_modules(|_, layer: &mut LoraLinear<64, 64, Cpu>| layer.add_adapter(4, 8.0, 0.0))?;
/// assert_eq!(model.part("**.lora_*")?.named_parameters()[0].0, "0.lora_A.weight");
/// assert_eq!(model.trainable_count(), 1024);
/// # Ok::<(), typetorch::Error>(())
/// ```
#[derive(Debug, ToDevice, Replicate, Parameters)]
#[doc(alias("peft", "LoRA"))]
pub struct LoraLinearOf<I: Dim, O: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// The layer that an adapter adds to.
    #[typetorch(flatten)]
    pub base: LinearOf<I, O, D, T>,
    #[typetorch(flatten)]
    adapter: Option<Adapter<I, O, D>>,
}

/// It is in `f32` whatever the base is.
#[derive(Debug, ToDevice, Parameters)]
struct Adapter<I: Dim, O: Dim, D: Device> {
    #[typetorch(rename = "lora_A")]
    down: LinearOf<I, Dyn, D>,
    #[typetorch(rename = "lora_B")]
    up: LinearOf<Dyn, O, D>,
    lora_dropout: Dropout,
    scale: f64,
}

impl<I: Dim, O: Dim, D: Device, T: Float> From<LinearOf<I, O, D, T>> for LoraLinearOf<I, O, D, T> {
    fn from(base: LinearOf<I, O, D, T>) -> Self {
        Self { base, adapter: None }
    }
}

impl<I: Dim, O: Dim, D: Device, T: Float> LoraLinearOf<I, O, D, T> {
    /// Adds an adapter of this `rank`, whose result is scaled by `alpha / rank` and starts at 0. Its input
    /// has this `dropout`. It is drawn on the CPU, so one seed gives one adapter on any device.
    pub fn add_adapter(&mut self, rank: usize, alpha: f64, dropout: f64) -> Result<()> {
        let (weight, refuse) =
            (&self.base.weight, |text| Err(Error::new(ErrorKind::Invalid, text)));
        let [outputs, inputs] = weight.shape()[..] else { unreachable!("it is a matrix") };
        if self.adapter.is_some() {
            return refuse("the layer has an adapter already: `merge` that first".into());
        } else if !(1..=inputs.max(outputs)).contains(&rank) {
            return refuse(format!(
                "the rank must be from 1 to {}, not {rank}",
                inputs.max(outputs)
            ));
        } else if !alpha.is_finite() || !(0.0..=1.0).contains(&dropout) {
            return refuse(format!(
                "expected a finite alpha and a dropout from 0 to 1, found {alpha} and {dropout}"
            ));
        }
        let down = LinearOf::<I, Dyn, _>::without_bias_sized(inputs, rank, Cpu);
        let up = Parameter::new(Tensor::try_zeros([outputs, rank], weight.device())?);
        self.adapter = Some(Adapter {
            down: down.into_device(weight.device())?,
            up: LinearOf { weight: up, bias: None },
            lora_dropout: Dropout::new(dropout),
            scale: alpha / rank as f64,
        });
        Ok(())
    }

    /// Adds the adapter, if there is one, to the base's weight, and removes it.
    #[doc(alias("merge_and_unload"))]
    pub fn merge(&mut self) -> Result<()> {
        let Some(Adapter { down, up, scale, .. }) = &self.adapter else { return Ok(()) };
        // In a sharded model, the three may be on different devices.
        let device = self.base.weight.device().to_any();
        let [up, down] =
            [up.weight.detach().erase(), down.weight.detach().erase()].map(|x| x.value_on(device));
        let change = up?.try_matmul(&down?)? * *scale;
        self.base.weight.map_parameters(|_, weight| (weight + &change).cast_like(weight))?;
        self.adapter = None;
        Ok(())
    }

    /// Maps the last axis of `x`.
    #[track_caller]
    pub fn forward<S: LastAxis<I>>(&self, x: &Tensor<S, T, D>) -> Tensor<S::WithLast<O>, T, D> {
        let result = self.base.forward(x);
        let Some(Adapter { down, up, lora_dropout, scale }) = &self.adapter else { return result };
        let narrow = down.forward(&lora_dropout.forward(&x.cast())) * *scale;
        let sum = result.erase() + up.forward(&narrow).erase();
        Tensor::assume(sum.cast_like(&result).into_tch(), result.device().to_any())
    }
}
