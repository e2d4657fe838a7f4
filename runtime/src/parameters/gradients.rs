//! Measuring and clipping gradients.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::note::Holders;
use crate::sys::{autograd, lists};
use crate::tree::TensorEntry;

/// What PyTorch adds to the norm before dividing by it.
const EPSILON: f64 = 1e-6;

impl Error {
    /// For a [`NonFinite`](ErrorKind::NonFinite) gradient, its norm: NaN or infinity.
    pub fn gradient_norm(&self) -> Option<f64> {
        self.data().copied()
    }
}

/// The gradients that this process has for some parameters.
pub(crate) struct Gradients<'a> {
    pub all: Vec<(&'a TensorEntry, tch::Tensor)>,
    /// If any of the parameters are sharded over ranks, those, and for each gradient whether it is.
    holders: Option<Arc<dyn Holders>>,
    sharded: Vec<bool>,
}

impl<'a> Gradients<'a> {
    pub fn of(rows: impl IntoIterator<Item = &'a TensorEntry>) -> Result<Self> {
        let mut found = Self { all: Vec::new(), holders: None, sharded: Vec::new() };
        for row in rows {
            let meta = row.meta()?;
            let note = meta.note();
            note.map_or(Ok(()), |note| note.expect_shown()).map_err(|error| error.at(&row.path))?;
            let holders = note.and_then(|note| note.holders());
            if let Some(gradient) = autograd::gradient(&row.tensor, &meta)? {
                found.all.push((row, gradient));
                found.sharded.push(holders.is_some());
            }
            found.holders = found.holders.take().or(holders);
        }
        Ok(found)
    }

    /// The sum of a `measure` over all the gradients, on whichever rank they are. `None` if there are none.
    pub fn measure(
        &self,
        call: &str,
        measure: impl Fn(&[&tch::Tensor]) -> Result<f64>,
    ) -> Result<Option<f64>> {
        let part = |wanted: bool| {
            let some =
                self.all.iter().zip(&self.sharded).filter(|(_, sharded)| **sharded == wanted);
            let some = Vec::from_iter(some.map(|((_, gradient), _)| gradient));
            Ok::<_, Error>([some.len() as f64, measure(&some)?])
        };
        let sharded =
            self.holders.as_ref().map(|holders| holders.sum(call, part(true)?)).transpose()?;
        let ([count, sum], sharded) = (part(false)?, sharded.unwrap_or_default());
        Ok((count + sharded[0] > 0.0).then_some(sum + sharded[1]))
    }
}

pub(super) fn clip_norm(parameters: &[TensorEntry], max_norm: f64) -> Result<f64> {
    if max_norm.is_nan() || max_norm <= 0.0 {
        let message = format!("the largest gradient norm must be above 0, not {max_norm}");
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let gradients = Gradients::of(parameters)?;
    autograd::recording(false, || {
        let Some(total) = gradients.measure("`clip_gradient_norm`", squared_norm)?.map(f64::sqrt)
        else {
            let message = "no parameter has a gradient to clip: call `backward` first";
            return Err(Error::new(ErrorKind::Invalid, message));
        };
        let gradients = gradients.all;
        if !total.is_finite() {
            let message =
                format!("the gradient's norm is {total}: clear the gradients and skip this step");
            let error = Error::new(ErrorKind::NonFinite, message).with_data(total);
            let broken = |gradient| !squared_norm(&[gradient]).is_ok_and(f64::is_finite);
            let culprit = gradients.iter().find(|(_, gradient)| broken(gradient));
            return Err(error.at(culprit.map_or("", |(row, _)| &row.path)));
        }
        let scale = max_norm / (total + EPSILON);
        if scale < 1.0 {
            let all = gradients.into_iter().map(|(row, gradient)| (&*row.tensor, gradient));
            autograd::scale_gradients(&Vec::from_iter(all), scale)?;
        }
        Ok(total)
    })
}

/// The sum of the squares of all elements.
fn squared_norm(gradients: &[&tch::Tensor]) -> Result<f64> {
    let (sparse, mut dense): (Vec<&tch::Tensor>, Vec<_>) =
        gradients.iter().partition(|gradient| gradient.is_sparse());
    let values = sparse.iter().map(|gradient| gradient.f_coalesce()?.f_values());
    let values = values.collect::<Result<Vec<_>, _>>()?;
    dense.extend(&values);
    Ok(lists::norms(&dense, 2.0)?.iter().map(|norm| norm * norm).sum())
}
