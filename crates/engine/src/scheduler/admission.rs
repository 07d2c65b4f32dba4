//! How jobs get a slot and pages, and how they give them back.

use volano_program::{BackendError, Holder, PAGE_TOKENS, SlotId};

use super::Scheduler;
use crate::cache::{Found, Lease, Marks};
use crate::job::{Job, Leader};
use crate::running::Running;

impl Scheduler {
    /// Gives slots to waiting jobs in turn, each with the pages for all its known tokens. A job
    /// can be passed while another computes its prefix, and at times while it lacks pages.
    pub(super) fn admit(&mut self) -> Result<(), BackendError> {
        // A pre-empted job goes back to the head of the queue, and none may pass it.
        if self.waiting.is_empty() || self.running.iter().any(|one| one.preempted) {
            return Ok(());
        }
        // Once a job is being passed for its size, the most tokens of one that is sure to fit.
        let (mut index, mut fitting) = (0, None);
        while let Some(&slot) = self.free_slots.last()
            && let Some(job) = self.waiting.get(index)
        {
            if fitting.is_some_and(|fitting| job.known() > fitting)
                || job.leader.is_some_and(|leader| self.is_computing(leader))
            {
                index += 1;
                continue;
            }
            let found = self.cache.find(job);
            if let Some(leader) = self.leader(job, &found) {
                self.follow(index, leader);
                continue;
            }
            let (positions, spare) = (job.known(), self.spare());
            match Lease::open(&mut self.cache, &found, positions, spare) {
                Ok(lease) => {
                    let job = self.waiting.remove(index).expect("it was just looked at");
                    self.free_slots.pop();
                    self.start(job, slot, lease, &found)?;
                }
                Err(lacking) if fitting.is_none() && self.may_be_passed(index, lacking) => {
                    let pages = self.cache.pages.available().saturating_sub(spare[0]);
                    (index, fitting) = (index + 1, Some(pages * PAGE_TOKENS));
                }
                Err(_) => break,
            }
        }
        Ok(())
    }

    /// Takes back the slots and pages of sequences that have left, and returns whether any had.
    pub(super) fn release(&mut self) -> Result<bool, BackendError> {
        let left: Vec<_> = self.running.extract_if(.., |one| one.has_left()).collect();
        let has_any = !left.is_empty();
        let mut copied = Ok(());
        for one in left.into_iter().rev() {
            let (slot, preempted) = (one.slot, one.preempted);
            let (mut job, snapshot) = one.close(&mut self.cache);
            if let Some(snapshot) = snapshot {
                let (from, to) = (Holder::Slot(slot), Holder::Snapshot(snapshot));
                copied = copied.and_then(|()| self.backend.copy_state(from, to));
            }
            self.free_slots.push(slot);
            job.guide.iter_mut().for_each(|guide| self.unpaid.add(guide.bequeath()));
            if !job.is_over() {
                if preempted {
                    job.preempted();
                }
                self.waiting.push_front(job);
            }
        }
        copied.map(|()| has_any)
    }

    fn start(
        &mut self,
        mut job: Job,
        slot: SlotId,
        lease: Lease,
        found: &Found,
    ) -> Result<(), BackendError> {
        let mut marks = Marks::default();
        if self.cache.keeps_state() {
            marks = Marks::new(&job.hints, found);
            // The same prompt can go on only from before its last token. That is worth a cut
            // only to one that is scored, which is sure to come back there.
            if !self.cache.layout.is_recurrent || !job.unscored.is_empty() {
                marks.add(job.sequence.prompt.len() - 1);
            }
            for position in job.hints.lasting().chain([found.position()]) {
                self.cache.refresh(found, position);
            }
        }
        job.admitted(found.position());
        job.guide.iter_mut().for_each(|guide| guide.inherit(self.unpaid));
        let marks = marks.avoiding(&job.images);
        let one = Running::new(job, self.next_rank, slot, lease, marks, self.cache.layout);
        self.next_rank += 1;
        self.backend.admit(slot, &self.running.push_mut(one).job.sequence)?;
        match self.cache.snapshot(found) {
            Some(snapshot) => {
                self.backend.copy_state(Holder::Snapshot(snapshot), Holder::Slot(slot))
            }
            None => Ok(()),
        }
    }

    /// The pages and the window pages to leave for running sequences, so that a job is not
    /// pre-empted as soon as it starts.
    fn spare(&self) -> [usize; 2] {
        let growing = self.running.iter().filter(|one| one.may_grow()).count();
        let owed: usize = self.running.iter().map(|one| one.lease.window_pages_owed()).sum();
        [growing, if self.cache.layout.has_window() { growing + owed } else { 0 }]
    }

    /// Whether others may pass a waiting job that is `lacking` so many pages. They may for as long
    /// as it would not fit without them either, so that they cannot starve it.
    fn may_be_passed(&mut self, index: usize, lacking: usize) -> bool {
        let job = &mut self.waiting[index];
        let first = *job.passed_from.get_or_insert(self.next_rank);
        let passers = self.running.iter().filter(|one| one.rank >= first);
        let taken = passers.map(|one| one.lease.room() / PAGE_TOKENS + usize::from(one.may_grow()));
        !job.has_started() && taken.sum::<usize>() < lacking
    }

    /// The running sequence that is about to put the most of `job`'s prompt in the cache.
    fn leader(&self, job: &Job, found: &Found) -> Option<Leader> {
        if self.cache.layout.is_recurrent && !self.cache.keeps_state() {
            return None;
        }
        let leaders = self.running.iter().rev().filter_map(|one| {
            let cached = one.lease.published().max(found.position());
            Some(Leader { rank: one.rank, position: job.shared_with(&one.job, cached)? })
        });
        leaders.max_by_key(|leader| leader.position)
    }

    /// Has a waiting job wait for `leader`.
    fn follow(&mut self, index: usize, leader: Leader) {
        self.waiting[index].leader = Some(leader);
        if let Some(place) = self.place(leader.rank) {
            self.running[place].lead_to(leader.position, self.cache.keeps_state());
        }
    }

    /// Whether it is still running, and has yet to get there.
    fn is_computing(&self, leader: Leader) -> bool {
        let published = |place: usize| self.running[place].lease.published();
        self.place(leader.rank).is_some_and(|place| published(place) < leader.position)
    }
}
