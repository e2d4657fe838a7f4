//! Stages give the plain run's results, whatever they are told to do.

mod arithmetic;
mod model;
mod recomputing;
