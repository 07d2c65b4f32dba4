//! Which expert has which slot, and which must go.
//!
//! An expert's *heat* adds up the share of each step's tokens that chose it, with older steps
//! counting for less, and the coldest expert is evicted. So a chunk of a prompt, which touches
//! nearly every expert, weighs as much as one decoded token. Its misses take turns in a few slots
//! and leave the rest alone. Evicting the least recently used would flush the whole cache then, and
//! would never hit at all in one that is smaller than a step's experts.

use std::collections::BTreeSet;

use super::{ExpertId, Layers};

/// The steps after which a use counts for half.
const HALF_LIFE: f64 = 32.0;

pub(super) struct Slots {
    /// By layer and expert.
    entries: Vec<Vec<Entry>>,
    chosen: Vec<usize>,
    free: Vec<usize>,
    /// The experts that have a slot and no pin, coldest first.
    evictable: BTreeSet<(u64, ExpertId)>,
    /// The binary logarithm of what a use counts for now. It grows, so that no heat need decay.
    now: f64,
    /// The layer that has begun, and the experts that it has pinned.
    layer: usize,
    wanted: Vec<ExpertId>,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    /// Its binary logarithm. That is never negative, so its bits sort as it does.
    heat: f64,
    slot: Option<usize>,
    pins: usize,
}

impl Slots {
    pub fn new(layers: &Layers, allowed: usize) -> Self {
        Self {
            entries: layers.iter().map(|layer| vec![Entry::default(); layer.experts]).collect(),
            chosen: layers.iter().map(|layer| layer.chosen).collect(),
            free: (0..layers.slots(allowed)).rev().collect(),
            evictable: BTreeSet::new(),
            now: f64::from(u32::BITS),
            layer: 0,
            wanted: Vec::new(),
        }
    }

    /// Notes how many tokens use each expert of a layer, and pins those that have any until the
    /// next layer begins. It returns them.
    pub fn begin(&mut self, layer: usize, uses: &[u32]) -> Vec<ExpertId> {
        std::mem::take(&mut self.wanted).into_iter().for_each(|id| self.unpin(id));
        if layer <= std::mem::replace(&mut self.layer, layer) {
            self.now += HALF_LIFE.recip();
        }
        let choices: f64 = uses.iter().copied().map(f64::from).sum();
        let tokens = (choices / self.chosen[layer] as f64).max(1.0);
        for (expert, &count) in uses.iter().enumerate().filter(|(_, count)| **count > 0) {
            let (id, now) = (ExpertId { layer, expert }, self.now);
            self.change(id, |entry| {
                entry.heat = now + ((entry.heat - now).exp2() + f64::from(count) / tokens).log2();
                entry.pins += 1;
            });
            self.wanted.push(id);
        }
        self.wanted.clone()
    }

    /// How many experts the layer that has begun uses.
    pub fn wanted(&self) -> usize {
        self.wanted.len()
    }

    pub fn slot(&self, id: ExpertId) -> Option<usize> {
        self.entries[id.layer][id.expert].slot
    }

    /// Finds a slot for an expert that has none, unless every slot is pinned.
    pub fn admit(&mut self, id: ExpertId) -> Option<usize> {
        if self.free.is_empty() {
            self.evict(self.evictable.first()?.1);
        }
        let slot = self.free.pop();
        self.change(id, |entry| entry.slot = slot);
        slot
    }

    /// Keeps an expert in its slot, once it has one, until as many calls of [`Self::unpin`].
    pub fn pin(&mut self, id: ExpertId) {
        self.change(id, |entry| entry.pins += 1);
    }

    pub fn unpin(&mut self, id: ExpertId) {
        self.change(id, |entry| entry.pins -= 1);
    }

    fn evict(&mut self, id: ExpertId) {
        self.free.extend(self.slot(id));
        self.change(id, |entry| entry.slot = None);
    }

    fn change(&mut self, id: ExpertId, change: impl FnOnce(&mut Entry)) {
        let entry = &mut self.entries[id.layer][id.expert];
        let key = |entry: &Entry| {
            (entry.slot.is_some() && entry.pins == 0).then_some((entry.heat.to_bits(), id))
        };
        if let Some(key) = key(entry) {
            self.evictable.remove(&key);
        }
        change(entry);
        self.evictable.extend(key(entry));
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Layer, *};

    const LAYERS: usize = 12;

    fn slots(allowed: usize) -> Slots {
        let layer = Layer { op: 0, experts: 16, chosen: 2, parts: vec![1], next_router: None };
        Slots::new(&Layers(vec![layer; LAYERS]), allowed)
    }

    /// Runs a step in which every layer makes these choices, and counts its misses.
    fn misses(slots: &mut Slots, choices: impl Iterator<Item = usize>) -> usize {
        let (mut uses, mut misses) = ([0; 16], 0);
        choices.for_each(|expert| uses[expert] += 1);
        for layer in 0..LAYERS {
            let wanted = slots.begin(layer, &uses);
            for &id in &wanted {
                if slots.slot(id).is_none() {
                    slots.admit(id).unwrap();
                    misses += 1;
                }
            }
            let places: BTreeSet<_> = wanted.iter().map(|&id| slots.slot(id).unwrap()).collect();
            assert_eq!(places.len(), wanted.len());
        }
        misses
    }

    #[test]
    fn a_prompt_leaves_the_experts_of_decoding_in_place() {
        let mut slots = slots(2 * LAYERS + 16);
        assert_eq!([0; 3].map(|_| misses(&mut slots, 3..5)), [2 * LAYERS, 0, 0]);
        for _ in 0..10 {
            misses(&mut slots, (0..16).cycle().take(1024));
        }
        assert_eq!(misses(&mut slots, 3..5), 0);
    }

    #[test]
    fn old_favourites_give_way_to_new_ones() {
        let mut slots = slots(2 * LAYERS);
        for choices in [3..5, 7..9] {
            let all: Vec<_> = (0..200).map(|_| misses(&mut slots, choices.clone())).collect();
            assert_eq!(all[100..], [0; 100]);
        }
    }

    #[test]
    fn a_cache_smaller_than_a_step_still_hits() {
        let mut slots = slots(16);
        let all: Vec<_> = (0..20).map(|_| misses(&mut slots, 3..5)).collect();
        assert!(all[1..].iter().all(|&misses| misses <= 2 * LAYERS - 12), "{all:?}");
    }

    #[test]
    fn pinned_experts_are_never_evicted() {
        let (mut slots, other) = (slots(0), ExpertId { layer: 0, expert: 0 });
        misses(&mut slots, 0..16);
        assert_eq!(slots.admit(other), None);
    }
}
