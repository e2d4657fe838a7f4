//! Layers and optimizers, against PyTorch.

mod convergence;
mod layers;
mod layouts;
mod models;
mod reference;
mod refusals;
mod state;
mod steps;
