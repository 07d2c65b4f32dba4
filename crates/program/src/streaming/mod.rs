//! Caches of routed experts, for models that are larger than memory.
//!
//! A cache has *slots* of one size, shared by all layers, and at least as many as a layer has
//! experts. A back end says what an expert's repacked *parts* take ([`Layers`]) and how to fill
//! one. It then asks a [`HostCache`] for each layer's experts if it computes on the host, and a
//! [`DeviceCache`] if they must cross a bus. Only where weights lie changes, never any arithmetic.

mod device;
mod host;
mod layers;
mod readers;
mod slots;
mod trust;

use std::ops::{Add, Sub};

pub use device::{DeviceCache, Fetched};
pub use host::HostCache;
pub use layers::{ExpertId, Layer, Layers};

/// How many routed experts the caches in front of the checkpoint hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertBudget {
    /// Slots on the device. It gets [`ExpertFootprint::least`] if this is less.
    pub device: usize,
    /// Likewise on the host, if that is not the device.
    pub host: usize,
}

/// What a cache of experts would cost. All is zero if there are none to stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertFootprint {
    /// Bytes of a slot.
    pub slot: u64,
    /// The fewest slots that a cache can have.
    pub least: usize,
    /// The routed experts of all layers.
    pub count: usize,
    /// Whether the host has memory apart from the device's, for a second cache.
    pub crosses_bus: bool,
}

/// What a back end's caches of experts have done since it was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// How often a step needed an expert, for however many of its tokens.
    pub uses: u64,
    /// How often the device had kept that expert from an earlier step.
    pub hits: u64,
    /// How often it was being read, or had been, because an early router had guessed it.
    pub prefetched: u64,
    /// Bytes of experts that were read from the checkpoint, at their repacked size.
    pub bytes_read: u64,
    /// Bytes that went from the host to the device.
    pub bytes_copied: u64,
}

impl Traffic {
    /// The share of uses that were hits, if there were any uses.
    pub fn hit_rate(&self) -> Option<f64> {
        (self.uses > 0).then(|| self.hits as f64 / self.uses as f64)
    }

    fn combine(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            uses: join(self.uses, other.uses),
            hits: join(self.hits, other.hits),
            prefetched: join(self.prefetched, other.prefetched),
            bytes_read: join(self.bytes_read, other.bytes_read),
            bytes_copied: join(self.bytes_copied, other.bytes_copied),
        }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

/// What happened since an earlier reading.
impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}
