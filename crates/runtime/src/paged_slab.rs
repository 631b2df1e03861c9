//! A slab that gives memory back.
//!
//! A plain slab is one vector, so a single survivor of a burst keeps all of it allocated. This one is
//! a list of small slabs. It fills the lowest first, and frees the others as they empty.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use slab::Slab;

use crate::sys::heap;

const PAGE: usize = 1024;

pub(crate) struct PagedSlab<T> {
    pages: Vec<Slab<T>>,
    /// The numbers of the pages that are not full.
    with_room: BTreeSet<usize>,
    len: usize,
}

impl<T> PagedSlab<T> {
    pub(crate) const fn new() -> PagedSlab<T> {
        PagedSlab { pages: Vec::new(), with_room: BTreeSet::new(), len: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn insert(&mut self, value: T) -> usize {
        let number = self.with_room.first().copied().unwrap_or_else(|| {
            self.with_room.insert(self.pages.len());
            self.pages.push(Slab::new());
            self.pages.len() - 1
        });
        let page = &mut self.pages[number];
        let key = number * PAGE + page.insert(value);
        if page.len() == PAGE {
            self.with_room.pop_first();
        }
        self.len += 1;
        key
    }

    /// # Panics
    /// If `key` is not in use.
    #[inline]
    pub(crate) fn remove(&mut self, key: usize) -> T {
        let (number, page) = (key / PAGE, &mut self.pages[key / PAGE]);
        let value = page.remove(key % PAGE);
        self.len -= 1;
        if page.len() == PAGE - 1 {
            self.with_room.insert(number);
        } else if page.is_empty() && number > 0 {
            heap::note_freed(std::mem::take(page).capacity() * size_of::<T>());
        }
        value
    }

    #[inline]
    pub(crate) fn get(&self, key: usize) -> Option<&T> {
        self.pages.get(key / PAGE)?.get(key % PAGE)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, key: usize) -> Option<&mut T> {
        self.pages.get_mut(key / PAGE)?.get_mut(key % PAGE)
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.pages.iter_mut().flatten().map(|(_, value)| value)
    }
}

impl<T> Index<usize> for PagedSlab<T> {
    type Output = T;

    #[inline]
    fn index(&self, key: usize) -> &T {
        self.get(key).expect("the key is in use")
    }
}

impl<T> IndexMut<usize> for PagedSlab<T> {
    #[inline]
    fn index_mut(&mut self, key: usize) -> &mut T {
        self.get_mut(key).expect("the key is in use")
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_survivor_keeps_only_its_own_page_and_new_values_go_lowest() {
        let mut slab = PagedSlab::new();
        let mut keys: Vec<_> = (0..10 * PAGE).map(|value| slab.insert(value)).collect();
        let survivor = keys.remove(7 * PAGE + 5);
        keys.into_iter().for_each(|key| assert_eq!(slab.remove(key), key));
        assert_eq!((slab.len(), slab[survivor]), (1, survivor));
        assert_eq!(slab.pages.iter().map(Slab::capacity).sum::<usize>(), 2 * PAGE);
        assert!(slab.insert(0) < PAGE);
    }
}
