//! Continuous batching over a paged cache, with steps queued ahead of the one being read.
//!
//! Requests are served oldest first. One that finds no page for its next token pre-empts the
//! youngest, and since the cache holds a whole context, the oldest always gets through.

use std::{collections::VecDeque, sync::Arc};

use volano_program::{
    Backend, BackendError, Capacity, Device, LoadProgress, PAGE_TOKENS, Program, Row, SlotId, Step,
    StepError,
};

use crate::job::{Bounds, Job};
use crate::pool::PagePool;
use crate::running::{Receipt, Room, Running};
use crate::{EngineError, Request, RequestError, Stream};

/// How busy a scheduler is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    /// Requests without a slot.
    pub waiting: usize,
    /// Slots in use.
    pub slots: usize,
    /// Cache pages in use.
    pub pages: usize,
    /// Steps submitted and not yet read.
    pub queued_steps: usize,
}

/// The engine's core. It has no thread, and the same calls always give the same steps.
pub struct Scheduler {
    backend: Box<dyn Backend>,
    capacity: Capacity,
    bounds: Bounds,
    pages: PagePool,
    free_slots: Vec<SlotId>,
    /// Oldest first.
    waiting: VecDeque<Job>,
    /// By rank, which is oldest first too.
    running: Vec<Running>,
    next_rank: u64,
    /// For each queued step, a receipt for each row.
    queued: VecDeque<Vec<Receipt>>,
    failure: Option<EngineError>,
}

impl Scheduler {
    /// Loads `program` onto `device`. A [`crate::Plan`] gives a capacity that fits.
    pub fn load(
        device: &dyn Device,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self, BackendError> {
        Ok(Self::new(device.load(program, capacity, progress)?, program, capacity))
    }

    /// Takes over a back end that was loaded with `program` and `capacity`.
    pub fn new(backend: Box<dyn Backend>, program: &Program, capacity: &Capacity) -> Self {
        Self {
            backend,
            capacity: *capacity,
            bounds: Bounds {
                context: capacity.context.min(capacity.pages * PAGE_TOKENS),
                vocabulary: program.vocabulary().min(program.token_ids()),
            },
            pages: PagePool::new(capacity.pages),
            free_slots: (0..capacity.slots as u32).rev().map(SlotId).collect(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            next_rank: 0,
            queued: VecDeque::new(),
            failure: None,
        }
    }

    /// Queues a request. Its events come as the scheduler is ticked.
    pub fn submit(&mut self, request: Request) -> Result<Stream, RequestError> {
        let (job, stream) = Job::new(request, self.bounds)?;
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

    /// Whether a tick would do nothing.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// What is in use now.
    pub fn in_use(&self) -> Load {
        Load {
            waiting: self.waiting.len(),
            slots: self.capacity.slots - self.free_slots.len(),
            pages: self.capacity.pages - self.pages.free(),
            queued_steps: self.queued.len(),
        }
    }

    pub(crate) fn bounds(&self) -> Bounds {
        self.bounds
    }

    pub(crate) fn enqueue(&mut self, mut job: Job) {
        match &self.failure {
            Some(error) => job.fail(error.clone()),
            None => self.waiting.push_back(job),
        }
    }

    /// Returns whether anything moved.
    fn tick_before(&mut self, horizon: usize) -> bool {
        self.advance(horizon).unwrap_or_else(|error| {
            self.fail_all(EngineError::Device(Arc::new(error)));
            false
        })
    }

    fn advance(&mut self, horizon: usize) -> Result<bool, BackendError> {
        self.waiting.retain(|job| !job.is_over());
        self.release();
        while self.queued.len() < self.capacity.queued_steps && self.queue_step(horizon)? {}
        let received = self.receive()?;
        Ok(self.release() | received)
    }

    /// Submits a step, unless no sequence has a row for it.
    fn queue_step(&mut self, horizon: usize) -> Result<bool, BackendError> {
        let mut rows = self.fed_rows(horizon);
        self.admit()?;
        let mut room = Room::beside(rows.len(), &self.capacity);
        rows.extend(self.running.iter_mut().filter_map(|one| one.given_row(&mut room, horizon)));
        if rows.is_empty() {
            return Ok(false);
        }
        let (rows, receipts) = rows.into_iter().unzip();
        self.backend.forward(&Step { rows })?;
        self.backend.sample(&[])?;
        self.queued.push_back(receipts);
        Ok(true)
    }

    /// A row for each decoding sequence that has a page for it. The others sit this step out.
    fn fed_rows(&mut self, horizon: usize) -> Vec<(Row, Receipt)> {
        let mut rows = Vec::with_capacity(self.running.len());
        let mut oldest_starved = None;
        for one in self.running.iter_mut().filter(|one| one.wants_feeding(horizon)) {
            if self.pages.reserve(&mut one.pages, one.queued + 1) {
                rows.push(one.fed_row());
            } else {
                oldest_starved.get_or_insert(one.rank);
            }
        }
        // One that is leaving will free a page soon enough.
        if let Some(starved) = oldest_starved
            && !self.running.iter().any(Running::is_leaving)
            && let Some(youngest) = self.running.last_mut()
        {
            youngest.preempted = youngest.rank > starved;
        }
        rows
    }

    /// Gives slots to waiting jobs, each with the pages for all its known tokens.
    fn admit(&mut self) -> Result<(), BackendError> {
        // A pre-empted job goes back to the head of the queue, and none may pass it.
        if self.waiting.is_empty() || self.running.iter().any(|one| one.preempted) {
            return Ok(());
        }
        // With a page spare for each that may grow, a job is not pre-empted as soon as it starts.
        let mut spare = self.running.iter().filter(|one| one.may_grow()).count();
        while let Some(&slot) = self.free_slots.last()
            && let Some(job) = self
                .waiting
                .pop_front_if(|job| job.known().div_ceil(PAGE_TOKENS) + spare <= self.pages.free())
        {
            self.free_slots.pop();
            let mut pages = Vec::new();
            self.pages.reserve(&mut pages, job.known());
            let one = self.running.push_mut(Running::new(job, self.next_rank, slot, pages));
            self.next_rank += 1;
            spare += usize::from(one.may_grow());
            self.backend.admit(slot, &one.job.sequence)?;
        }
        Ok(())
    }

    /// Waits for the oldest step, if any is queued.
    fn receive(&mut self) -> Result<bool, BackendError> {
        let Some(receipts) = self.queued.pop_front() else { return Ok(false) };
        let outcomes = self.backend.receive()?;
        if outcomes.len() != receipts.len() {
            return Err(StepError("its outcomes do not match its rows").into());
        }
        for (receipt, outcome) in receipts.into_iter().zip(outcomes) {
            let index = self.running.partition_point(|one| one.rank < receipt.rank);
            self.running[index].settle(receipt, outcome);
        }
        Ok(true)
    }

    /// Takes back the slots and pages of sequences that have left, and returns whether any had.
    fn release(&mut self) -> bool {
        let before = self.running.len();
        for Running { mut job, slot, pages, .. } in
            self.running.extract_if(.., |one| one.has_left())
        {
            self.free_slots.push(slot);
            self.pages.release(pages);
            if !job.is_over() {
                job.preemptions += 1;
                self.waiting.push_front(job);
            }
        }
        self.running.len() < before
    }

    fn fail_all(&mut self, error: EngineError) {
        let running = self.running.drain(..).map(|one| one.job);
        running.chain(self.waiting.drain(..)).for_each(|mut job| job.fail(error.clone()));
        self.queued.clear();
        self.failure = Some(error);
    }
}
