//! Clipping gradients.

use rustc_hash::FxHashMap;
use tch::Kind;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::{autograd, note::Note, number};
use crate::tree::TensorEntry;

/// What PyTorch adds to the norm before dividing by it.
const EPSILON: f64 = 1e-6;

impl Error {
    /// For a [`NonFinite`](ErrorKind::NonFinite) gradient, its norm: NaN or infinity.
    pub fn gradient_norm(&self) -> Option<f64> {
        self.data().copied()
    }
}

pub(super) fn clip_norm(parameters: &[TensorEntry], max_norm: f64) -> Result<f64> {
    if max_norm.is_nan() || max_norm <= 0.0 {
        let message = format!("the largest gradient norm must be above 0, not {max_norm}");
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let mut gradients = Vec::with_capacity(parameters.len());
    for row in parameters {
        let meta = row.meta()?;
        meta.note().map_or(Ok(()), Note::expect_shown).map_err(|error| error.at(&row.path))?;
        gradients.extend(autograd::gradient(&row.tensor, &meta)?.map(|gradient| (row, gradient)));
    }
    if gradients.is_empty() {
        let message = "no parameter has a gradient to clip: call `backward` first";
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    autograd::recording(false, || {
        let total = total_norm(gradients.iter().map(|(_, gradient)| gradient))?;
        if !total.is_finite() {
            let message =
                format!("the gradient's norm is {total}: clear the gradients and skip this step");
            let error = Error::new(ErrorKind::NonFinite, message).with_data(total);
            let broken = |gradient| !total_norm([gradient]).is_ok_and(f64::is_finite);
            let culprit = gradients.iter().find(|(_, gradient)| broken(gradient));
            return Err(error.at(culprit.map_or("", |(row, _)| &row.path)));
        }
        let scale = max_norm / (total + EPSILON);
        if scale < 1.0 {
            let scale = tch::Tensor::from(scale);
            for (row, gradient) in &mut gradients {
                if gradient.f_mul_(&scale)?.is_sparse() {
                    autograd::set_gradient(&row.tensor, Some(gradient))?;
                }
            }
        }
        Ok(total)
    })
}

/// The 2-norm of all elements. It waits once for each device and dtype, not for each tensor.
fn total_norm<'a>(gradients: impl IntoIterator<Item = &'a tch::Tensor>) -> Result<f64> {
    let mut norms = FxHashMap::<_, Vec<_>>::default();
    for gradient in gradients {
        let values = gradient.is_sparse().then(|| gradient.f_coalesce()?.f_values()).transpose()?;
        let gradient = values.as_ref().unwrap_or(gradient);
        let kind = match gradient.f_kind()? {
            Kind::Half | Kind::BFloat16 => Kind::Float,
            wide => wide,
        };
        let norm = number::norm(gradient, kind)?;
        norms.entry((gradient.device(), kind)).or_default().push(norm);
    }
    norms.values().try_fold(0.0, |total: f64, norms| {
        let norms = tch::Tensor::f_stack(norms, 0)?.f_to_device(tch::Device::Cpu)?;
        Ok(total.hypot(norms.f_to_kind(Kind::Double)?.f_norm()?.f_double_value(&[])?))
    })
}
