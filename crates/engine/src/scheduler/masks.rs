//! The masks of constrained rows, which are worked out while their forward pass runs.

use std::{thread::sleep, time::Duration};

use rayon::prelude::*;
use volano_program::{BackendError, Mask};

use super::Scheduler;
use crate::guide::Guide;
use crate::running::{Purpose, Receipt};

/// How long a new request may go unnoticed while all that run wait for slow masks.
const PATIENCE: Duration = Duration::from_micros(500);

impl Scheduler {
    /// Returns whether a sequence is sitting out for its mask, and if so waits a little for it.
    pub(super) fn await_slow_masks(&self) -> bool {
        let mut guides = self.running.iter().filter_map(|one| one.job.guide.as_ref());
        let is_awaited = guides.any(Guide::is_pending);
        if is_awaited {
            sleep(PATIENCE);
        }
        is_awaited
    }

    /// Reads steps until the host has every token that the masks of these rows depend on, and
    /// returns whether it read any.
    pub(super) fn read_for_masks(&mut self, receipts: &[Receipt]) -> Result<bool, BackendError> {
        let mut has_read = false;
        for receipt in receipts {
            while let Some(place) = self.constrained(receipt)
                && receipt.purpose == Purpose::Feed
                && self.running[place].is_running_ahead()
                && self.read()?
            {
                has_read = true;
            }
        }
        Ok(has_read)
    }

    pub(super) fn masks(&mut self, receipts: &[Receipt]) -> Result<Vec<Mask>, BackendError> {
        let has_company = self.running.len() > 1;
        let mut rows = vec![None; self.running.len()];
        for (row, receipt) in receipts.iter().enumerate() {
            if let Some(place) = self.constrained(receipt) {
                let drafts =
                    if receipt.drafts > 0 { self.backend.drafts(row)? } else { Vec::new() };
                rows[place] = Some((row, drafts));
            }
        }
        let jobs = rows.into_iter().zip(&mut self.running);
        let jobs: Vec<_> = jobs.filter_map(|(row, one)| Some((row?, &mut one.job))).collect();
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        // A single job stays on this thread.
        let masks = jobs.into_par_iter().flat_map_iter(|((row, drafts), job)| {
            let masks = job.masks(&drafts, has_company).into_iter().enumerate();
            masks.filter_map(move |(draft, allowed)| Some(Mask { row, draft, allowed: allowed? }))
        });
        Ok(masks.collect())
    }

    /// The place of the row's owner, if the row needs a mask.
    fn constrained(&self, receipt: &Receipt) -> Option<usize> {
        let place = self.place(receipt.rank).filter(|_| receipt.purpose.samples())?;
        self.running[place].job.is_constrained().then_some(place)
    }
}
