//! The definition of [`Attention`].

use std::collections::HashMap;

use super::{Vectors, dot, log_sum_exp, normalized, sigmoid};
use crate::{Attention, PAGE_TOKENS, PageId, Rotary, host::Span};

/// By page, place in the page and head: a key and a value.
pub(super) type Cache = HashMap<(PageId, usize, usize), (Vec<f32>, Vec<f32>)>;

pub(super) fn attend(
    op: &Attention,
    spans: &[Span<'_>],
    input: &Vectors,
    cache: &mut Cache,
) -> Vectors {
    let places = spans
        .iter()
        .flat_map(|span| (0..span.tokens.len()).map(|i| (span.pages_for(op), span.position + i)));
    places
        .zip(input)
        .map(|((pages, position), x)| attend_token(op, pages, position, x, cache))
        .collect()
}

fn attend_token(
    op: &Attention,
    pages: &[PageId],
    position: usize,
    x: &[f32],
    cache: &mut Cache,
) -> Vec<f32> {
    let heads: Vec<&[f32]> = x.chunks(op.head_width).collect();
    let [keys, values, gates] = op.heads_before().map(|before| &heads[before..]);
    let address =
        |position: usize, head| (pages[position / PAGE_TOKENS], position % PAGE_TOKENS, head);
    for head in (0..op.kv_heads).filter(|_| op.has_cache()) {
        let key = rotated(&op.rotary, position, normalized(op.key_norm.as_ref(), keys[head]));
        cache.insert(
            address(position, head),
            (key, normalized(op.value_norm.as_ref(), values[head])),
        );
    }

    let first = op.window.map_or(0, |window| (position + 1).saturating_sub(window));
    let mut output = Vec::new();
    for (head, query) in heads[..op.heads].iter().enumerate() {
        let query = rotated(&op.rotary, position, normalized(op.query_norm.as_ref(), query));
        let kv_head = head / (op.heads / op.kv_heads);
        let seen: Vec<_> =
            (first..=position).filter_map(|p| cache.get(&address(p, kv_head))).collect();
        let sink = op.sinks.as_ref().map(|sinks| sinks[head]);
        let scores: Vec<f32> =
            seen.iter().map(|(key, _)| dot(&query, key) * op.scale).chain(sink).collect();
        let total = log_sum_exp(&scores).unwrap_or(f32::NAN);
        let mut mixed = vec![0.0; op.head_width];
        for (score, (_, value)) in scores.iter().zip(seen) {
            let share = (score - total).exp();
            mixed.iter_mut().zip(value).for_each(|(sum, v)| *sum += share * v);
        }
        if op.gated {
            mixed.iter_mut().zip(gates[head]).for_each(|(y, &gate)| *y *= sigmoid(gate));
        }
        output.extend(mixed);
    }
    output
}

fn rotated(rotary: &Rotary, position: usize, mut head: Vec<f32>) -> Vec<f32> {
    let pairs = rotary.frequencies.len();
    for (i, frequency) in rotary.frequencies.iter().enumerate() {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        let (a, b) = (head[i] * rotary.magnitude, head[pairs + i] * rotary.magnitude);
        (head[i], head[pairs + i]) = (a * cos - b * sin, b * cos + a * sin);
    }
    head
}
