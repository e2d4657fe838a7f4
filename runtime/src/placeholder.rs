//! The switch that replaces random fills on this thread with memory that is yet to be loaded into.
//!
//! A placeholder is zeros that cost nothing until they are touched, on huge pages. Only the CPU
//! has them: a GPU draws random numbers about as fast as it writes zeros.

use std::{cell::RefCell, sync::Arc};

use rustc_hash::FxHashSet;
use tch::{Kind, TchError};

use crate::error::Result;
use crate::sys::block::{Block, Form, HOST_ALIGNMENT};
use crate::sys::inspect::{Id, inspect};
use crate::sys::pages;

/// How much address space placeholders are cut from at a time.
const ARENA: usize = 256 << 20;

thread_local! {
    static ACTIVE: RefCell<Option<Placeholders>> = const { RefCell::new(None) };
}

/// The tensors that stood in for random ones.
#[derive(Default)]
pub(crate) struct Placeholders {
    tensors: Vec<tch::Tensor>,
    arenas: Vec<Arc<Block>>,
    /// The unused part of the last arena.
    free: std::ops::Range<usize>,
}

/// What `fill` makes, or a placeholder while [`with_placeholders`] runs.
pub(crate) fn random(
    sizes: &[i64],
    (kind, device): (Kind, tch::Device),
    fill: impl FnOnce() -> Result<tch::Tensor, TchError>,
) -> Result<tch::Tensor, TchError> {
    let placeholder = ACTIVE.with_borrow_mut(|active| {
        active.as_mut().filter(|_| device == tch::Device::Cpu)?.add(sizes, kind).ok()
    });
    // Sizes that no placeholder can have get libtorch's own error.
    placeholder.map_or_else(fill, Ok)
}

/// Runs `body` with placeholders for its random fills, and returns them too.
pub(crate) fn with_placeholders<R>(body: impl FnOnce() -> R) -> (R, Placeholders) {
    struct Restore(Option<Placeholders>);
    impl Drop for Restore {
        fn drop(&mut self) {
            ACTIVE.set(self.0.take());
        }
    }
    let _outer = Restore(ACTIVE.replace(Some(Placeholders::default())));
    (body(), ACTIVE.take().unwrap_or_default())
}

impl Placeholders {
    fn add(&mut self, sizes: &[i64], kind: Kind) -> Result<tch::Tensor> {
        let form = Form::RowMajor(sizes);
        let bytes = form.elements().saturating_mul(kind.elt_size_in_bytes());
        if self.arenas.is_empty() || bytes > self.free.len() {
            let len = bytes.max(ARENA);
            self.arenas.push(Arc::new(Block::untouched(len)?));
            self.free = 0..len;
        }
        let tensor =
            self.arenas[self.arenas.len() - 1].tensor(self.free.start, kind, form, false)?;
        self.free.start =
            (self.free.start + bytes).next_multiple_of(HOST_ALIGNMENT).min(self.free.end);
        // Keeping it alive keeps its pages, which show whether it was touched.
        self.tensors.push(tensor.shallow_clone());
        Ok(tensor)
    }

    /// True if it is certain that nothing has read or written any of them.
    pub fn untouched(&self) -> Result<bool> {
        for tensor in &self.tensors {
            if !inspect(tensor)?.host_bytes().is_ok_and(pages::untouched) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether every one that is still in use is one of these `storages`.
    pub fn all_among(self, storages: &FxHashSet<Id>) -> Result<bool> {
        let mut among = 0;
        for tensor in self.tensors {
            among += usize::from(storages.contains(&inspect(&tensor)?.storage));
        }
        // Each storage that is left holds one count on its arena.
        Ok(among == self.arenas.iter().map(|arena| Arc::strong_count(arena) - 1).sum::<usize>())
    }
}
