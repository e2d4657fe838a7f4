//! Plain data that has one item for each row of a batch.

use std::{any::Any, collections::VecDeque, ops::Range};

/// Plain data with one item for each row of a batch, such as a `Vec<String>`.
pub trait Rows: Any {
    /// How many rows there are, unless the data is absent.
    fn count(&self) -> Option<usize>;

    /// Moves the rows of `other`, which has the same type, to the end.
    fn append(&mut self, other: &mut dyn Rows);

    /// A copy of some rows.
    fn select(&self, rows: Range<usize>) -> Self
    where
        Self: Sized;
}

macro_rules! lists {
    ($($list:ident)*) => {$(
        // Tensors are never `Sync`, so a list of them is split tensor by tensor instead.
        impl<T: Clone + Sync + 'static> Rows for $list<T> {
            fn count(&self) -> Option<usize> {
                Some(self.len())
            }

            fn append(&mut self, other: &mut dyn Rows) {
                if let Some(other) = (other as &mut dyn Any).downcast_mut() {
                    $list::append(self, other);
                }
            }

            fn select(&self, rows: Range<usize>) -> Self {
                rows.map(|row| self[row].clone()).collect()
            }
        }
    )*};
}
lists!(Vec VecDeque);

impl<T: Clone + Sync + 'static> Rows for Box<[T]> {
    fn count(&self) -> Option<usize> {
        Some(self.len())
    }

    fn append(&mut self, other: &mut dyn Rows) {
        if let Some(other) = (other as &mut dyn Any).downcast_mut::<Self>() {
            *self = [&**self, other].concat().into();
        }
    }

    fn select(&self, rows: Range<usize>) -> Self {
        self[rows].into()
    }
}

impl<T: Rows> Rows for Option<T> {
    fn count(&self) -> Option<usize> {
        self.as_ref()?.count()
    }

    fn append(&mut self, other: &mut dyn Rows) {
        if let (Some(rows), Some(Some(other))) =
            (self, (other as &mut dyn Any).downcast_mut::<Self>())
        {
            rows.append(other);
        }
    }

    fn select(&self, rows: Range<usize>) -> Self {
        self.as_ref().map(|all| all.select(rows))
    }
}
