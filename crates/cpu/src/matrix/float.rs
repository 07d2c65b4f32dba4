//! Float weights. They are widened and multiplied in f32, unless the core multiplies bf16 itself.

use super::{
    CHUNK, TILES, Wide,
    decoder::{Decoder, Piece, tiles_at_once},
    input::{Exact, Rounded},
    strip_rows,
};
use crate::isa::{Bf16Dot, Core};

/// A float format.
pub(super) trait Float: Copy + Send + Sync + 'static {
    const BYTES: usize;
    /// A row's bytes in each field: those of one weight, or of a pair.
    const FIELD: usize = Self::BYTES;
    /// Whether its weights come in groups with a scale.
    const SCALED: bool = false;

    /// A column, given the field that holds it.
    fn widen<C: Core>(c: C, field: &[u8], column: usize) -> C::Floats;
}

#[derive(Clone, Copy)]
pub(super) struct F32;

impl Float for F32 {
    const BYTES: usize = 4;

    #[inline(always)]
    fn widen<C: Core>(c: C, field: &[u8], _: usize) -> C::Floats {
        c.as_floats(c.load_words(field))
    }
}

#[derive(Clone, Copy)]
pub(super) struct F16;

impl Float for F16 {
    const BYTES: usize = 2;

    #[inline(always)]
    fn widen<C: Core>(c: C, field: &[u8], _: usize) -> C::Floats {
        c.load_f16(field)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Bf16;

impl Float for Bf16 {
    const BYTES: usize = 2;
    const FIELD: usize = 4;

    #[inline(always)]
    fn widen<C: Core>(c: C, field: &[u8], column: usize) -> C::Floats {
        let both = c.load_words(field);
        let high = c.splat_word(0xffff_0000);
        c.as_floats(if column.is_multiple_of(2) {
            c.shift_left(both, 16)
        } else {
            c.and(both, high)
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Fp8;

impl Float for Fp8 {
    const BYTES: usize = 1;
    const SCALED: bool = true;

    #[inline(always)]
    fn widen<C: Core>(c: C, field: &[u8], _: usize) -> C::Floats {
        c.load_fp8(field)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Floats<F>(pub F);

impl<F: Float> Decoder for Floats<F> {
    type Input = Exact;
    const SOURCE_BYTES: usize = F::BYTES;
    const BYTES: usize = CHUNK * F::BYTES;

    fn pack<C: Core>(codes: &[u8], row: usize, chunk: &mut [u8]) {
        let runs = codes.chunks_exact(F::FIELD);
        let (whole, rest) = (runs.len(), runs.remainder());
        for (run, field) in runs.zip(chunk.chunks_exact_mut(F::FIELD * strip_rows::<C>())) {
            field[row * F::FIELD..][..F::FIELD].copy_from_slice(run);
        }
        if !rest.is_empty() {
            chunk[(whole * strip_rows::<C>() + row) * F::FIELD..][..rest.len()]
                .copy_from_slice(rest);
        }
    }

    #[inline(always)]
    fn accumulate<C: Core, const TOKENS: usize>(
        &self,
        c: C,
        piece: &Piece<'_, C>,
        x: &[Exact; TOKENS],
        stored: &mut [Wide<C>; TOKENS],
    ) {
        let count = const { tiles_at_once::<C>(TOKENS) };
        let mut sums = load_sums(c, piece, stored);
        for pair in 0..CHUNK / 2 {
            piece.ahead.fetch(c, pair, CHUNK / 2);
            for second in 0..2 {
                let column = 2 * pair + second;
                let mut weights = [c.splat(0.0); TILES];
                for (tile, weights) in weights[..count].iter_mut().enumerate() {
                    let field = piece.field(F::FIELD, column * F::BYTES / F::FIELD, tile);
                    *weights = F::widen(c, field, column);
                    if F::SCALED {
                        let scales = piece.scales[2 * column / CHUNK];
                        *weights = c.mul(*weights, scales[piece.first_tile + tile]);
                    }
                }
                for (sums, x) in sums.iter_mut().zip(x) {
                    let x = c.splat(x.0[column]);
                    for tile in 0..count {
                        sums[tile] = c.mul_add(weights[tile], x, sums[tile]);
                    }
                }
            }
        }
        store_sums(piece, &sums, stored);
    }
}

/// The fields of [`Bf16`], multiplied a pair at a time by inputs rounded to bf16.
impl Decoder for Bf16Dot {
    type Input = Rounded;
    const SOURCE_BYTES: usize = Bf16::BYTES;
    const BYTES: usize = Floats::<Bf16>::BYTES;

    fn pack<C: Core>(codes: &[u8], row: usize, chunk: &mut [u8]) {
        <Floats<Bf16> as Decoder>::pack::<C>(codes, row, chunk);
    }

    #[inline(always)]
    fn accumulate<C: Core, const TOKENS: usize>(
        &self,
        c: C,
        piece: &Piece<'_, C>,
        x: &[Rounded; TOKENS],
        stored: &mut [Wide<C>; TOKENS],
    ) {
        let count = const { tiles_at_once::<C>(TOKENS) };
        let mut sums = load_sums(c, piece, stored);
        for pair in 0..CHUNK / 2 {
            piece.ahead.fetch(c, pair, CHUNK / 2);
            let mut weights = [c.splat_word(0); TILES];
            for (tile, weights) in weights[..count].iter_mut().enumerate() {
                *weights = c.load_words(piece.field(Bf16::FIELD, pair, tile));
            }
            for (sums, x) in sums.iter_mut().zip(x) {
                let x = c.splat_word(x.0[pair]);
                for tile in 0..count {
                    sums[tile] = c.dot_bf16(*self, sums[tile], weights[tile], x);
                }
            }
        }
        store_sums(piece, &sums, stored);
    }
}

/// The sums of a piece's tiles, at constant indices so that they can stay in registers.
#[inline(always)]
fn load_sums<C: Core, const TOKENS: usize>(
    c: C,
    piece: &Piece<'_, C>,
    stored: &[Wide<C>; TOKENS],
) -> [Wide<C>; TOKENS] {
    let mut sums = [[c.splat(0.0); TILES]; TOKENS];
    for (sums, stored) in sums.iter_mut().zip(stored) {
        for (tile, sum) in sums[..const { tiles_at_once::<C>(TOKENS) }].iter_mut().enumerate() {
            *sum = stored[piece.first_tile + tile];
        }
    }
    sums
}

#[inline(always)]
fn store_sums<C: Core, const TOKENS: usize>(
    piece: &Piece<'_, C>,
    sums: &[Wide<C>; TOKENS],
    stored: &mut [Wide<C>; TOKENS],
) {
    for (sums, stored) in sums.iter().zip(stored) {
        for (tile, sum) in sums[..const { tiles_at_once::<C>(TOKENS) }].iter().enumerate() {
            stored[piece.first_tile + tile] = *sum;
        }
    }
}
