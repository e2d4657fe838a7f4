//! Choosing a device at run time, and explaining the choice.

mod card;
mod choice;
mod current;
pub(crate) mod dispatch;
mod preference;
mod report;

pub use card::{current_card, set_current_card};
pub(crate) use current::warn_once;
pub use current::{prefer_device, reset_device_selection, select_device, try_select_device};
pub use report::DeviceReport;

pub use crate::sys::backend::{DeviceMemory, empty_cache};
