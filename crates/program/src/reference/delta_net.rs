//! The definition of [`DeltaNet`].

use std::collections::HashMap;

use super::{Vectors, dot, normalized, sigmoid};
use crate::{Activation, DeltaNet, host::Span};

/// What a sequence remembers.
#[derive(Clone, Default)]
pub(super) struct State {
    /// The latest inputs of the convolution, the oldest first.
    history: Vectors,
    /// For each element of the output, its weights over a key.
    matrix: Vectors,
}

/// A slot's state before each position at which its next row might start.
pub(super) type States = HashMap<usize, State>;

pub(super) fn recur(
    op: &DeltaNet,
    spans: &[Span<'_>],
    input: &Vectors,
    slots: &mut HashMap<usize, States>,
) -> Vectors {
    let mut input = input.iter();
    let mut output = Vectors::new();
    for span in spans {
        let states = slots.entry(span.slot).or_default();
        let mut state =
            states.remove(&span.position).filter(|_| span.position > 0).unwrap_or_else(|| State {
                history: vec![vec![0.0; op.channels()]; op.taps() - 1],
                matrix: vec![vec![0.0; op.key_width]; op.value_heads * op.value_width],
            });
        states.clear();
        for (index, x) in input.by_ref().take(span.tokens.len()).enumerate() {
            output.push(advance(op, &mut state, x));
            if index + 1 + span.drafts >= span.tokens.len() {
                states.insert(span.position + index + 1, state.clone());
            }
        }
    }
    output
}

fn advance(op: &DeltaNet, state: &mut State, x: &[f32]) -> Vec<f32> {
    let (channels, rest) = x.split_at(op.channels());
    let (gates, rest) = rest.split_at(op.value_heads * op.value_width);
    let (strengths, steps) = rest.split_at(op.value_heads);

    state.history.push(channels.to_vec());
    let convolved = op.convolution.chunks(op.taps()).enumerate().map(|(channel, taps)| {
        let sum: f32 = taps.iter().zip(&state.history).map(|(tap, x)| tap * x[channel]).sum();
        sum * sigmoid(sum)
    });
    let convolved: Vec<f32> = convolved.collect();
    state.history.remove(0);
    let unit_head = |index: usize| -> Vec<f32> {
        let head = &convolved[index * op.key_width..][..op.key_width];
        let length = (dot(head, head) + DeltaNet::LENGTH_EPSILON).sqrt();
        head.iter().map(|x| x / length).collect()
    };
    let values = convolved[2 * op.key_heads * op.key_width..].chunks(op.value_width);

    let mut output = Vec::new();
    for (head, (matrix, values)) in state.matrix.chunks_mut(op.value_width).zip(values).enumerate()
    {
        let (query, key) =
            (unit_head(op.key_head(head)), unit_head(op.key_heads + op.key_head(head)));
        let step = steps[head] + op.step_biases[head];
        let decay = (-op.decay_rates[head] * (step.max(0.0) + (-step.abs()).exp().ln_1p())).exp();
        let recalled = matrix.iter_mut().zip(values).map(|(weights, value)| {
            let change = (value - decay * dot(weights, &key)) * sigmoid(strengths[head]);
            weights
                .iter_mut()
                .zip(&key)
                .for_each(|(weight, k)| *weight = decay * *weight + change * k);
            dot(weights, &query) / (op.key_width as f32).sqrt()
        });
        output.extend(normalized(Some(&op.norm), &recalled.collect::<Vec<_>>()));
    }
    let gated = |(&y, &gate): (&f32, &f32)| {
        if op.sigmoid_gate { y * sigmoid(gate) } else { Activation::Silu.apply(gate, y) }
    };
    output.iter().zip(gates).map(gated).collect()
}
