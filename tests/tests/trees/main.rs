//! What users can do with any tree: map, zip, parts, sub-modules, working copies and containers.

mod containers;
mod errors;
mod mapping;
mod model;
mod modules;
mod parts;
mod working;
mod zipping;
