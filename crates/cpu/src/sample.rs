//! The sampler. It draws first, and then asks whether the cut-offs would have kept the winner.
//!
//! Cut-offs only remove the lowest scores, and a token's noise is fixed. So if the winner is kept it
//! is also the winner among those kept, and if not, every score up to its own is out.

use std::{f32::consts::LN_2, iter};

use volano_program::{Noise, Sampling, TokenId};

use crate::{
    isa::Core,
    math::{exp, largest, load_padded},
    pool::Pool,
};

/// Scores that are tested together before any is looked at alone.
const RUN: usize = 128;
/// Scores that one thread takes at a time. It is fixed, so that sums do not depend on the threads.
const SEGMENT: usize = 64 * RUN;

/// A softmax's denominator: `mass * e^peak`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Total {
    peak: f32,
    /// NaN if a logit is not finite.
    mass: f64,
}

impl Total {
    #[inline(always)]
    pub fn of<C: Core>(c: C, logits: &[f32]) -> Self {
        let mut finite = true;
        for logit in logits {
            finite &= logit.is_finite();
        }
        let scores = Scores { c, all: logits, peak: largest(c, logits), temperature: 1.0 };
        Self { peak: scores.peak, mass: if finite { scores.mass(f32::MIN) } else { f64::NAN } }
    }

    fn plus(self, other: Self) -> Self {
        let peak = self.peak.max(other.peak);
        let mass = |part: Self| part.mass * f64::from(part.peak - peak).exp();
        Self { peak, mass: mass(self) + mass(other) }
    }

    pub fn log(self) -> Option<f32> {
        self.mass.is_finite().then(|| self.peak + self.mass.ln() as f32)
    }
}

/// What `kernel` makes of each of the `segments`, given the id of its first token.
#[inline(always)]
fn scan<C: Core, S: Send, T: Default + Send>(
    c: C,
    pool: &mut Pool,
    segments: impl ExactSizeIterator<Item = S>,
    kernel: impl Fn(usize, &mut S) -> T + Sync,
) -> impl Iterator<Item = T> {
    let mut results: Vec<T> = iter::repeat_with(T::default).take(segments.len()).collect();
    pool.for_each(segments.zip(&mut results).enumerate(), |(index, (segment, result))| {
        **result = c.run(
            #[inline(always)]
            || kernel(*index * SEGMENT, segment),
        );
    });
    results.into_iter()
}

pub(crate) fn log_sum_exp<C: Core>(c: C, pool: &mut Pool, logits: &[f32]) -> Option<f32> {
    let totals = scan(
        c,
        pool,
        logits.chunks(SEGMENT),
        #[inline(always)]
        |_, logits| Total::of(c, logits),
    );
    totals.reduce(Total::plus)?.log()
}

pub(crate) fn draw<C: Core>(
    c: C,
    pool: &mut Pool,
    all: &mut [f32],
    sampling: &Sampling,
    noise: Noise,
) -> Option<TokenId> {
    let peaks = scan(
        c,
        pool,
        all.chunks_mut(SEGMENT),
        #[inline(always)]
        |_, scores| {
            // A penalty can push a score out of range, and such a token cannot be drawn.
            for score in scores.iter_mut() {
                *score = if score.is_finite() { *score } else { f32::NEG_INFINITY };
            }
            largest(c, scores)
        },
    );
    let peaks: Vec<f32> = peaks.collect();
    let peak = peaks.iter().copied().reduce(f32::max).filter(|peak| peak.is_finite())?;
    if sampling.is_greedy() {
        let first = peaks.iter().position(|&other| other == peak)? * SEGMENT;
        return all[first..]
            .iter()
            .position(|&score| score == peak)
            .map(|id| (first + id) as TokenId);
    }
    let scores = Scores { c, all, peak, temperature: sampling.temperature };
    let segments = || scores.all.chunks(SEGMENT).map(|all| Scores { all, ..scores });
    let mass = |pool: &mut Pool, floor| -> f64 {
        scan(
            c,
            pool,
            segments(),
            #[inline(always)]
            |_, segment| segment.mass(floor),
        )
        .sum()
    };
    let mut floor = c.run(
        #[inline(always)]
        || scores.kth_largest(sampling.top_k as usize),
    );
    let nucleus = (sampling.top_p < 1.0).then(|| f64::from(sampling.top_p) * mass(pool, floor));
    loop {
        let winners = scan(
            c,
            pool,
            segments(),
            #[inline(always)]
            |first, segment| segment.winner(first, floor, noise),
        );
        let (id, _) = winners.reduce(|best, other| if other.1 > best.1 { other } else { best })?;
        let score = all[id as usize];
        floor = score.next_up();
        let kept = f64::from(scores.tempered(score)).exp() >= f64::from(sampling.min_p)
            && nucleus.is_none_or(|nucleus| mass(pool, floor) < nucleus);
        if kept || score == peak {
            return Some(id);
        }
    }
}

#[derive(Clone, Copy)]
struct Scores<'a, C> {
    c: C,
    all: &'a [f32],
    peak: f32,
    temperature: f32,
}

impl<C: Core> Scores<'_, C> {
    #[inline(always)]
    fn tempered(&self, score: f32) -> f32 {
        (score - self.peak) / self.temperature
    }

    /// The probability of the scores from `floor` up, relative to that of the peak.
    #[inline(always)]
    fn mass(&self, floor: f32) -> f64 {
        let (c, mut mass, mut tempered) = (self.c, 0.0, [0.0; RUN]);
        for run in self.all.chunks(RUN) {
            for (tempered, &score) in tempered.iter_mut().zip(run) {
                *tempered = if score >= floor { self.tempered(score) } else { f32::MIN };
            }
            let mut sum = c.splat(0.0);
            for tempered in tempered[..run.len()].chunks(C::LANES) {
                sum = c.add(sum, exp(c, load_padded(c, tempered, f32::MIN)));
            }
            mass += f64::from(c.sum_lanes(sum));
        }
        mass
    }

    /// The lowest finite float if `k` is zero, or more than there are scores.
    #[inline(always)]
    fn kth_largest(&self, k: usize) -> f32 {
        let (mut floor, mut best) = (f32::MIN, Vec::new());
        if k == 0 {
            return floor;
        }
        let keep_k = |best: &mut Vec<f32>| {
            let kth = *best.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
            best.truncate(k);
            kth
        };
        for run in self.all.chunks(RUN) {
            if largest(self.c, run) > floor {
                best.extend(run.iter().filter(|&&score| score > floor));
                if best.len() / 2 >= k {
                    floor = keep_k(&mut best);
                }
            }
        }
        if best.len() >= k { keep_k(&mut best) } else { floor }
    }

    /// The largest noisy score among those from `floor` up, after its token. Ids begin at `start`.
    #[inline(always)]
    fn winner(&self, start: usize, floor: f32, noise: Noise) -> (TokenId, f32) {
        let (mut winner, mut best, mut bounds) = (0, f32::MIN, [0.0; RUN]);
        for (index, run) in self.all.chunks(RUN).enumerate() {
            let first = (start + index * RUN) as TokenId;
            for (offset, (bound, &score)) in bounds.iter_mut().zip(run).enumerate() {
                let bits = noise.bits(first.wrapping_add(offset as TokenId));
                let noisy = self.tempered(score) + gumbel_bound(bits);
                *bound = if score >= floor { noisy } else { f32::NEG_INFINITY };
            }
            if largest(self.c, &bounds[..run.len()]) <= best {
                continue;
            }
            for ((id, &score), &bound) in (first..).zip(run).zip(&bounds) {
                if bound > best {
                    let noisy = self.tempered(score) + Noise::gumbel(noise.bits(id));
                    if noisy > best {
                        (winner, best) = (id, noisy);
                    }
                }
            }
        }
        (winner, best)
    }
}

/// At least [`Noise::gumbel`], without a logarithm. The noise of a uniform `u` is below `-ln u`,
/// and a float's bits, read as a fixed-point number, are below its biased `log2`.
#[inline(always)]
fn gumbel_bound(bits: u32) -> f32 {
    let halved = (bits >> 1) as i32 as f32 + 0.25;
    let log2 = halved.to_bits() as i32 as f32 / (1 << 23) as f32 - 127.0;
    (31.01 - log2) * LN_2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_is_above_the_noise() {
        let near_powers =
            (0..32).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
        for bits in (0..=u32::MAX).step_by(65_521).chain(near_powers).chain([u32::MAX]) {
            assert!(gumbel_bound(bits) > Noise::gumbel(bits), "{bits}");
        }
    }
}
