//! The definition of [`Attention`].

use std::collections::HashMap;

use super::{Vectors, dot, log_sum_exp, normalized, sigmoid, tokens};
use crate::{Attention, Indexer, PAGE_TOKENS, PageId, Rotary, host::Span};

/// By page and place in the page.
pub(super) type Cache = HashMap<(PageId, usize), Entry>;

/// What a position leaves for others.
pub(super) struct Entry {
    /// One for each key head.
    keys: Vectors,
    values: Vectors,
    /// Before its pooling, norm and rotation.
    index_key: Vec<f32>,
    coordinates: [u32; 3],
}

pub(super) fn attend(
    op: &Attention,
    spans: &[Span<'_>],
    input: &Vectors,
    cache: &mut Cache,
) -> Vectors {
    let tokens = || tokens(spans).zip(input).map(|((span, index), x)| Token { op, span, index, x });
    for token in tokens().filter(|_| op.has_cache()) {
        cache.insert(token.address(token.position()), token.entry());
    }
    tokens().map(|token| token.attend(cache)).collect()
}

struct Token<'a> {
    op: &'a Attention,
    span: &'a Span<'a>,
    index: usize,
    x: &'a [f32],
}

impl Token<'_> {
    fn position(&self) -> usize {
        self.span.position + self.index
    }

    fn address(&self, position: usize) -> (PageId, usize) {
        (self.span.pages_for(self.op)[position / PAGE_TOKENS], position % PAGE_TOKENS)
    }

    fn heads(&self, before: usize, count: usize) -> impl Iterator<Item = &[f32]> {
        self.x.chunks(self.op.head_width).skip(before).take(count)
    }

    fn turned(&self, head: Vec<f32>) -> Vec<f32> {
        rotated(&self.op.rotary, self.span.coordinates_of(self.index), head)
    }

    fn entry(&self) -> Entry {
        let op = self.op;
        let [keys, values, _] = op.heads_before().map(|before| self.heads(before, op.kv_heads));
        let index_width = op.indexer.as_ref().map_or(0, |indexer| indexer.width);
        Entry {
            keys: keys.map(|key| self.turned(normalized(op.key_norm.as_ref(), key))).collect(),
            values: values.map(|value| normalized(op.value_norm.as_ref(), value)).collect(),
            index_key: self.x[self.x.len() - index_width..].to_vec(),
            coordinates: self.span.coordinates_of(self.index),
        }
    }

    fn attend(&self, cache: &Cache) -> Vec<f32> {
        let op = self.op;
        let first = op.window.map_or(0, |window| (self.position() + 1).saturating_sub(window));
        let positions = first..self.span.reach(op, self.index);
        let mut seen: Vec<_> = positions.filter_map(|at| cache.get(&self.address(at))).collect();
        if let Some(indexer) = &op.indexer {
            seen = self.pick(indexer, &seen);
        }
        let mut output = Vec::new();
        for (head, query) in self.heads(0, op.heads).enumerate() {
            let query = self.turned(normalized(op.query_norm.as_ref(), query));
            let kv_head = head / (op.heads / op.kv_heads);
            let sink = op.sinks.as_ref().map(|sinks| sinks[head]);
            let scores = seen.iter().map(|entry| dot(&query, &entry.keys[kv_head]) * op.scale);
            let scores: Vec<f32> = scores.chain(sink).collect();
            let total = log_sum_exp(&scores).unwrap_or(f32::NAN);
            let mut mixed = vec![0.0; op.head_width];
            for (score, entry) in scores.iter().zip(&seen) {
                let share = (score - total).exp();
                mixed.iter_mut().zip(&entry.values[kv_head]).for_each(|(sum, v)| *sum += share * v);
            }
            output.extend(mixed);
        }
        if op.gated {
            let gates = self.heads(op.heads_before()[2], op.heads).flatten();
            output.iter_mut().zip(gates).for_each(|(y, &gate)| *y *= sigmoid(gate));
        }
        output
    }

    fn pick<'e>(&self, indexer: &Indexer, all: &[&'e Entry]) -> Vec<&'e Entry> {
        let queries = self.x[self.op.indexer_start()..].chunks(indexer.width).take(indexer.heads);
        let queries: Vectors = queries
            .map(|query| self.turned(normalized(Some(&indexer.query_norm), query)))
            .collect();
        let score = |block: &[&Entry]| -> f32 {
            let sums =
                (0..indexer.width).map(|i| block.iter().map(|e| e.index_key[i]).sum::<f32>());
            let mean: Vec<f32> = sums.map(|sum| sum / indexer.block as f32).collect();
            let key = normalized(Some(&indexer.key_norm), &mean);
            let key = rotated(&self.op.rotary, block[0].coordinates, key);
            queries
                .iter()
                .map(|query| dot(query, &key))
                .filter(|&x| x > 0.0)
                .fold(0.0, |a, b| a + b)
        };
        let whole = all.chunks_exact(indexer.block);
        let unfinished = whole.remainder();
        let mut blocks: Vec<_> = whole.map(|block| (score(block), block)).collect();
        blocks.sort_by(|a, b| b.0.total_cmp(&a.0));
        let kept = blocks.into_iter().take(indexer.kept).flat_map(|(_, block)| block);
        kept.chain(unfinished).copied().collect()
    }
}

fn rotated(rotary: &Rotary, coordinates: [u32; 3], mut head: Vec<f32>) -> Vec<f32> {
    let pairs = rotary.frequencies.len();
    for (i, frequency) in rotary.frequencies.iter().enumerate() {
        let (sin, cos) = (coordinates[rotary.axis(i)] as f32 * frequency).sin_cos();
        let (a, b) = (head[i] * rotary.magnitude, head[pairs + i] * rotary.magnitude);
        (head[i], head[pairs + i]) = (a * cos - b * sin, b * cos + a * sin);
    }
    head
}
