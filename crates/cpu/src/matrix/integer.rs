//! Integer weights, multiplied by 8-bit inputs.
//!
//! One block of a tile holds its codes, then a vector of scales and one of offsets, then a vector
//! of multiples of each for every group. A *step* is the four codes of each row that one dot
//! product takes. The eight steps of a chunk are cut into *planes* of 8, 4, 2 or 1 bits, so that
//! they fill exactly as many vectors as a code has bits.

use std::{
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

use volano_program::{BLOCK, EncodedRows};

use super::{CHUNK, Decoder, ReadAhead, Sums, TILES, input::Quantized, tiles_at_once};
use crate::isa::Core;

const STEPS: usize = CHUNK / 4;

/// The parameters are the fields of [`volano_program::IntegerEncoding`]. Without offsets, `zero`
/// must be the middle code.
#[derive(Clone, Copy)]
pub(super) struct Integers<
    const BITS: usize,
    const GROUP: usize,
    const OFFSETS: bool,
    const TWO_LEVEL: bool,
> {
    pub zero: u8,
}

/// Where a chunk keeps one plane of one step.
#[derive(Clone, Copy)]
struct Field {
    vector: usize,
    /// Its lowest bit in each stored byte.
    stored_at: usize,
    /// Its lowest bit in each code.
    code_at: usize,
    /// Its bits in a word of four codes.
    mask: u32,
}

/// Plane `n` has `1 << n` bits.
const PLANES: usize = 4;

/// By step and plane. A plane that `bits` has no use for is all zeros.
const fn fields(bits: usize) -> [[Field; PLANES]; STEPS] {
    let mut fields = [[Field { vector: 0, stored_at: 0, code_at: 0, mask: 0 }; PLANES]; STEPS];
    let mut index = 0;
    while index < STEPS * PLANES {
        let (step, plane) = (index / PLANES, index % PLANES);
        let width = 1 << plane;
        if bits & width != 0 {
            let wider_planes = bits & !(2 * width - 1);
            fields[step][plane] = Field {
                vector: wider_planes + step * width / 8,
                stored_at: step * width % 8,
                code_at: wider_planes,
                mask: (((1 << width) - 1) << wider_planes) * 0x0101_0101,
            };
        }
        index += 1;
    }
    fields
}

impl<const BITS: usize, const GROUP: usize, const OFFSETS: bool, const TWO_LEVEL: bool>
    Integers<BITS, GROUP, OFFSETS, TWO_LEVEL>
{
    const FIELDS: &[[Field; PLANES]; STEPS] = &fields(BITS);
    /// Steps that are summed as integers: a chunk, or half of one.
    const SPAN: usize = {
        assert!(GROUP >= CHUNK && BITS != 6 || !OFFSETS, "offsets need the sum of half a chunk");
        if GROUP < CHUNK || BITS == 6 { STEPS / 2 } else { STEPS }
    };
    /// A group has a scale, and perhaps an offset.
    const FACTORS: usize = 1 + OFFSETS as usize;
    const MULTIPLES: usize = if TWO_LEVEL { BLOCK / GROUP } else { 0 };
    /// Where each section starts, in bytes a row.
    const FACTORS_AT: usize = Self::COLUMNS * BITS / 8;
    const MULTIPLES_AT: usize = Self::FACTORS_AT + 2 * Self::FACTORS;

    #[inline(always)]
    fn codes<C: Core>(c: C, tile: &[u8], chunk: usize, step: usize) -> C::Words {
        let mut codes = c.splat_word(0);
        for field in &Self::FIELDS[step] {
            let stored = c.load_words(&tile[(chunk * BITS + field.vector) * 4 * C::LANES..]);
            let moved = c.shift_right(stored, field.stored_at.saturating_sub(field.code_at));
            let moved = c.shift_left(moved, field.code_at.saturating_sub(field.stored_at));
            codes = c.or(codes, c.and(moved, c.splat_word(field.mask)));
        }
        codes
    }

    /// A group's scale (factor 0) or offset (factor 1).
    #[inline(always)]
    fn factor<C: Core>(c: C, tile: &[u8], group: usize, factor: usize) -> C::Floats {
        let of_block = c.load_f16(&tile[(Self::FACTORS_AT + 2 * factor) * C::LANES..]);
        if !TWO_LEVEL {
            return of_block;
        }
        let multiples = Self::MULTIPLES_AT + group * Self::FACTORS + factor;
        c.mul(of_block, c.load_i8(&tile[multiples * C::LANES..]))
    }

    /// Adds one step to the integer `dots`, and moves those to `sums` if it ends a span.
    #[inline(always)]
    fn step<C: Core, const TOKENS: usize>(
        self,
        c: C,
        tiles: &[u8],
        (chunk, step): (usize, usize),
        x: &[Quantized; TOKENS],
        dots: &mut [[C::Words; TOKENS]; TILES],
        sums: &mut Sums<C, TOKENS>,
    ) {
        let count = const { tiles_at_once::<C>(TOKENS) };
        let tile_bytes = Self::BYTES * C::LANES;
        let mut codes = [c.splat_word(0); TILES];
        for (tile, codes) in codes[..count].iter_mut().enumerate() {
            *codes = Self::codes(c, &tiles[tile * tile_bytes..], chunk, step);
        }
        for (token, x) in x.iter().enumerate() {
            let origin =
                if Self::SPAN == STEPS { x.origin } else { x.half_origins[step / Self::SPAN] };
            let x = c.splat_word(u32::from_le_bytes(x.codes.as_chunks().0[step]));
            if step.is_multiple_of(Self::SPAN) {
                let start = c.dot_start(BITS, origin);
                for dots in &mut *dots {
                    dots[token] = start;
                }
            }
            for tile in 0..count {
                dots[tile][token] = c.dot(BITS, dots[tile][token], codes[tile], x);
            }
        }
        // Without this the compiler starts later steps early, and runs out of registers.
        compiler_fence(Ordering::SeqCst);
        if !(step + 1).is_multiple_of(Self::SPAN) {
            return;
        }

        let group = (chunk * CHUNK + 4 * step) / GROUP;
        let middle = c.splat((1 << (BITS - 1)) as f32 - f32::from(self.zero));
        for tile in 0..count {
            let bytes = &tiles[tile * tile_bytes..];
            let scale = Self::factor(c, bytes, group, 0);
            for (token, x) in x.iter().enumerate() {
                let sum = &mut sums[tile][token];
                if OFFSETS {
                    let offset = c.mul_add(scale, middle, Self::factor(c, bytes, group, 1));
                    *sum = c.mul_add(offset, c.splat(x.sum), *sum);
                }
                let dot = c.mul(c.dot_total(BITS, dots[tile][token]), c.splat(x.scale));
                *sum = c.mul_add(scale, dot, *sum);
            }
        }
    }
}

impl<const BITS: usize, const GROUP: usize, const OFFSETS: bool, const TWO_LEVEL: bool> Decoder
    for Integers<BITS, GROUP, OFFSETS, TWO_LEVEL>
{
    type Input = Quantized;
    const COLUMNS: usize = if TWO_LEVEL { BLOCK } else { GROUP };
    const BYTES: usize = Self::MULTIPLES_AT + Self::MULTIPLES * Self::FACTORS;

    fn pack<C: Core>(rows: &EncodedRows, range: Range<usize>, lane: usize, tile: &mut [u8]) {
        let mut put = |at: usize, bytes: &[u8]| {
            tile[at * C::LANES + lane * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        };
        let (block, first_group) = (range.start / Self::COLUMNS, range.start / GROUP);
        for (chunk, codes) in rows.codes[range].as_chunks::<CHUNK>().0.iter().enumerate() {
            let mut words = [0_u32; BITS];
            for (codes, fields) in codes.as_chunks().0.iter().zip(Self::FIELDS) {
                for field in fields {
                    let bits = (u32::from_le_bytes(*codes) & field.mask) >> field.code_at;
                    words[field.vector] |= bits << field.stored_at;
                }
            }
            for (vector, word) in words.into_iter().enumerate() {
                put(4 * (chunk * BITS + vector), &word.to_le_bytes());
            }
        }
        put(Self::FACTORS_AT, &half::f16::from_f32(rows.scales[block]).to_le_bytes());
        if OFFSETS {
            put(Self::FACTORS_AT + 2, &half::f16::from_f32(rows.offsets[block]).to_le_bytes());
        }
        for group in 0..Self::MULTIPLES {
            let at = Self::MULTIPLES_AT + group * Self::FACTORS;
            put(at, &rows.scale_multiples[first_group + group].to_le_bytes());
            if OFFSETS {
                put(at + 1, &[rows.offset_multiples[first_group + group]]);
            }
        }
    }

    #[inline(always)]
    fn accumulate<C: Core, const TOKENS: usize>(
        self,
        c: C,
        tiles: &[u8],
        chunk: usize,
        ahead: ReadAhead,
        x: &[Quantized; TOKENS],
        sums: &mut Sums<C, TOKENS>,
    ) {
        let mut dots = [[c.splat_word(0); TOKENS]; TILES];
        // The compiler will not unroll a loop this large, and each step's shifts must be constants.
        macro_rules! steps {
            ($($step:literal)*) => {$(
                ahead.fetch(c, $step, STEPS);
                self.step(c, tiles, (chunk, $step), x, &mut dots, sums);
            )*};
        }
        steps!(0 1 2 3 4 5 6 7);
    }
}
