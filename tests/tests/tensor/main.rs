//! The typed tensor: its operations, their types, and their agreement with PyTorch.

mod generic;
