//! The functions behind the layers that work on batches of signals and images.

use tch::Kind;

use super::Tensor;
use super::call::{OrPanic, apply, shape_error};
use super::make::dims;
use crate::device::Device;
use crate::dtype::Float;
use crate::error::Result;
use crate::shape::length::saturate;
use crate::shape::{Const, Dim, Dyn};
use crate::sys::{autograd::mark_written, number, unrounded};

impl<B: Dim, C: Dim, L: Dim, T: Float, D: Device> Tensor<(B, C, L), T, D> {
    #[track_caller]
    pub(crate) fn conv1d<O: Dim>(
        &self,
        weight: &Tensor<(O, Dyn, Dyn), T, D>,
        bias: Option<&Tensor<(O,), T, D>>,
        settings: [usize; 4],
    ) -> Tensor<(B, O, Dyn), T, D> {
        let [stride, padding, dilation, groups] = settings.map(saturate);
        let inputs = [&self.handle, &weight.handle, bias.map_or(&self.handle, |bias| &bias.handle)];
        apply("conv1d", &inputs[..2 + usize::from(bias.is_some())], || {
            let (x, weight, bias) = (self.as_tch(), weight.as_tch(), bias.map(Tensor::as_tch));
            Ok(x.f_conv1d(weight, bias, stride, padding, dilation, groups)?)
        })
        .or_panic()
    }
}

impl<B: Dim, C: Dim, H: Dim, W: Dim, T: Float, D: Device> Tensor<(B, C, H, W), T, D> {
    #[track_caller]
    pub(crate) fn conv2d<O: Dim>(
        &self,
        weight: &Tensor<(O, Dyn, Dyn, Dyn), T, D>,
        bias: Option<&Tensor<(O,), T, D>>,
        geometry: [[usize; 2]; 3],
        groups: usize,
    ) -> Tensor<(B, O, Dyn, Dyn), T, D> {
        let [stride, padding, dilation] = geometry.map(dims);
        let inputs = [&self.handle, &weight.handle, bias.map_or(&self.handle, |bias| &bias.handle)];
        apply("conv2d", &inputs[..2 + usize::from(bias.is_some())], || {
            let (x, weight, bias) = (self.as_tch(), weight.as_tch(), bias.map(Tensor::as_tch));
            Ok(x.f_conv2d(weight, bias, &*stride, &*padding, &*dilation, saturate(groups))?)
        })
        .or_panic()
    }

    /// With an `update`, which is the momentum and the count of batches, uses the batch's own
    /// statistics and adds them to `mean` and `variance`.
    #[track_caller]
    pub(crate) fn batch_norm<P: Float>(
        &self,
        [weight, bias]: [&Tensor<(C,), P, D>; 2],
        [mean, variance]: [&Tensor<(C,), P, D>; 2],
        update: Option<(f64, &Tensor<(), i64, D>)>,
        epsilon: f64,
    ) -> Self {
        let inputs = [&self.handle, &weight.handle, &bias.handle, &mean.handle, &variance.handle];
        apply("batch_norm", &inputs, || {
            let [x, weight, bias, mean, variance] = inputs.map(|input| &input.tch);
            let normalise = |mean: &tch::Tensor, variance: &tch::Tensor, training, momentum| {
                let [weight, bias] = [weight, bias].map(|one| one.f_to_kind(mean.f_kind()?));
                let (weight, bias) = (Some(&weight?), Some(&bias?));
                x.f_batch_norm(
                    weight,
                    bias,
                    Some(mean),
                    Some(variance),
                    training,
                    momentum,
                    epsilon,
                    true,
                )
            };
            let Some((momentum, batches)) = update else {
                return Ok(normalise(mean, variance, false, 0.0)?);
            };
            if x.numel() as i64 == self.handle.length(1)? {
                let message = "training needs more than one value for each channel: \
                               give a larger batch, or call `eval()`";
                return Err(shape_error(message.into()));
            }
            // Only an evaluation's backward pass reads the statistics. So this one gets aliases in at least `f32`,
            // which later writes do not outdate, and the originals are marked as written.
            let [wide_mean, wide_variance] = [mean, variance].map(|one| -> Result<_> {
                let kind = if one.f_kind()? == Kind::Double { Kind::Double } else { Kind::Float };
                Ok(unrounded::recall(one)?.f_data()?.f_to_kind(kind)?)
            });
            let aliases = [wide_mean?, wide_variance?];
            let output = normalise(&aliases[0], &aliases[1], true, momentum)?;
            for (original, alias) in [mean, variance].into_iter().zip(&aliases) {
                if original.f_kind()? != alias.f_kind()? {
                    original.f_data()?.f_copy_(alias)?;
                    unrounded::remember(original, alias)?;
                }
                mark_written(original)?;
            }
            drop(number::add_in_place(batches.as_tch(), 1.into())?);
            Ok(output)
        })
        .or_panic()
    }

    #[track_caller]
    pub(crate) fn max_pool2d(&self, geometry: [[usize; 2]; 3]) -> Tensor<(B, C, Dyn, Dyn), T, D> {
        let [kernel, stride, padding] = geometry.map(dims);
        self.unary("max_pool2d", |x| x.f_max_pool2d(&*kernel, &*stride, &*padding, [1, 1], false))
    }

    #[track_caller]
    pub(crate) fn adaptive_avg_pool2d<const Y: usize, const X: usize>(
        &self,
    ) -> Tensor<(B, C, Const<Y>, Const<X>), T, D> {
        self.unary("adaptive_avg_pool2d", |x| x.f_adaptive_avg_pool2d(&*dims([Y, X])))
    }
}
