//! A model that is spread over devices, the host and its file gives one device's results, within its budgets.

mod budgets;
mod cards;
mod files;
mod model;
mod outlines;
mod property;
mod writes;
