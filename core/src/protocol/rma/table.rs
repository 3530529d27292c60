//! A table that allocates only to grow, and queues that are linked through one.

use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

use crate::base::{Error, Result, heap};

/// The end of a list.
const NONE: u32 = u32::MAX;

/// Entries by index. One that is freed keeps its value, and so any capacity that it has.
#[derive(Default)]
pub(crate) struct Table<T> {
    entries: Vec<T>,
    /// It has room for every index.
    free: Vec<u32>,
}

impl<T: Default> Table<T> {
    /// The index of an entry that was free.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Result<u32> {
        self.free.pop().map_or_else(|| self.grow(), Ok)
    }

    #[cold]
    fn grow(&mut self) -> Result<u32> {
        let index = u32::try_from(self.entries.len()).ok();
        let index = index.filter(|&it| it != NONE).ok_or(Error::OutOfMemory)?;
        (self.free.try_reserve(self.entries.len() + 1)).map_err(heap::exhausted)?;
        heap::push(&mut self.entries, T::default())?;
        Ok(index)
    }
}

impl<T> Table<T> {
    pub(crate) fn free(&mut self, index: u32) {
        self.free.push(index);
    }

    pub(crate) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.entries.get_mut(index as usize)
    }

    /// Those of the free entries too.
    pub(super) fn indices(&self) -> core::ops::Range<u32> {
        0..self.entries.len() as u32
    }
}

impl<T> Index<u32> for Table<T> {
    type Output = T;

    fn index(&self, index: u32) -> &T {
        &self.entries[index as usize]
    }
}

impl<T> IndexMut<u32> for Table<T> {
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.entries[index as usize]
    }
}

/// Values by index, each of which can be in one [`Fifo`].
pub(super) trait Links {
    /// Where the value at `index` keeps the index of the one behind it.
    fn next(&mut self, index: u32) -> &mut u32;
}

/// A queue of indices.
#[derive(Clone, Copy)]
pub(super) struct Fifo {
    front: u32,
    back: u32,
}

impl Default for Fifo {
    fn default() -> Self {
        Self {
            front: NONE,
            back: NONE,
        }
    }
}

impl Fifo {
    pub(super) fn is_empty(&self) -> bool {
        self.front == NONE
    }

    pub(super) fn front(&self) -> Option<u32> {
        (!self.is_empty()).then_some(self.front)
    }

    /// The index behind `index`, which is in this queue.
    pub(super) fn behind(&self, links: &mut impl Links, index: u32) -> Option<u32> {
        (index != self.back).then(|| *links.next(index))
    }

    pub(super) fn push(&mut self, links: &mut impl Links, index: u32) {
        match self.is_empty() {
            true => self.front = index,
            false => *links.next(self.back) = index,
        }
        self.back = index;
    }

    pub(super) fn pop(&mut self, links: &mut impl Links) -> Option<u32> {
        let index = self.front()?;
        self.front = match index == self.back {
            true => NONE,
            false => *links.next(index),
        };
        Some(index)
    }
}
