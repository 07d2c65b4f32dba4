//! The definitions of the small ops.

use super::{Vectors, gated, normalized};
use crate::{Embed, Gate, Mix, Permute, Term, WeightError, host::Span};

pub(super) fn embed(
    op: &Embed,
    spans: &[Span<'_>],
    is_first: bool,
) -> Result<Vectors, WeightError> {
    let mut vectors = Vectors::new();
    for span in spans {
        let first = vectors.len();
        for &token in &span.tokens {
            let row = op.table.decode(token as usize..token as usize + 1)?;
            vectors.push(row.iter().map(|x| x * op.scale).collect());
        }
        for embedding in span.embeddings.iter().filter(|_| is_first) {
            for (index, vector) in embedding.vectors.chunks(op.table.columns).enumerate() {
                vectors[first + embedding.start + index] = vector.to_vec();
            }
        }
    }
    Ok(vectors)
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
