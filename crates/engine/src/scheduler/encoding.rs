//! Keeps the tower working on the images that running sequences will reach soonest.

use super::Scheduler;
use crate::{EngineError, Gallery};

impl Scheduler {
    /// A scheduler that takes images, whose vectors come from `gallery`.
    #[must_use]
    pub fn with_gallery(mut self, gallery: Gallery) -> Self {
        self.bounds.image_tokens = gallery.most_tokens;
        Self { gallery: Some(gallery), ..self }
    }

    /// Collects from the tower, and gives it its next image. If the scheduler `is_stalled`, it
    /// waits a moment first. Returns whether a sequence may have anything to gain from that.
    pub(super) fn tend_gallery(&mut self, is_stalled: bool) -> bool {
        let Some(gallery) = &mut self.gallery else { return false };
        let was_busy = gallery.is_busy() && !self.running.is_empty();
        match gallery.collect(is_stalled && was_busy) {
            Ok(()) => {}
            Err((_, error @ EngineError::Device(_))) => {
                self.fail(error);
                return false;
            }
            Err((identity, error)) => {
                for one in &mut self.running {
                    if one.images_ahead().any(|(_, image)| image.identity() == identity) {
                        one.job.fail(error.clone());
                    }
                }
            }
        }
        if !gallery.is_busy() {
            let wanted = self.running.iter().flat_map(|one| {
                one.images_ahead().map(|(distance, image)| ((distance, one.rank), image))
            });
            gallery.order(wanted.collect());
        }
        was_busy || gallery.is_busy() && !self.running.is_empty()
    }
}
