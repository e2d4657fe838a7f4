//! Models that were written for plain tch.

mod layers;
mod var_store;
