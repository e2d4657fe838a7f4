//! The typed tensor: its operations, their types, and their agreement with PyTorch.

#[macro_use]
mod reference;

mod arranging;
mod autograd;
mod blocks;
mod data;
mod devices;
mod dtypes;
mod failures;
mod functions;
mod generic;
mod gradual;
mod inference;
mod isolated;
mod named;
mod operations;
mod options;
mod properties;
mod records;
mod reshaping;
mod shapes;

/// Not the default device, so that a result that forgot its device shows.
type Here = typetorch::CpuN<1>;
const HERE: Here = typetorch::CpuN;
