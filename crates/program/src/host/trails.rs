//! State that is only what the latest positions left behind.

use super::Span;
use crate::{MAX_DRAFTS, Ngrams, TokenId, WeightError};

/// For each holder, a ring of vectors by position. It is long enough that rejected drafts
/// overwrite nothing that is still needed, so they need no rollback.
#[derive(Clone, Debug, Default)]
pub struct Trails<T> {
    width: usize,
    length: usize,
    rings: Vec<Vec<T>>,
}

impl<T: Copy + Default> Trails<T> {
    /// For vectors of `width`, of which a position reads its own and `memory` earlier ones.
    pub fn new(width: usize, memory: usize) -> Self {
        Self { width, length: memory + 1 + MAX_DRAFTS, rings: Vec::new() }
    }

    /// What one holder takes.
    pub fn holder_bytes(&self) -> usize {
        self.width * self.length * size_of::<T>()
    }

    /// Notes what a position leaves.
    pub fn keep(&mut self, holder: usize, position: usize, vector: &[T]) {
        let start = position % self.length * self.width;
        self.ring(holder)[start..start + vector.len()].copy_from_slice(vector);
    }

    /// What one of the holder's latest positions left.
    pub fn at(&self, holder: usize, position: usize) -> &[T] {
        &self.rings[holder][position % self.length * self.width..][..self.width]
    }

    /// Gives one holder the state of another.
    pub fn copy(&mut self, from: usize, to: usize) {
        *self.ring(to) = self.ring(from).clone();
    }

    fn ring(&mut self, holder: usize) -> &mut Vec<T> {
        self.rings.resize(self.rings.len().max(holder + 1), Vec::new());
        self.rings[holder].resize(self.width * self.length, T::default());
        &mut self.rings[holder]
    }
}

impl Trails<TokenId> {
    /// For the tokens that `op` hashes.
    pub fn of_tokens(op: &Ngrams) -> Self {
        Self::new(1, op.multipliers.len())
    }

    /// Notes a holder's token, and returns the table's rows for it.
    pub fn next_rows(
        &mut self,
        op: &Ngrams,
        holder: usize,
        position: usize,
        token: TokenId,
    ) -> impl Iterator<Item = usize> {
        self.keep(holder, position, &[token]);
        let trails = &*self;
        op.rows(token, (0..position).rev().map(move |at| trails.at(holder, at)[0]))
    }

    /// Notes the span's tokens, and returns the table's rows for each in turn.
    pub fn rows(&mut self, op: &Ngrams, span: &Span<'_>) -> Vec<usize> {
        let mut rows = Vec::with_capacity(span.tokens.len() * op.heads.len());
        for (position, &token) in span.positions().zip(&span.tokens) {
            rows.extend(self.next_rows(op, span.slot, position, token));
        }
        rows
    }

    /// The output of `op` for the span's tokens, one after another.
    pub fn look_up(&mut self, op: &Ngrams, span: &Span<'_>) -> Result<Vec<f32>, WeightError> {
        let rows = self.rows(op, span).into_iter().map(|row| op.table.decode(row..row + 1));
        Ok(rows.collect::<Result<Vec<_>, _>>()?.concat())
    }
}
