//! Experts in a device's memory, in front of those in the host's.

use std::ops::Deref;

use super::{ExpertId, HostCache, Layers, Traffic, slots::Slots};

/// Where a layer's experts are on the device.
#[derive(Clone, Debug)]
pub struct Fetched {
    /// For each expert, its slot, or zero if it is unused or unreadable.
    pub slots: Vec<u32>,
    /// See [`HostCache::unreadable`].
    pub unreadable: Vec<usize>,
}

/// Says which expert each of a device's slots holds. The slots themselves are the back end's.
pub struct DeviceCache<M> {
    slots: Slots,
    allowed: usize,
    host: HostCache<M>,
    traffic: Traffic,
}

impl<M: Deref<Target = [u8]>> DeviceCache<M> {
    /// The device has [`Layers::slots`] for `allowed`, all empty.
    pub fn new(host: HostCache<M>, allowed: usize) -> Self {
        Self {
            slots: Slots::new(host.layers(), allowed),
            allowed,
            host,
            traffic: Traffic::default(),
        }
    }

    /// What it caches.
    pub fn layers(&self) -> &Layers {
        self.host.layers()
    }

    /// Brings in the experts that have any `uses`, which are [`super::Layer::tally`]'s. The host
    /// goes on to read the `guesses` at the next layer's, likeliest first.
    ///
    /// `copy` gets a slot, a part and its bytes, as they arrive. The bytes stay in place until the
    /// next fetch, and the device must be done with the layer before when it overwrites a slot.
    pub fn fetch(
        &mut self,
        layer: usize,
        uses: &[u32],
        guesses: &[usize],
        mut copy: impl FnMut(usize, usize, &[u8]),
    ) -> Fetched {
        let (mut missing, mut table) = (uses.to_vec(), vec![0; uses.len()]);
        for id in self.slots.begin(layer, uses) {
            self.traffic.uses += 1;
            if let Some(slot) = self.slots.slot(id) {
                (missing[id.expert], table[id.expert]) = (0, slot as u32);
                self.traffic.hits += 1;
            }
        }
        self.host.request(layer, &missing);
        if !guesses.is_empty() {
            let lacks =
                |&expert: &usize| self.slots.slot(ExpertId { layer: layer + 1, expert }).is_none();
            self.host.guess(layer + 1, guesses.iter().copied().filter(lacks));
        }
        while let Some(arrivals) = self.host.arrivals() {
            for id in arrivals.into_iter().map(|expert| ExpertId { layer, expert }) {
                let slot = self.slots.admit(id).expect("a cache has room for a whole layer");
                for (part, &bytes) in self.host.layers()[layer].parts.iter().enumerate() {
                    copy(slot, part, &self.host.part(id, part)[..bytes]);
                    self.traffic.bytes_copied += bytes as u64;
                }
                table[id.expert] = slot as u32;
            }
        }
        Fetched { slots: table, unreadable: self.host.unreadable() }
    }

    /// Empties the device's slots, for when copies were not made after all.
    pub fn clear(&mut self) {
        self.slots = Slots::new(self.host.layers(), self.allowed);
    }

    /// What it has done since it was made.
    pub fn traffic(&self) -> Traffic {
        let Traffic { prefetched, bytes_read, .. } = self.host.traffic();
        Traffic { prefetched, bytes_read, ..self.traffic }
    }
}
