//! Layers and optimizers, against PyTorch.

mod convergence;
mod copies;
mod layers;
mod layouts;
mod models;
mod precision;
mod products;
mod reference;
mod refusals;
mod resuming;
mod scaling;
mod schedules;
mod state;
mod steps;
mod threads;
