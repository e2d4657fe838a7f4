//! The typed tensor: its operations, their types, and their agreement with PyTorch.

#[macro_use]
mod reference;

mod autograd;
mod data;
mod devices;
mod dtypes;
mod failures;
mod functions;
mod generic;
mod gradual;
mod isolated;
mod named;
mod operations;
mod properties;
mod reshaping;
mod shapes;

/// Not the default device, so that a result that forgot its device shows.
type Here = typetorch::CpuN<1>;
const HERE: Here = typetorch::CpuN;
