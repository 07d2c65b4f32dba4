//! Which expert has which slot, and which must go.
//!
//! An expert's *heat* is the share of a step's tokens that choose it, as a moving average over
//! steps, and the coldest expert is evicted. So a chunk of a prompt, which touches nearly every
//! expert, weighs as much as one decoded token. Its misses take turns in a few slots and leave the
//! rest alone. Evicting the least recently used would flush the whole cache then, and would never
//! hit at all in one that is smaller than a step's experts.

use std::mem;

use super::{ExpertId, Layers};

/// The steps that the average is over.
const MEMORY: u16 = 24;

pub(super) struct Slots {
    shelves: Vec<Shelf>,
    free: Vec<usize>,
    /// The layer that has begun, and the experts that it has pinned.
    layer: usize,
    wanted: Vec<ExpertId>,
}

/// The experts of one layer.
struct Shelf {
    entries: Vec<Entry>,
    chosen: usize,
    /// Up to [`MEMORY`].
    steps: u16,
    /// The heat and index of the first to go, if that has been sought since the last change.
    coldest: Option<Option<(f32, usize)>>,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    heat: f32,
    slot: Option<usize>,
    pins: u32,
}

impl Shelf {
    fn coldest(&mut self) -> Option<(f32, usize)> {
        *self.coldest.get_or_insert_with(|| {
            let entries = self.entries.iter().zip(0..);
            let evictable = entries.filter(|(entry, _)| entry.slot.is_some() && entry.pins == 0);
            evictable.map(|(entry, index)| (entry.heat, index)).min_by(|a, b| a.0.total_cmp(&b.0))
        })
    }
}

impl Slots {
    pub fn new(layers: &Layers, allowed: usize) -> Self {
        let shelves = layers.iter().map(|layer| {
            let entries = vec![Entry::default(); layer.experts];
            Shelf { entries, chosen: layer.chosen, steps: 0, coldest: None }
        });
        let free = (0..layers.slots(allowed)).rev().collect();
        Self { shelves: shelves.collect(), free, layer: 0, wanted: Vec::new() }
    }

    /// Notes how many tokens use each expert of a layer, and pins those that have any until the
    /// next layer begins. It returns them.
    pub fn begin(&mut self, layer: usize, uses: &[u32]) -> Vec<ExpertId> {
        mem::take(&mut self.wanted).into_iter().for_each(|id| self.unpin(id));
        self.layer = layer;
        let shelf = &mut self.shelves[layer];
        (shelf.steps, shelf.coldest) = (MEMORY.min(shelf.steps + 1), None);
        let tokens = (uses.iter().sum::<u32>() as f32 / shelf.chosen as f32).max(1.0);
        for (expert, (entry, &count)) in shelf.entries.iter_mut().zip(uses).enumerate() {
            // The floor keeps the heat of an unused expert from becoming a slow subnormal.
            let share = (count as f32 / tokens).max(f32::EPSILON);
            entry.heat += (share - entry.heat) / f32::from(shelf.steps);
            if count > 0 {
                entry.pins += 1;
                self.wanted.push(ExpertId { layer, expert });
            }
        }
        self.wanted.clone()
    }

    /// How many experts the layer that has begun uses.
    pub fn wanted(&self) -> usize {
        self.wanted.len()
    }

    pub fn slot(&self, id: ExpertId) -> Option<usize> {
        self.shelves[id.layer].entries[id.expert].slot
    }

    /// Finds a slot for an expert that has none, unless every slot is pinned.
    pub fn admit(&mut self, id: ExpertId) -> Option<usize> {
        let slot = self.free.pop().or_else(|| self.evict())?;
        self.entry(id).slot = Some(slot);
        Some(slot)
    }

    /// Keeps an expert in its slot, once it has one, until as many calls of [`Self::unpin`].
    pub fn pin(&mut self, id: ExpertId) {
        self.entry(id).pins += 1;
    }

    pub fn unpin(&mut self, id: ExpertId) {
        self.entry(id).pins -= 1;
    }

    /// Among equally cold experts, it takes one of the layer whose next turn is furthest off.
    fn evict(&mut self) -> Option<usize> {
        let (count, current) = (self.shelves.len(), self.layer);
        let layers = (0..count).map(|back| (current + count - back) % count);
        let coldest = layers.filter_map(|layer| Some((self.shelves[layer].coldest()?, layer)));
        let ((_, expert), layer) = coldest.min_by(|a, b| a.0.0.total_cmp(&b.0.0))?;
        self.entry(ExpertId { layer, expert }).slot.take()
    }

    fn entry(&mut self, id: ExpertId) -> &mut Entry {
        let shelf = &mut self.shelves[id.layer];
        shelf.coldest = None;
        &mut shelf.entries[id.expert]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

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
