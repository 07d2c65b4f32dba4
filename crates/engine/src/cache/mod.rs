//! The device's pages and snapshots, and the prefix cache over them.
//!
//! Computed pages form a tree: a node is a full page, found by its parent and its contents. For a
//! model with windows or recurrent layers, a sequence can go on only from a node where that state
//! was kept as well, so a node may also keep a window page and a snapshot.
//!
//! Whatever no sequence holds is evicted on demand, least recently used first. A sequence holds a
//! whole path and lets go of it from the end, so a node is always evicted before its parent.

mod lease;
mod marks;
mod pool;

use std::collections::HashMap;

use volano_program::{Capacity, PAGE_TOKENS, PageId, TokenId};

use crate::images::Placement;
use crate::job::Job;
use crate::layout::Layout;
pub(crate) use lease::Lease;
pub(crate) use marks::{Hints, Marks};
use pool::Pool;

/// What was read into a page.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Contents {
    pub tokens: [TokenId; PAGE_TOKENS],
    /// Those that stand in for any of them.
    pub images: Vec<Placement>,
}

/// A node's parent and its own contents.
type Key = (Option<PageId>, Contents);

struct Node {
    key: Key,
    window_page: Option<PageId>,
    /// The recurrent state after its last position.
    snapshot: Option<u32>,
}

pub(crate) struct Cache {
    pub layout: Layout,
    pub pages: Pool,
    pub window_pages: Pool,
    pub snapshots: Pool,
    nodes: HashMap<PageId, Node>,
    by_key: HashMap<Key, PageId>,
}

/// What the cache has of a sequence. It holds nothing, and is good until the cache next changes.
pub(crate) struct Found {
    /// The nodes whose contents match.
    path: Vec<PageId>,
    /// How many of them the sequence can skip.
    usable: usize,
}

impl Found {
    /// Where the sequence would start.
    pub fn position(&self) -> usize {
        self.usable * PAGE_TOKENS
    }

    /// Where it parts from what is cached.
    pub fn parting(&self) -> usize {
        self.path.len() * PAGE_TOKENS
    }
}

impl Cache {
    pub fn new(layout: Layout, capacity: &Capacity) -> Self {
        Self {
            layout,
            pages: Pool::new(capacity.pages),
            window_pages: Pool::new(capacity.window_pages),
            snapshots: Pool::new(capacity.snapshots),
            nodes: HashMap::new(),
            by_key: HashMap::new(),
        }
    }

    /// The share of the fuller page pool that sequences hold.
    pub fn usage(&self) -> f64 {
        let share = |pool: &Pool| pool.held() as f64 / pool.size().max(1) as f64;
        share(&self.pages).max(share(&self.window_pages))
    }

    /// Whether this many sequences could each take one more page.
    pub fn has_pages_for(&self, sequences: usize) -> bool {
        self.pages.available() >= sequences
            && (self.window_pages.available() >= sequences || !self.layout.has_window())
    }

    /// Whether going on from a node takes more than its path, and there is somewhere to keep that.
    pub fn keeps_state(&self) -> bool {
        if self.layout.is_recurrent { self.snapshots.size() > 0 } else { self.layout.has_window() }
    }

    pub fn find(&self, job: &Job) -> Found {
        let descend = |parent: &mut Option<PageId>, contents| {
            *parent = self.by_key.get(&(*parent, contents)).copied();
            *parent
        };
        let path: Vec<_> = job.shareable_pages(0..job.skippable()).scan(None, descend).collect();
        let may_cut = |position| job.images.cut_before(position, 1) == position;
        Found { usable: self.usable(&path, may_cut), path }
    }

    /// Counts the state that would serve `position` as used.
    pub fn refresh(&mut self, found: &Found, position: usize) {
        let path = &found.path[..found.usable.min(position / PAGE_TOKENS)];
        let path = &path[..self.usable(path, |_| true)];
        for &node in &path[self.layout.window_start(path.len())..] {
            self.keep_window_page(node, None);
        }
        if let Some(&last) = path.last() {
            self.keep_snapshot(last, None);
        }
    }

    /// The recurrent state that goes with [`Found::position`].
    pub fn snapshot(&self, found: &Found) -> Option<u32> {
        self.nodes[found.path[..found.usable].last()?].snapshot
    }

    /// A snapshot to copy into, which [`Lease::keep_snapshot`] or [`Self::discard`] takes back.
    pub fn take_snapshot(&mut self) -> Option<u32> {
        let (snapshot, evicted) = self.snapshots.take()?;
        if let Some(node) = evicted.and_then(|node| self.nodes.get_mut(&node)) {
            node.snapshot = None;
        }
        Some(snapshot)
    }

    pub fn discard(&mut self, snapshot: u32) {
        self.snapshots.release(snapshot);
    }

    /// The length of the longest start of `path` that has all its state, and may end where it does.
    fn usable(&self, path: &[PageId], may_cut: impl Fn(usize) -> bool) -> usize {
        let (mut usable, mut unbroken_from) = (0, 0);
        for (length, node) in (1..).zip(path.iter().map(|node| &self.nodes[node])) {
            if node.window_page.is_none() {
                unbroken_from = length;
            }
            let has_snapshot = node.snapshot.is_some() || !self.layout.is_recurrent;
            let has_window = unbroken_from <= self.layout.window_start(length);
            if has_snapshot && has_window && may_cut(length * PAGE_TOKENS) {
                usable = length;
            }
        }
        usable
    }

    /// The window pages that go with [`Found::position`].
    fn window_of(&self, found: &Found) -> Vec<PageId> {
        let nodes = &found.path[self.layout.window_start(found.usable)..found.usable];
        nodes.iter().filter_map(|node| self.nodes[node].window_page).collect()
    }

    fn take_page(&mut self) -> Option<PageId> {
        let (page, evicted) = self.pages.take()?;
        if let Some(node) = evicted.and_then(|node| self.nodes.remove(&node)) {
            self.by_key.remove(&node.key);
            if let Some(window_page) = node.window_page {
                self.window_pages.set_keeper(window_page.0, None);
            }
            if let Some(snapshot) = node.snapshot {
                self.snapshots.set_keeper(snapshot, None);
            }
        }
        Some(PageId(page))
    }

    fn take_window_page(&mut self) -> Option<PageId> {
        let (page, evicted) = self.window_pages.take()?;
        if let Some(node) = evicted.and_then(|node| self.nodes.get_mut(&node)) {
            node.window_page = None;
        }
        Some(PageId(page))
    }

    /// The node for `key`, which is `page` unless there is one already.
    fn insert(&mut self, key: Key, page: PageId) -> PageId {
        *self.by_key.entry(key.clone()).or_insert_with(|| {
            self.nodes.insert(page, Node { key, window_page: None, snapshot: None });
            self.pages.set_keeper(page.0, Some(page));
            page
        })
    }

    /// Gives a node the `offered` window page if it has none, and counts what it has as used.
    fn keep_window_page(&mut self, id: PageId, offered: Option<PageId>) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.window_page = node.window_page.or(offered);
        if let Some(page) = node.window_page {
            self.window_pages.set_keeper(page.0, Some(id));
        }
    }

    /// Likewise for its snapshot.
    fn keep_snapshot(&mut self, id: PageId, offered: Option<u32>) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.snapshot = node.snapshot.or(offered);
        if let Some(snapshot) = node.snapshot {
            self.snapshots.set_keeper(snapshot, Some(id));
        }
    }
}
