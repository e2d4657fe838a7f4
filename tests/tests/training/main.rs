//! Layers and optimizers, against PyTorch.

mod convergence;
mod copies;
mod layers;
mod layouts;
mod models;
mod precision;
mod reference;
mod refusals;
mod resuming;
mod state;
mod steps;
mod threads;
