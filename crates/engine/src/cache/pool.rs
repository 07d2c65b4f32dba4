//! Numbered pieces of device memory, shared by reference count.

use std::collections::BTreeMap;

use volano_program::PageId;

/// Each piece is held by sequences, or idle (only the prefix cache keeps it), or free.
pub(crate) struct Pool {
    entries: Vec<Entry>,
    /// A stack, so that pieces are used again before new memory is touched.
    free: Vec<u32>,
    /// By the time at which their last holder let go.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    holders: u32,
    /// The node of the prefix tree that keeps it.
    keeper: Option<PageId>,
    idle_since: u64,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        let free = (0..size as u32).rev().collect();
        Self { entries: vec![Entry::default(); size], free, idle: BTreeMap::new(), clock: 0 }
    }

    pub fn size(&self) -> usize {
        self.entries.len()
    }

    /// How many could be taken.
    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn held(&self) -> usize {
        self.size() - self.available()
    }

    pub(super) fn is_held(&self, id: u32) -> bool {
        self.entries[id as usize].holders > 0
    }

    /// Holds a free piece, or else the one that has been idle longest, whose keeper it returns too.
    pub(super) fn take(&mut self) -> Option<(u32, Option<PageId>)> {
        let id = self.free.pop().or_else(|| Some(self.idle.pop_first()?.1))?;
        let fresh = Entry { holders: 1, ..Entry::default() };
        Some((id, std::mem::replace(&mut self.entries[id as usize], fresh).keeper))
    }

    /// Adds a holder to a piece that is held or idle.
    pub(super) fn hold(&mut self, id: u32) {
        let entry = &mut self.entries[id as usize];
        if entry.holders == 0 {
            self.idle.remove(&entry.idle_since);
        }
        entry.holders += 1;
    }

    pub(super) fn release(&mut self, id: u32) {
        let entry = &mut self.entries[id as usize];
        entry.holders -= 1;
        match (entry.holders, entry.keeper) {
            (0, None) => self.free.push(id),
            (0, Some(_)) => {
                self.clock += 1;
                entry.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            }
            _ => {}
        }
    }

    /// Gives a piece that is held or idle another keeper, or none. That counts as a use.
    pub(super) fn set_keeper(&mut self, id: u32, keeper: Option<PageId>) {
        self.hold(id);
        self.entries[id as usize].keeper = keeper;
        self.release(id);
    }
}
