//! What other threads may know of a scheduler. Reading it never waits for a step.

use std::sync::{
    Arc, Mutex, OnceLock, PoisonError,
    atomic::{
        AtomicBool, AtomicU64, AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
};

use flume::{Receiver, Sender};
use volano_program::Traffic;

use crate::{EngineError, RequestError};

/// Whether an engine takes requests.
#[derive(Clone, Debug)]
pub enum Health {
    /// It does.
    Serving,
    /// It finishes those that it has, and refuses others.
    Draining,
    /// Every request fails with this error.
    Failed(EngineError),
}

/// An engine's load now, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Statistics {
    /// Requests that have a slot.
    pub running: usize,
    /// Requests that wait for one.
    pub waiting: usize,
    /// The share of the fuller page pool that running requests hold, from 0 to 1. Pages that only
    /// the prefix cache keeps count as free.
    pub cache_use: f64,
    /// Tokens of the prompts that have been read to their end, cached ones included.
    pub prompt_tokens: u64,
    /// Tokens of replies.
    pub generated_tokens: u64,
    /// How often a request gave up its pages to an older one.
    pub preemptions: u64,
    /// Prompt tokens that were looked up in the prefix cache.
    pub prefix_queries: u64,
    /// Those that were found.
    pub prefix_hits: u64,
    /// Rows that had drafts.
    pub drafted_rows: u64,
    /// The drafts in them.
    pub draft_tokens: u64,
    /// Those that were accepted.
    pub accepted_tokens: u64,
    /// What the caches of streamed experts have done. It is all zero if none are streamed.
    pub experts: Traffic,
}

#[derive(Default)]
pub(crate) struct Totals {
    pub prompt_tokens: AtomicU64,
    pub generated_tokens: AtomicU64,
    pub preemptions: AtomicU64,
    pub prefix_queries: AtomicU64,
    pub prefix_hits: AtomicU64,
    pub drafted_rows: AtomicU64,
    pub draft_tokens: AtomicU64,
    pub accepted_tokens: AtomicU64,
}

pub(crate) struct Status {
    totals: Totals,
    pub slots: usize,
    /// Requests that are accepted and not over.
    tickets: AtomicUsize,
    running: AtomicUsize,
    /// The bits of an `f64`.
    cache_use: AtomicU64,
    /// Locked only to be copied.
    traffic: Mutex<Traffic>,
    draining: AtomicBool,
    failure: OnceLock<EngineError>,
    /// Nothing is ever sent: dropping this wakes all who wait on `stopped`.
    stop: Mutex<Option<Sender<()>>>,
    stopped: Receiver<()>,
}

impl Status {
    pub fn new(slots: usize) -> Self {
        let (stop, stopped) = flume::bounded(0);
        Self {
            totals: Totals::default(),
            slots,
            tickets: AtomicUsize::new(0),
            running: AtomicUsize::new(0),
            cache_use: AtomicU64::new(0),
            traffic: Mutex::default(),
            draining: AtomicBool::new(false),
            failure: OnceLock::new(),
            stop: Mutex::new(Some(stop)),
            stopped,
        }
    }

    /// A place for a request, unless `limit` of them already wait behind a full set of slots.
    pub fn ticket(self: &Arc<Self>, limit: usize) -> Result<Ticket, RequestError> {
        let ahead = self.tickets.fetch_add(1, SeqCst);
        let ticket = Ticket(self.clone());
        if self.draining.load(SeqCst) {
            Err(RequestError::Draining)
        } else if ahead >= self.slots.saturating_add(limit) {
            Err(RequestError::QueueFull { limit })
        } else {
            Ok(ticket)
        }
    }

    pub fn set_load(&self, running: usize, cache_use: f64) {
        self.running.store(running, Relaxed);
        self.cache_use.store(cache_use.to_bits(), Relaxed);
    }

    pub fn set_traffic(&self, traffic: Traffic) {
        *self.traffic.lock().unwrap_or_else(PoisonError::into_inner) = traffic;
    }

    pub fn statistics(&self) -> Statistics {
        let accepted = self.tickets.load(Relaxed);
        // A request that is over keeps its slot until its queued rows are back.
        let running = self.running.load(Relaxed).min(accepted);
        Statistics {
            running,
            waiting: accepted - running,
            cache_use: f64::from_bits(self.cache_use.load(Relaxed)),
            prompt_tokens: self.totals.prompt_tokens.load(Relaxed),
            generated_tokens: self.totals.generated_tokens.load(Relaxed),
            preemptions: self.totals.preemptions.load(Relaxed),
            prefix_queries: self.totals.prefix_queries.load(Relaxed),
            prefix_hits: self.totals.prefix_hits.load(Relaxed),
            drafted_rows: self.totals.drafted_rows.load(Relaxed),
            draft_tokens: self.totals.draft_tokens.load(Relaxed),
            accepted_tokens: self.totals.accepted_tokens.load(Relaxed),
            experts: *self.traffic.lock().unwrap_or_else(PoisonError::into_inner),
        }
    }

    pub fn health(&self) -> Health {
        match self.failure.get() {
            Some(error) => Health::Failed(error.clone()),
            None if self.draining.load(SeqCst) => Health::Draining,
            None => Health::Serving,
        }
    }

    pub fn drain(&self) {
        self.draining.store(true, SeqCst);
        if self.tickets.load(SeqCst) == 0 {
            self.stop();
        }
    }

    pub fn fail(&self, error: EngineError) {
        self.failure.get_or_init(|| error);
        self.stop();
    }

    pub async fn stopped(&self) {
        let _ = self.stopped.recv_async().await;
    }

    fn stop(&self) {
        self.stop.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

/// A request's place in the engine, which it gives up when this is dropped.
pub(crate) struct Ticket(Arc<Status>);

impl Ticket {
    pub fn count(&self, total: fn(&Totals) -> &AtomicU64, amount: usize) {
        total(&self.0.totals).fetch_add(amount as u64, Relaxed);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.0.tickets.fetch_sub(1, SeqCst) == 1 && self.0.draining.load(SeqCst) {
            self.0.stop();
        }
    }
}
