//! Continuous batching over a paged cache, with steps queued ahead of the one being read.
//!
//! Requests are served oldest first. One that finds no page for its next token pre-empts the
//! youngest, and since the cache holds a whole context, the oldest always gets through. Every
//! other step reads the shortest prompts first, and those that fit may pass one that waits for
//! pages, so that none waits long behind a far longer one.

mod admission;
mod encoding;
mod masks;
mod step;

use std::{collections::VecDeque, sync::Arc};

use volano_program::{
    Backend, BackendError, Capacity, Device, Program, Progress, SlotId, Step, Timing,
};

use crate::cache::Cache;
use crate::guide::Debt;
use crate::job::{Bounds, Job};
use crate::layout::Layout;
use crate::running::{Receipt, Running};
use crate::speculation::{Evidence, StepCost};
use crate::status::Status;
use crate::{EngineError, Gallery, Health, Request, RequestError, Statistics, Stream};

/// How busy a scheduler is. What only the prefix cache keeps is not in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Requests without a slot.
    pub waiting: usize,
    /// Slots in use.
    pub slots: usize,
    /// Cache pages in use.
    pub pages: usize,
    /// Pages for layers with a window in use.
    pub window_pages: usize,
    /// Snapshots being written.
    pub snapshots: usize,
    /// Steps submitted and not yet read.
    pub queued_steps: usize,
}

/// The engine's core. It has no thread of its own, and unless there are images or slow constraints,
/// the same calls give the same steps.
pub struct Scheduler {
    backend: Box<dyn Backend>,
    capacity: Capacity,
    pub(crate) bounds: Bounds,
    pub(crate) status: Arc<Status>,
    cache: Cache,
    gallery: Option<Gallery>,
    cost: StepCost,
    free_slots: Vec<SlotId>,
    /// Oldest first.
    waiting: VecDeque<Job>,
    /// By rank, which is oldest first too.
    running: Vec<Running>,
    next_rank: u64,
    /// For each sampled step that has not been read, a receipt for each row.
    queued: VecDeque<Vec<Receipt>>,
    last_step: Step,
    /// Whether the next step serves the shortest prompts first, as every other one does.
    favours_short: bool,
    /// The rank from which sequences next sit a step out, when they take turns.
    next_to_rest: u64,
    /// What constraints that have left still owe for their masks.
    unpaid: Debt,
}

impl Scheduler {
    /// Loads `program` onto `device`. A [`crate::Plan`] gives a capacity that fits.
    pub fn load(
        device: &dyn Device,
        program: &Program,
        capacity: &Capacity,
        progress: Progress<'_>,
    ) -> Result<Self, BackendError> {
        Ok(Self::new(device.load(program, capacity, progress)?, program, capacity))
    }

    /// Takes over a back end that was loaded with `program` and `capacity`.
    ///
    /// # Panics
    /// If a step has fewer prompt tokens or outputs than [`Program::prompt_alignment`], which no
    /// [`crate::Plan`] does.
    pub fn new(backend: Box<dyn Backend>, program: &Program, capacity: &Capacity) -> Self {
        let layout = Layout::of(program);
        let fits = capacity.prompt_tokens.min(capacity.outputs) >= layout.alignment;
        assert!(fits, "a step has no room for the program's smallest chunk");
        Self {
            capacity: *capacity,
            bounds: Bounds {
                context: layout.longest(capacity),
                vocabulary: program.vocabulary().min(program.token_ids()),
                layout,
                image_tokens: 0,
                chunk: layout.longest_chunk(capacity),
                scored_chunk: layout.longest_chunk(capacity).min(capacity.outputs),
                shares_replies: backend.kinds_agree(),
                evidence: program.drafter().map(Evidence::of),
            },
            cost: StepCost::new(program, capacity.experts, backend.token_cost()),
            backend,
            status: Arc::new(Status::new(capacity.slots)),
            cache: Cache::new(layout, capacity),
            gallery: None,
            free_slots: (0..capacity.slots as u32).rev().map(SlotId).collect(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            next_rank: 0,
            queued: VecDeque::new(),
            last_step: Step::default(),
            favours_short: false,
            next_to_rest: 0,
            unpaid: Debt::default(),
        }
    }

    /// Queues a request, however many wait. Its events come as the scheduler is ticked.
    pub fn submit(&mut self, request: Request) -> Result<Stream, RequestError> {
        let (job, stream) = Job::new(request, self.bounds, || self.status.ticket(usize::MAX))?;
        self.enqueue(job);
        Ok(stream)
    }

    /// Fills the device's queue, then waits for the oldest step and sends its events.
    pub fn tick(&mut self) {
        self.tick_before(usize::MAX);
    }

    /// Ticks until nothing is left to do at positions before `horizon`, and leaves the device
    /// idle. This lines sequences up, so that prefill and decode can be timed apart.
    pub fn run_to(&mut self, horizon: usize) {
        while self.tick_before(horizon) {}
    }

    /// The last step, and what each kind of op takes in it. This is for after [`Self::run_to`], and
    /// spoils the replies that the step was part of.
    pub fn profile(&mut self) -> Result<(&Step, Vec<Timing>), BackendError> {
        Ok((&self.last_step, self.backend.profile()?))
    }

    /// Its load and its totals.
    pub fn statistics(&self) -> Statistics {
        self.status.statistics()
    }

    /// Whether a tick would do nothing.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// What is in use now.
    pub fn in_use(&self) -> Load {
        Load {
            waiting: self.waiting.len(),
            slots: self.capacity.slots - self.free_slots.len(),
            pages: self.cache.pages.held(),
            window_pages: self.cache.window_pages.held(),
            snapshots: self.cache.snapshots.held(),
            queued_steps: self.queued.len(),
        }
    }

    pub(crate) fn enqueue(&mut self, mut job: Job) {
        match self.status.health() {
            Health::Failed(error) => job.fail(error),
            _ => self.waiting.push_back(job),
        }
    }

    /// Fails every request, now and from now on.
    pub(crate) fn fail(&mut self, error: EngineError) {
        self.status.fail(error.clone());
        let running = self.running.drain(..).map(|one| one.job);
        running.chain(self.waiting.drain(..)).for_each(|mut job| job.fail(error.clone()));
        self.queued.clear();
    }

    /// Returns whether anything moved.
    fn tick_before(&mut self, horizon: usize) -> bool {
        self.advance(horizon).unwrap_or_else(|error| {
            self.fail(EngineError::Device(Arc::new(error)));
            false
        })
    }

    fn advance(&mut self, horizon: usize) -> Result<bool, BackendError> {
        self.waiting.retain(|job| !job.is_over());
        let mut moved = self.release()?;
        let mut has_read = false;
        // A step whose masks wait for a token reads the steps before it. Nothing more is read
        // then, so that the next forward pass is queued before the host waits again.
        while !has_read
            && self.queued.len() < self.capacity.queued_steps
            && let Some(forward) = self.forward(horizon)?
        {
            has_read = self.read_for_masks(&forward.receipts)?;
            self.sample(forward)?;
        }
        self.report_load();
        moved |= self.tend_gallery(!moved && !has_read && self.queued.is_empty());
        moved |= has_read || self.read()?;
        moved |= self.release()?;
        self.report_load();
        Ok(moved || self.await_slow_masks())
    }

    fn report_load(&self) {
        let load = (self.running.len(), self.cache.usage(), self.backend.traffic());
        self.status.note(|all| (all.running, all.cache_use, all.experts) = load);
    }

    /// The place in `running` of the sequence with this rank, if it is there.
    fn place(&self, rank: u64) -> Option<usize> {
        self.running.binary_search_by_key(&rank, |one| one.rank).ok()
    }
}
