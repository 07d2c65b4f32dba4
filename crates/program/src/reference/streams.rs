//! The definitions of the ops on residual streams.

use super::{Vectors, dot, normalized_runs, sigmoid};
use crate::host::{Span, Trails};
use crate::{Blend, Infuse, Norm, Spread};

pub(super) fn blend(op: &Blend, values: &[Vectors], width: usize) -> Vectors {
    let token = |(streams, gates): (&Vec<f32>, &Vec<f32>)| {
        let count = streams.len() / width;
        let gated = |i| (i..streams.len()).step_by(width).map(|i| sigmoid(gates[i]) * streams[i]);
        (0..width).map(|i| gated(i).sum::<f32>() / count as f32).collect()
    };
    values[op.streams.0].iter().zip(&values[op.gates.0]).map(token).collect()
}

pub(super) fn spread(op: &Spread, values: &[Vectors]) -> Vectors {
    let token = |(x, streams): (&Vec<f32>, &Vec<f32>)| {
        let plain = Norm { weight: vec![1.0; streams.len()], epsilon: op.epsilon };
        let seen = normalized_runs(&plain, x.len(), streams);
        let shares = op.weights.chunks(seen.len()).map(|row| 2.0 * sigmoid(dot(row, &seen)));
        shares.flat_map(|share| x.iter().map(move |x| share * x)).collect()
    };
    values[op.input.0].iter().zip(&values[op.output.0]).map(token).collect()
}

pub(super) fn infuse(
    op: &Infuse,
    spans: &[Span<'_>],
    values: &[Vectors],
    trails: &mut Trails<f32>,
) -> Vectors {
    let places = spans.iter().flat_map(|span| span.positions().map(|at| (span.slot, at)));
    let inputs = values[op.input.0].iter().zip(&values[op.output.0]);
    let mut gains = Vectors::new();
    for ((slot, position), (x, streams)) in places.zip(inputs) {
        let (shares, width) = (shares(op, x, streams), x.len() - op.channels());
        trails.keep(slot, position, &normalized_runs(&op.share_norm, width, &shares));
        let gain = |(channel, taps): (usize, &[f32])| {
            let earlier = (0..=position).rev().step_by(op.dilation);
            let terms = taps.iter().rev().zip(earlier);
            let sum: f32 = terms.map(|(tap, at)| tap * trails.at(slot, at)[channel]).sum();
            shares[channel] + sum * sigmoid(sum)
        };
        gains.push(op.convolution.chunks(op.taps()).enumerate().map(gain).collect());
    }
    gains
}

fn shares(op: &Infuse, x: &[f32], streams: &[f32]) -> Vec<f32> {
    let (keys, value) = x.split_at(op.channels());
    let width = value.len();
    let keys = normalized_runs(&op.key_norm, width, keys);
    let streams = normalized_runs(&op.stream_norm, width, streams);
    let share = |(key, stream)| {
        let agreement = dot(key, stream) / (width as f32).sqrt();
        let sign = if agreement == 0.0 { 0.0 } else { agreement.signum() };
        let gate = sigmoid(sign * agreement.abs().max(Infuse::LEAST_AGREEMENT).sqrt());
        value.iter().map(move |value| gate * value)
    };
    keys.chunks(width).zip(streams.chunks(width)).flat_map(share).collect()
}
