//! Float weights. They are widened and multiplied in f32, unless the core multiplies bf16 itself.

use std::ops::Range;

use volano_program::EncodedRows;

use super::{
    CHUNK, Decoder, ReadAhead, Sums, TILES,
    input::{Exact, Rounded},
    tiles_at_once,
};
use crate::isa::{Bf16Dot, Core};

/// A float format. A tile holds the rows of one pair of columns after another.
pub(super) trait Float: Copy + Send + Sync + 'static {
    const BYTES: usize;
    /// How many of a row's bytes lie together: one weight or both.
    const RUN: usize = Self::BYTES;

    /// The first or the second column of a pair.
    fn widen<C: Core>(c: C, pair: &[u8], column: usize) -> C::Floats;
}

#[derive(Clone, Copy)]
pub(super) struct F32;

impl Float for F32 {
    const BYTES: usize = 4;

    #[inline(always)]
    fn widen<C: Core>(c: C, pair: &[u8], column: usize) -> C::Floats {
        c.as_floats(c.load_words(&pair[column * 4 * C::LANES..]))
    }
}

#[derive(Clone, Copy)]
pub(super) struct F16;

impl Float for F16 {
    const BYTES: usize = 2;

    #[inline(always)]
    fn widen<C: Core>(c: C, pair: &[u8], column: usize) -> C::Floats {
        c.load_f16(&pair[column * 2 * C::LANES..])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Bf16;

impl Float for Bf16 {
    const BYTES: usize = 2;
    const RUN: usize = 4;

    #[inline(always)]
    fn widen<C: Core>(c: C, pair: &[u8], column: usize) -> C::Floats {
        let both = c.load_words(pair);
        let high = c.splat_word(0xffff_0000);
        c.as_floats(if column == 0 { c.shift_left(both, 16) } else { c.and(both, high) })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Floats<F>(pub F);

impl<F: Float> Decoder for Floats<F> {
    type Input = Exact;
    const COLUMNS: usize = CHUNK;
    const BYTES: usize = CHUNK * F::BYTES;

    fn pack<C: Core>(rows: &EncodedRows, range: Range<usize>, lane: usize, tile: &mut [u8]) {
        let runs = rows.codes[range.start * F::BYTES..range.end * F::BYTES].chunks_exact(F::RUN);
        let (whole, rest) = (runs.len(), runs.remainder());
        for (run, vector) in runs.zip(tile.chunks_exact_mut(F::RUN * C::LANES)) {
            vector[lane * F::RUN..][..F::RUN].copy_from_slice(run);
        }
        if !rest.is_empty() {
            tile[(whole * C::LANES + lane) * F::RUN..][..rest.len()].copy_from_slice(rest);
        }
    }

    #[inline(always)]
    fn accumulate<C: Core, const TOKENS: usize>(
        self,
        c: C,
        tiles: &[u8],
        _: usize,
        ahead: ReadAhead,
        x: &[Exact; TOKENS],
        sums: &mut Sums<C, TOKENS>,
    ) {
        let count = const { tiles_at_once::<C>(TOKENS) };
        for pair in 0..CHUNK / 2 {
            ahead.fetch(c, pair, CHUNK / 2);
            for column in 0..2 {
                let mut weights = [c.splat(0.0); TILES];
                for (tile, weights) in weights[..count].iter_mut().enumerate() {
                    let start = (tile * CHUNK + 2 * pair) * F::BYTES * C::LANES;
                    *weights = F::widen(c, &tiles[start..], column);
                }
                for token in 0..TOKENS {
                    let x = c.splat(x[token].0[2 * pair + column]);
                    for tile in 0..count {
                        sums[tile][token] = c.mul_add(weights[tile], x, sums[tile][token]);
                    }
                }
            }
        }
    }
}

/// The tiles of [`Bf16`], multiplied a pair at a time by inputs rounded to bf16.
impl Decoder for Bf16Dot {
    type Input = Rounded;
    const COLUMNS: usize = CHUNK;
    const BYTES: usize = Floats::<Bf16>::BYTES;

    fn pack<C: Core>(rows: &EncodedRows, range: Range<usize>, lane: usize, tile: &mut [u8]) {
        <Floats<Bf16> as Decoder>::pack::<C>(rows, range, lane, tile);
    }

    #[inline(always)]
    fn accumulate<C: Core, const TOKENS: usize>(
        self,
        c: C,
        tiles: &[u8],
        _: usize,
        ahead: ReadAhead,
        x: &[Rounded; TOKENS],
        sums: &mut Sums<C, TOKENS>,
    ) {
        let count = const { tiles_at_once::<C>(TOKENS) };
        for pair in 0..CHUNK / 2 {
            ahead.fetch(c, pair, CHUNK / 2);
            let mut weights = [c.splat_word(0); TILES];
            for (tile, weights) in weights[..count].iter_mut().enumerate() {
                *weights = c.load_words(&tiles[(tile * CHUNK / 2 + pair) * 4 * C::LANES..]);
            }
            for token in 0..TOKENS {
                let x = c.splat_word(x[token].0[pair]);
                for tile in 0..count {
                    sums[tile][token] = c.dot_bf16(self, sums[tile][token], weights[tile], x);
                }
            }
        }
    }
}
