//! Models and helpers that the examples share.
