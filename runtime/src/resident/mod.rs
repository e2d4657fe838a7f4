//! Values that live on a device: measuring and freeing them, feeding them in, and sharing them.

mod footprint;
mod prefetch;
mod shared;

pub use footprint::Footprint;
pub use prefetch::{Batches, Prefetch};
pub use shared::{Instance, Shareable, Shared};
