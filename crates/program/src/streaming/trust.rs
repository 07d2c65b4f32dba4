//! Which guesses are worth a read.
//!
//! An early router is mostly right about the experts that are cached anyway. About the rest it may
//! be mostly wrong, and a wrong guess takes the disk, a core and a slot from something better.

/// Guesses are told apart by which of this many parts of their list they are in.
const GRADES: usize = 8;
/// The guesses of a grade that its record is an average over.
const MEMORY: f32 = 32.0;

/// For each grade, how often guesses at experts that were not cached have lately been right.
pub(super) struct Trust([f32; GRADES]);

impl Trust {
    pub fn new() -> Self {
        Self([1.0; GRADES])
    }

    /// That of the guess at `index` among `count`, which come likeliest first.
    pub fn grade(index: usize, count: usize) -> usize {
        index * GRADES / count
    }

    pub fn allows(&self, grade: usize) -> bool {
        self.0[grade] > 0.5
    }

    /// Guesses count whether or not they were read, so that a grade can win trust back.
    pub fn note(&mut self, grade: usize, was_right: bool) {
        self.0[grade] += (f32::from(was_right) - self.0[grade]) / MEMORY;
    }
}
