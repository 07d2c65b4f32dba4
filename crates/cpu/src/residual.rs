//! The ops on a residual of several streams.

use volano_program::{
    Blend, Infuse, Norm, Spread,
    host::{Span, Trails},
};

use crate::{
    convolution::Convolution,
    elementwise::{Values, for_each_token},
    isa::Core,
    math::{add_scaled, damp_all, dot, inverse_root, scale, sigmoid},
    pool::Pool,
};

pub(crate) fn blend<C: Core>(
    c: C,
    pool: &mut Pool,
    op: &Blend,
    values: Values<'_>,
    out: &mut [f32],
) {
    let width = values.widths[op.output.0];
    for_each_token(
        c,
        pool,
        out,
        (width, width),
        #[inline(always)]
        |token, output, gated| {
            let (streams, gates) = (values.of(token, op.streams), values.of(token, op.gates));
            output.fill(0.0);
            for (stream, gates) in streams.chunks(width).zip(gates.chunks(width)) {
                gated.copy_from_slice(stream);
                damp_all(c, gates, gated);
                add_scaled(output, width as f32 / streams.len() as f32, gated);
            }
        },
    );
}

pub(crate) fn spread<C: Core>(
    c: C,
    pool: &mut Pool,
    op: &Spread,
    values: Values<'_>,
    out: &mut [f32],
) {
    let (all, width) = (values.widths[op.output.0], values.widths[op.input.0]);
    for_each_token(
        c,
        pool,
        out,
        (all, all / width),
        #[inline(always)]
        |token, streams, logits| {
            logits.fill(0.0);
            for (index, stream) in streams.chunks(width).enumerate() {
                let factor = inverse_root(c, stream, op.epsilon);
                for (logit, weights) in logits.iter_mut().zip(op.weights.chunks(all)) {
                    *logit += factor * dot(c, stream, &weights[index * width..][..width]);
                }
            }
            for (stream, &logit) in streams.chunks_mut(width).zip(&*logits) {
                add_scaled(stream, 2.0 * sigmoid(logit), values.of(token, op.input));
            }
        },
    );
}

/// The state of one [`Infuse`], for every slot and snapshot.
pub(crate) struct Infusion {
    convolution: Convolution,
    pub shares: Trails<f32>,
}

impl Infusion {
    pub fn new(op: &Infuse) -> Self {
        Self {
            convolution: Convolution::new(&op.convolution, op.channels()),
            shares: Trails::new(op.channels(), op.memory()),
        }
    }

    /// One thread does it all: a token takes microseconds, and needs those before it.
    pub fn run<C: Core>(
        &mut self,
        c: C,
        op: &Infuse,
        spans: &[Span<'_>],
        values: Values<'_>,
        out: &mut [f32],
    ) {
        let places = spans.iter().flat_map(|span| span.positions().map(|at| (span.slot, at)));
        let mut room = vec![0.0; op.channels()];
        for (token, (streams, (slot, at))) in out.chunks_mut(op.channels()).zip(places).enumerate()
        {
            c.run(
                #[inline(always)]
                || {
                    add_shares(c, op, values.of(token, op.input), streams, &mut room);
                    self.shares.keep(slot, at, &room);
                    let taps =
                        (0..op.taps()).rev().filter_map(|back| at.checked_sub(back * op.dilation));
                    let inputs: Vec<_> = taps.map(|at| self.shares.at(slot, at)).collect();
                    self.convolution.apply(c, &inputs, 0, &mut room);
                    add_scaled(streams, 1.0, &room);
                },
            );
        }
    }
}

/// Adds each stream's share of a token's value to it, and writes the shares, normalized, to `normed`.
#[inline(always)]
fn add_shares<C: Core>(c: C, op: &Infuse, x: &[f32], streams: &mut [f32], normed: &mut [f32]) {
    let (keys, value) = x.split_at(op.channels());
    let width = value.len();
    let mut rooms = vec![0.0; 2 * width];
    let (key, seen) = rooms.split_at_mut(width);
    for (index, (stream, normed)) in
        streams.chunks_mut(width).zip(normed.chunks_mut(width)).enumerate()
    {
        let first = index * width;
        normalize_stream(c, &op.key_norm, first, &keys[first..][..width], key);
        normalize_stream(c, &op.stream_norm, first, stream, seen);
        let agreement = dot(c, key, seen) / (width as f32).sqrt();
        let sign = if agreement == 0.0 { 0.0 } else { agreement.signum() };
        let gate = sigmoid(sign * agreement.abs().max(Infuse::LEAST_AGREEMENT).sqrt());
        seen.fill(0.0);
        add_scaled(seen, gate, value);
        add_scaled(stream, 1.0, seen);
        normalize_stream(c, &op.share_norm, first, seen, normed);
    }
}

/// Normalizes the stream whose weights start at `first`.
#[inline(always)]
fn normalize_stream<C: Core>(c: C, norm: &Norm, first: usize, x: &[f32], out: &mut [f32]) {
    scale(x, inverse_root(c, x, norm.epsilon), &norm.weight[first..], out);
}
