//! Listing, freezing, replacing and summarising parameters, and their gradients.

mod freezing;
mod gradients;
mod listing;
mod lists;
mod model;
mod replacing;
mod summary;
