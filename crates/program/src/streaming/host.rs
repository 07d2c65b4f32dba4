//! Repacked experts in the host's memory, in front of the checkpoint.

use std::{
    mem,
    ops::DerefMut,
    sync::{Arc, Condvar, Mutex, PoisonError, RwLock, RwLockReadGuard},
    thread::{self, JoinHandle},
};

use super::readers::{Part, Shared, State};
use super::{ExpertId, Layers, Traffic, slots::Slots, trust::Trust};
use crate::{BackendError, EncodedRows, LoadProgress, WeightError};

/// Readers beyond one for each core, which keep the disk busy while the others repack.
const WAITING_READERS: usize = 2;
const MOST_READERS: usize = 24;

/// A cache whose slots are buffers of type `M`, one for each part, filled by threads of its own.
///
/// For each layer in turn, [`Self::request`] its experts, perhaps [`Self::guess`] those of the next,
/// and compute each group of [`Self::arrivals`] while the rest are read.
pub struct HostCache<M> {
    shared: Arc<Shared<M>>,
    readers: Vec<JoinHandle<()>>,
    guesses: Vec<Guess>,
    trust: Trust,
    has_given_hits: bool,
}

/// An expert that is pinned until the next request.
struct Guess {
    id: ExpertId,
    /// Its [`Trust::grade`], if it was not cached.
    grade: Option<usize>,
}

impl<M: DerefMut<Target = [u8]> + Send + Sync + 'static> HostCache<M> {
    /// A cache of [`Layers::slots`] for `allowed`. It starts empty, unless it holds every expert.
    ///
    /// `allocate` makes a buffer of at least so many bytes, for each part of one slot after
    /// another. `fill` repacks one part of an expert over stale bytes. It should read into the rows
    /// that it is lent, and as many at once as it can, since each read goes to the disk.
    pub fn new(
        layers: Layers,
        allowed: usize,
        mut allocate: impl FnMut(usize) -> Result<M, BackendError>,
        fill: impl Fn(ExpertId, usize, &mut EncodedRows, &mut [u8]) -> Result<(), WeightError>
        + Send
        + Sync
        + 'static,
        progress: &dyn Fn(LoadProgress),
    ) -> Result<Self, BackendError> {
        let (count, sizes) = (layers.slots(allowed), layers.slot_parts());
        let slot = |_| sizes.iter().map(|&bytes| allocate(bytes).map(RwLock::new)).collect();
        let state = State {
            slots: Slots::new(&layers, count),
            parts: vec![vec![Part::Missing; sizes.len()]; count],
            queue: Default::default(),
            awaited: Vec::new(),
            failures: Vec::new(),
            traffic: Traffic::default(),
            is_closing: false,
        };
        let shared = Arc::new(Shared {
            memory: (0..count).map(slot).collect::<Result<_, _>>()?,
            layers,
            fill: Box::new(fill),
            state: Mutex::new(state),
            queued: Condvar::new(),
            filled: Condvar::new(),
        });
        let mut cache = Self {
            shared,
            readers: Vec::new(),
            guesses: Vec::new(),
            trust: Trust::new(),
            has_given_hits: false,
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..MOST_READERS.min(cores + WAITING_READERS) {
            let (shared, builder) = (cache.shared.clone(), thread::Builder::new());
            let reader = builder.name("volano-experts".to_owned()).spawn(move || shared.serve());
            cache.readers.push(reader.map_err(|error| {
                BackendError::Device(format!("cannot start a thread: {error}").into())
            })?);
        }
        if count == cache.layers().footprint(false).count {
            cache.read_all(progress)?;
        }
        Ok(cache)
    }
}

impl<M> HostCache<M> {
    /// What it caches.
    pub fn layers(&self) -> &Layers {
        &self.shared.layers
    }

    /// Starts to read what is missing of the experts that have any `uses`, which are
    /// [`super::Layer::tally`]'s. They stay in place until the next request.
    pub fn request(&mut self, layer: usize, uses: &[u32]) {
        let mut state = self.shared.lock();
        state.queue.clear();
        state.failures.clear();
        state.awaited = state.slots.begin(layer, uses);
        for id in state.awaited.clone() {
            state.traffic.uses += 1;
            let is_new = |guess: &Guess| guess.id == id && guess.grade.is_some();
            if state.slots.slot(id).is_some() && self.guesses.iter().any(is_new) {
                state.traffic.prefetched += 1;
            } else if state.is_ready(id) {
                state.traffic.hits += 1;
            }
            state.enqueue(id);
        }
        for Guess { id, grade } in self.guesses.drain(..) {
            state.slots.unpin(id);
            let was_right = id.layer == layer && uses[id.expert] > 0;
            grade.into_iter().for_each(|grade| self.trust.note(grade, was_right));
        }
        self.has_given_hits = false;
        if !state.queue.is_empty() {
            self.shared.queued.notify_one();
        }
    }

    /// Reads these experts of a later layer, likeliest first, with whatever time and room the
    /// request leaves, unless guesses like them have mostly been wrong. The next request drops those
    /// that have not begun.
    pub fn guess(&mut self, layer: usize, experts: impl IntoIterator<Item = usize>) {
        let mut state = self.shared.lock();
        let mut seen = vec![false; self.shared.layers[layer].experts];
        // The request must always find room, so guesses may pin no more than it leaves.
        let room = self.shared.memory.len().saturating_sub(state.slots.wanted());
        let new = experts.into_iter().filter(|&expert| !mem::replace(&mut seen[expert], true));
        let new: Vec<_> = new.take(room.saturating_sub(self.guesses.len())).collect();
        for (index, &expert) in new.iter().enumerate() {
            let id = ExpertId { layer, expert };
            let grade = state.slots.slot(id).is_none().then(|| Trust::grade(index, new.len()));
            self.guesses.push(Guess { id, grade });
            state.slots.pin(id);
            if grade.is_none_or(|grade| self.trust.allows(grade)) {
                state.enqueue(id);
            }
        }
        if !state.queue.is_empty() {
            self.shared.queued.notify_one();
        }
    }

    /// Some more of the requested experts, in the order of their indices, or `None` after the
    /// last. First come those that were there, and then at least half of the rest each time.
    pub fn arrivals(&mut self) -> Option<Vec<usize>> {
        let mut state = self.shared.lock();
        let is_first = !mem::replace(&mut self.has_given_hits, true);
        while !state.awaited.is_empty() {
            let (ready, rest): (Vec<_>, Vec<_>) =
                state.awaited.iter().partition(|&&id| state.is_ready(id));
            if ready.len() >= if is_first { 1 } else { rest.len() } {
                state.awaited = rest;
                return Some(ready.iter().map(|id| id.expert).collect());
            }
            state = self.shared.filled.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    /// After the last arrival, the requested experts that could not be read. A row with a token
    /// that chose one ends in [`crate::Fault::Unreadable`]. The next request tries them afresh.
    pub fn unreadable(&self) -> Vec<usize> {
        self.shared.lock().failures.iter().map(|failure| failure.0).collect()
    }

    /// The buffer that starts with a part of an expert.
    ///
    /// # Panics
    /// If the expert has not arrived since the last request.
    pub fn part(&self, id: ExpertId, part: usize) -> RwLockReadGuard<'_, M> {
        let slot = self.shared.lock().slots.slot(id).expect("the expert has arrived");
        self.shared.memory[slot][part].read().unwrap_or_else(PoisonError::into_inner)
    }

    /// What it has done since it was made.
    pub fn traffic(&self) -> Traffic {
        self.shared.lock().traffic
    }

    fn read_all(&mut self, progress: &dyn Fn(LoadProgress)) -> Result<(), WeightError> {
        let layers = self.layers().clone();
        let sizes = layers.iter().map(|layer| layer.experts * layer.parts.iter().sum::<usize>());
        let total = sizes.sum::<usize>() as u64;
        for (index, layer) in layers.iter().enumerate() {
            self.request(index, &vec![1; layer.experts]);
            while self.arrivals().is_some() {}
            self.shared.lock().failures.pop().map_or(Ok(()), |(_, error)| Err(error))?;
            progress(LoadProgress::Weights { done: self.traffic().bytes_read, total });
        }
        self.shared.lock().traffic = Traffic::default();
        Ok(())
    }
}

impl<M> Drop for HostCache<M> {
    fn drop(&mut self) {
        self.shared.lock().is_closing = true;
        self.shared.queued.notify_all();
        // A reader catches its own panics, so there is nothing to learn here.
        self.readers.drain(..).for_each(|reader| _ = reader.join());
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Layer, *};

    const EXPERTS: usize = 400;

    /// Two layers, whose experts are parts of one byte and of two that spell their ids.
    fn cache() -> HostCache<Vec<u8>> {
        let layer =
            Layer { op: 0, experts: EXPERTS, chosen: 1, parts: vec![1, 2], next_router: None };
        let fill = |id: ExpertId, part: usize, _: &mut EncodedRows, memory: &mut [u8]| {
            memory
                .copy_from_slice([&[id.layer as u8][..], &(id.expert as u16).to_le_bytes()][part]);
            Ok(())
        };
        HostCache::new(Layers(vec![layer; 2]), 0, |bytes| Ok(vec![0; bytes]), fill, &drop).unwrap()
    }

    /// Chooses `expert` in both layers, with a `guess` between them that is given all the time that
    /// it needs. Returns whether that was read.
    fn step(cache: &mut HostCache<Vec<u8>>, expert: usize, guess: usize) -> bool {
        let choose = |cache: &mut HostCache<Vec<u8>>, layer: usize| {
            cache.request(layer, &cache.layers()[layer].tally([expert]));
            assert_eq!((cache.arrivals(), cache.arrivals()), (Some(vec![expert]), None));
            let parts = [0, 1].map(|part| cache.part(ExpertId { layer, expert }, part).clone());
            assert_eq!(parts.concat(), [layer as u8, expert as u8, (expert >> 8) as u8]);
        };
        choose(cache, 0);
        cache.guess(1, [guess]);
        let is_busy = |state: &State| {
            !state.queue.is_empty() || state.parts.concat().contains(&Part::Loading)
        };
        while is_busy(&cache.shared.lock()) {
            thread::yield_now();
        }
        let was_read = cache.shared.lock().is_ready(ExpertId { layer: 1, expert: guess });
        choose(cache, 1);
        was_read
    }

    #[test]
    fn guesses_are_read_while_they_are_mostly_right() {
        let mut cache = cache();
        assert!((0..10).all(|expert| step(&mut cache, expert, expert)));
        let Traffic { uses, hits, prefetched, bytes_read, .. } = cache.traffic();
        assert_eq!([uses, hits, prefetched, bytes_read], [20, 0, 10, 60]);

        let wrong: Vec<_> = (10..60).map(|expert| step(&mut cache, expert, expert + 200)).collect();
        assert!(wrong[0] && !wrong[49]);
        let right: Vec<_> = (60..110).map(|expert| step(&mut cache, expert, expert)).collect();
        assert!(!right[0] && right[49]);
    }
}
