//! The definitions of the small ops.

use super::{Vectors, gated, normalized, tokens};
use crate::{Embed, Gate, Mix, Permute, StandIn, Term, WeightError, host::Span};

pub(super) fn embed(
    op: &Embed,
    spans: &[Span<'_>],
    is_first: bool,
) -> Result<Vectors, WeightError> {
    let vector = |(span, index): (&Span<'_>, usize)| {
        if let Some(vector) = span.stand_in(index).filter(|_| is_first) {
            return Ok(vector[..op.table.columns].to_vec());
        }
        let token = span.tokens[index] as usize;
        Ok(op.table.decode(token..token + 1)?.iter().map(|x| x * op.scale).collect())
    };
    tokens(spans).map(vector).collect()
}

pub(super) fn stand_in(op: &StandIn, spans: &[Span<'_>], width: usize) -> Vectors {
    let part = |vector: &[f32]| vector[op.start..][..width].to_vec();
    tokens(spans).map(|(span, index)| span.stand_in(index).map_or(vec![0.0; width], part)).collect()
}

pub(super) fn mix(op: &Mix, values: &[Vectors]) -> Vectors {
    let term = |term: &Term, x: &[f32]| -> Vec<f32> {
        let runs = x.chunks(term.norm.as_ref().map_or(x.len(), |norm| norm.weight.len()));
        runs.flat_map(|run| normalized(term.norm.as_ref(), run)).map(|x| x * term.scale).collect()
    };
    let [first, second] = &op.terms;
    let pairs = values[first.input.0].iter().zip(&values[second.input.0]);
    pairs
        .map(|(a, b)| term(first, a).iter().zip(term(second, b)).map(|(a, b)| a + b).collect())
        .collect()
}

pub(super) fn gate(op: &Gate, values: &[Vectors], width: usize) -> Vectors {
    let pairs = values[op.gate.0].iter().zip(&values[op.up.0]);
    pairs.map(|(gate, up)| gated(op.activation, &gate[..width], &up[op.up_start..])).collect()
}

pub(super) fn permute(op: &Permute, input: &Vectors) -> Vectors {
    input.iter().map(|x| op.order.iter().map(|&index| x[index as usize]).collect()).collect()
}

pub(super) fn select(spans: &[Span<'_>], input: &Vectors) -> Vectors {
    let mut end = 0;
    let wanted = spans.iter().flat_map(|span| {
        end += span.tokens.len();
        &input[end - span.outputs..end]
    });
    wanted.cloned().collect()
}
