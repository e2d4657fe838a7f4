//! Learning rates as functions of the step.

use std::f64::consts::PI;

/// A learning rate for each step, counted from 0. It has no state, so a resumed run needs only its step.
///
/// The rates are those of PyTorch's `LinearLR`, `CosineAnnealingLR` and `StepLR`, and with a warm-up those
/// of `SequentialLR`. After its steps, a linear or cosine schedule stays at its last rate.
///
/// ```
/// use typetorch::{nn::Linear, optim::{AdamW, Schedule}, prelude::*};
///
/// let schedule = Schedule::cosine(3e-4, 0.0, 900).after_warm_up(100);
/// assert_eq!([0, 50, 100, 1000].map(|step| schedule.at(step)), [0.0, 1.5e-4, 3e-4, 0.0]);
///
/// let mut optimizer = AdamW::new(&Linear::<2, 2, Cpu>::new(Cpu), 0.0)?;
/// optimizer.set_learning_rate(schedule.at(7));
/// # Ok::<(), typetorch::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, crate::ToDevice, crate::Replicate, crate::Parameters)]
#[must_use]
#[doc(alias("lr_scheduler", "LinearLR", "CosineAnnealingLR", "StepLR"))]
pub struct Schedule {
    first: f64,
    #[typetorch(skip)]
    curve: Curve,
    steps: usize,
    /// The rate that it starts from, and its steps.
    warm_up: (f64, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Curve {
    Linear { last: f64 },
    Cosine { last: f64 },
    Step { factor: f64 },
}

impl Schedule {
    fn new(first: f64, curve: Curve, steps: usize) -> Self {
        Self { first, curve, steps, warm_up: (0.0, 0) }
    }

    /// Always `rate`.
    pub fn constant(rate: f64) -> Self {
        Self::linear(rate, rate, 0)
    }

    /// A straight line from `first` to `last`, which it reaches at the step `steps`.
    pub fn linear(first: f64, last: f64, steps: usize) -> Self {
        Self::new(first, Curve::Linear { last }, steps)
    }

    /// Half a cosine from `first` to `last`, which it reaches at the step `steps`.
    pub fn cosine(first: f64, last: f64, steps: usize) -> Self {
        Self::new(first, Curve::Cosine { last }, steps)
    }

    /// Starts at `first`, and is multiplied by `factor` after each run of `steps`.
    ///
    /// # Panics
    /// If `steps` is 0.
    #[track_caller]
    pub fn step(first: f64, factor: f64, steps: usize) -> Self {
        assert!(steps > 0, "the rate cannot change every 0 steps");
        Self::new(first, Curve::Step { factor }, steps)
    }

    /// This schedule, after `steps` further ones that rise in a line from 0 to its first rate.
    pub fn after_warm_up(self, steps: usize) -> Self {
        self.after_warm_up_from(0.0, steps)
    }

    /// The same from another `rate` than 0.
    pub fn after_warm_up_from(self, rate: f64, steps: usize) -> Self {
        Self { warm_up: (rate, steps), ..self }
    }

    /// The rate for `step`.
    pub fn at(&self, step: usize) -> f64 {
        let (start, warm_up) = self.warm_up;
        let Some(step) = step.checked_sub(warm_up) else {
            return Self::linear(start, self.first, warm_up).at(step);
        };
        let done = if step < self.steps { step as f64 / self.steps as f64 } else { 1.0 };
        let between = |last: f64, left: f64| self.first * left + last * (1.0 - left);
        match self.curve {
            Curve::Linear { last } => between(last, 1.0 - done),
            Curve::Cosine { last } => between(last, (1.0 + (PI * done).cos()) / 2.0),
            Curve::Step { factor } => self.first * factor.powf((step / self.steps) as f64),
        }
    }
}
