//! Decides where a constraint's masks are worked out. A step waits for the masks of its rows, so a
//! constraint that is slow goes aside: its sequence sits out steps until a thread has its mask.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use volano_program::TokenId;

use crate::constraint::{Follower, Masks};
use crate::{Constraint, ConstraintError};

/// So much of a step's masks is hidden by its forward pass, or too little to matter.
const FREE: Duration = Duration::from_millis(1);
/// The rest is owed so many times over, and paid off as time passes. Others then wait for a
/// constraint for a fifth of the time at most.
const INTEREST: u32 = 5;
/// A constraint that owes more is slow. Ordinary grammars have a slow mask now and then.
const CREDIT: Duration = Duration::from_millis(100);
const MOST_OWED: Duration = Duration::from_secs(10);

/// Time that is owed for slow masks.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Debt {
    paid_at: Option<Instant>,
}

impl Debt {
    pub fn add(&mut self, more: Duration) {
        self.paid_at = Some(Instant::now() + (self.left() + more).min(MOST_OWED));
    }

    fn left(self) -> Duration {
        self.paid_at.map_or(Duration::ZERO, |at| at.saturating_duration_since(Instant::now()))
    }
}

pub(crate) struct Guide {
    follower: Arc<Mutex<Follower>>,
    debt: Debt,
    /// The part of it that comes of masks for which other sequences waited.
    debt_to_others: Debt,
    is_aside: bool,
    /// The thread that works out the next token's mask, or has done so.
    errand: Option<JoinHandle<(Masks, Duration)>>,
    /// Whether that thread was still at work when the step was chosen.
    is_pending: bool,
}

impl Guide {
    pub fn new(constraint: Box<dyn Constraint>) -> Self {
        Self {
            follower: Arc::new(Mutex::new(Follower::new(constraint))),
            debt: Debt::default(),
            debt_to_others: Debt::default(),
            is_aside: false,
            errand: None,
            is_pending: false,
        }
    }

    /// Starts from what earlier constraints left unpaid. Else a client could hold up every step, by
    /// sending a new request whenever its last one went aside.
    pub fn inherit(&mut self, unpaid: Debt) {
        self.debt = self.debt.max(unpaid);
    }

    /// What it leaves unpaid as its sequence gives up its slot.
    pub fn bequeath(&mut self) -> Duration {
        mem::take(&mut self.debt_to_others).left()
    }

    /// Goes aside if it is slow and `has_company`. Its next mask is then started, once it is told
    /// the `whole_reply` that the device has sampled.
    pub fn tend(&mut self, has_company: bool, whole_reply: Option<&[TokenId]>) {
        self.is_aside = has_company && self.debt.left() > CREDIT;
        if let Some(reply) = whole_reply.filter(|_| self.is_aside && self.errand.is_none()) {
            let (follower, reply) = (self.follower.clone(), reply.to_vec());
            let work = move || timed_masks(&follower, &reply, &[]);
            self.errand = thread::Builder::new().spawn(work).ok();
            // If the system has no thread for it, the step waits after all.
            self.is_aside = self.errand.is_some();
        }
        self.is_pending = self.errand.as_ref().is_some_and(|errand| !errand.is_finished());
    }

    /// The most drafts that its next row may have, unless it may not have a row yet.
    pub fn most_drafts(&self) -> Option<usize> {
        match &self.errand {
            Some(_) => (!self.is_pending).then_some(0),
            None => (!self.is_aside).then_some(usize::MAX),
        }
    }

    /// Whether it sat the last step out for a mask that was under way.
    pub fn is_pending(&self) -> bool {
        self.is_pending
    }

    /// See [`Follower::masks`].
    pub fn masks(&mut self, reply: &[TokenId], drafts: &[TokenId], has_company: bool) -> Masks {
        let holds_others_up = has_company && self.errand.is_none();
        let (masks, took) = match self.errand.take() {
            Some(errand) => errand.join().expect("a follower catches its constraint's panics"),
            None => timed_masks(&self.follower, reply, drafts),
        };
        let charge = took.saturating_sub(FREE) * INTEREST;
        self.debt.add(charge);
        if holds_others_up {
            self.debt_to_others.add(charge);
        }
        masks
    }

    /// See [`Follower::failure_at`].
    pub fn failure_at(&self, index: usize) -> Option<ConstraintError> {
        lock(&self.follower).failure_at(index)
    }
}

fn timed_masks(
    follower: &Mutex<Follower>,
    reply: &[TokenId],
    drafts: &[TokenId],
) -> (Masks, Duration) {
    let start = Instant::now();
    (lock(follower).masks(reply, drafts), start.elapsed())
}

fn lock(follower: &Mutex<Follower>) -> MutexGuard<'_, Follower> {
    follower.lock().unwrap_or_else(PoisonError::into_inner)
}
