//! Cells and locks, such as those around a KV cache. They add no name to a path.

use std::cell::{OnceCell, RefCell};
use std::sync::{Mutex, OnceLock, PoisonError, RwLock, TryLockError, TryLockResult};
use std::time::{Duration, Instant};

use super::{Context, Path, Rebuild, Tree, TypeChange, Visit, VisitMut};
use crate::error::{Error, ErrorKind, Result};

/// How long to wait for a lock. Waiting for good would hang a caller that holds the guard itself.
const PATIENCE: Duration = Duration::from_secs(5);

/// Takes a lock. Poison is ignored: a panic cannot leave a tensor half replaced.
fn acquire<G>(try_lock: impl Fn() -> TryLockResult<G>, at: &Path<'_>) -> Result<G> {
    let mut since = None;
    loop {
        match try_lock() {
            Ok(guard) => return Ok(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock)
                if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE =>
            {
                let message =
                    format!("it stayed locked for {PATIENCE:?}: drop the guard before this call");
                return Err(Error::new(ErrorKind::Invalid, message).at(at));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}

fn borrowed(at: &Path<'_>) -> Error {
    Error::new(ErrorKind::Invalid, "it is mutably borrowed: end the borrow before this call").at(at)
}

macro_rules! locks {
    ($($lock:ident: |$this:ident, $at:ident| $read:expr, $write:expr;)*) => {$(
        impl<M, T: Tree<M>> Tree<M> for $lock<T> {
            fn walk(&self, $at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                let $this = self;
                T::walk(&*$read, &$at.in_cell(), visit)
            }

            fn walk_mut<'a, 's: 'a>(&'a mut self, at: &Path<'_>, visit: &mut dyn VisitMut<'a, 's>) -> Result<()> where Self: 's {
                let $this = self;
                $write.walk_mut(at, visit)
            }
        }

        impl<A, B: Rebuild<A>> Rebuild<$lock<A>> for $lock<B> {
            const CHANGE: TypeChange = B::CHANGE;

            fn rebuild($this: &$lock<A>, $at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                B::rebuild(&*$read, $at, cx).map(Self::new)
            }
        }
    )*};
}

locks! {
    RefCell: |cell, at| cell.try_borrow().map_err(|_| borrowed(at))?, cell.get_mut();
    Mutex: |lock, at| acquire(|| lock.try_lock(), at)?, lock.get_mut().unwrap_or_else(PoisonError::into_inner);
    RwLock: |lock, at| acquire(|| lock.try_read(), at)?, lock.get_mut().unwrap_or_else(PoisonError::into_inner);
}

macro_rules! once {
    ($($once:ident)*) => {$(
        impl<M, T: Tree<M>> Tree<M> for $once<T> {
            fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                self.get().map_or(Ok(()), |inner| inner.walk(at, visit))
            }

            fn walk_mut<'a, 's: 'a>(&'a mut self, at: &Path<'_>, visit: &mut dyn VisitMut<'a, 's>) -> Result<()> where Self: 's {
                self.get_mut().map_or(Ok(()), |inner| inner.walk_mut(at, visit))
            }
        }

        impl<A, B: Rebuild<A>> Rebuild<$once<A>> for $once<B> {
            const CHANGE: TypeChange = B::CHANGE;

            fn rebuild(source: &$once<A>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                source.get().map_or(Ok(Self::new()), |inner| B::rebuild(inner, at, cx).map(Self::from))
            }
        }
    )*};
}
once!(OnceCell OnceLock);
