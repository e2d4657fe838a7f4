//! The derives, and the promises that moves, casts and replicas keep.

mod bounds;
mod casts;
mod dynamic;
mod failures;
mod fields;
mod hygiene;
mod items;
mod memory;
mod models;
mod property;
mod queries;
mod replicas;
mod ties;
mod training;
