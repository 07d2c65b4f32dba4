//! The masks of constrained rows, which are worked out while their forward pass runs.

use rayon::prelude::*;
use volano_program::{BackendError, Mask};

use super::Scheduler;
use crate::running::{Purpose, Receipt};

impl Scheduler {
    /// Reads steps until the host has every token that the masks of these rows depend on, and
    /// returns whether it read any.
    pub(super) fn read_for_masks(&mut self, receipts: &[Receipt]) -> Result<bool, BackendError> {
        let mut has_read = false;
        for receipt in receipts {
            while let Some(place) = self.constrained(receipt)
                && self.running[place].job.known() < receipt.end
                && self.read()?
            {
                has_read = true;
            }
        }
        Ok(has_read)
    }

    pub(super) fn masks(&mut self, receipts: &[Receipt]) -> Vec<Mask> {
        let mut rows = vec![None; self.running.len()];
        for (row, receipt) in receipts.iter().enumerate() {
            if let Some(place) = self.constrained(receipt) {
                rows[place] = Some(row);
            }
        }
        let jobs = rows.into_iter().zip(&mut self.running);
        let jobs: Vec<_> = jobs.filter_map(|(row, one)| Some((row?, &mut one.job))).collect();
        if jobs.is_empty() {
            return Vec::new();
        }
        // A single job stays on this thread.
        let masks = jobs.into_par_iter();
        masks.filter_map(|(row, job)| Some(Mask { row, draft: 0, allowed: job.mask()? })).collect()
    }

    /// The place of the row's owner, if the row needs a mask.
    fn constrained(&self, receipt: &Receipt) -> Option<usize> {
        let place = self.place(receipt.rank).filter(|_| receipt.purpose == Purpose::Sample)?;
        self.running[place].job.is_constrained().then_some(place)
    }
}
