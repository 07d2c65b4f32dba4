//! The matrix kernel, and the layout of the weights that it reads.
//!
//! A *tile* is as many rows as a vector has lanes, interleaved so that each lane computes one
//! output and no sum crosses lanes. A *strip* is [`TILES`] tiles, stored a block of columns at a
//! time so that it is read as one stream. The kernel multiplies a strip by a *panel* of tokens,
//! and decodes each weight once for all of them. Every output is summed in column order whatever
//! the panel's size, so a token's bits do not depend on its neighbours.

mod float;
mod input;
mod integer;
mod store;

use std::{hint, ops::Range};

use volano_program::{EncodedRows, Encoding, FloatType, Grouped};

use crate::isa::{CACHE_LINE, Core, MAX_LANES};
use float::Floats;
pub(crate) use input::{Input, Inputs, panels};
use integer::Integers;
pub(crate) use store::{Layout, Packed, Store};

/// Tiles in a strip.
const TILES: usize = 4;
/// Columns in one piece of a token's input.
const CHUNK: usize = 32;
/// The most tokens in a panel.
const MAX_PANEL: usize = 8;
/// How far ahead of the kernel weights are fetched, at least.
const READ_AHEAD_BYTES: usize = 4096;

/// For each token of a panel, an output for each row of a strip.
pub(crate) type Products = [[f32; TILES * MAX_LANES]; MAX_PANEL];

/// Running sums, by tile and token.
type Sums<C, const TOKENS: usize> = [[<C as Core>::Floats; TOKENS]; TILES];

pub(crate) const fn strip_rows<C: Core>() -> usize {
    TILES * C::LANES
}

/// How many tiles fit in the registers beside `tokens` tokens.
const fn tiles_at_once<C: Core>(tokens: usize) -> usize {
    if tokens * TILES <= C::SUMS { TILES } else { C::SUMS.div_ceil(tokens) }
}

/// Weights for a decoder to fetch while it works on a chunk. A burst would stall it, so it fetches
/// them a part at a time.
#[derive(Clone, Copy)]
struct ReadAhead {
    start: *const u8,
    bytes: usize,
}

impl ReadAhead {
    #[inline(always)]
    fn fetch<C: Core>(self, c: C, part: usize, parts: usize) {
        let lines = self.bytes.div_ceil(CACHE_LINE);
        for line in 0..lines.div_ceil(parts) {
            let line = part * lines.div_ceil(parts) + line;
            if line < lines {
                c.prefetch(self.start.wrapping_add(line * CACHE_LINE));
            }
        }
    }
}

/// How one block of a tile is stored and multiplied.
trait Decoder: Copy + Send + Sync + 'static {
    /// The form in which it takes a [`CHUNK`] of a token.
    type Input: Input;
    /// Columns in a block: whole chunks.
    const COLUMNS: usize;
    /// Bytes that a block takes for each row.
    const BYTES: usize;

    /// Writes the weights at `range` of `rows`, one block at most, to a lane of a zeroed tile.
    fn pack<C: Core>(rows: &EncodedRows, range: Range<usize>, lane: usize, tile: &mut [u8]);

    /// Adds the products of one chunk of a block, for [`tiles_at_once`] consecutive `tiles`.
    fn accumulate<C: Core, const TOKENS: usize>(
        self,
        c: C,
        tiles: &[u8],
        chunk: usize,
        ahead: ReadAhead,
        x: &[Self::Input; TOKENS],
        sums: &mut Sums<C, TOKENS>,
    );
}

/// A [`Decoder`] with its type erased.
pub(crate) trait Kernel<C>: Send + Sync {
    fn strip_bytes(&self, columns: usize) -> usize;

    /// Writes the first `count` of `rows` to a zeroed strip.
    fn pack(&self, rows: &EncodedRows, count: usize, columns: usize, strip: &mut [u8]);

    /// Asks for the form of input that it multiplies.
    fn request(&self, inputs: &mut Inputs);

    fn multiply(
        &self,
        c: C,
        strip: &[u8],
        inputs: &Inputs,
        panel: Range<usize>,
        out: &mut Products,
    );
}

fn kernel<C: Core>(c: C, encoding: Encoding) -> Option<Box<dyn Kernel<C>>> {
    Some(match encoding {
        Encoding::Float(FloatType::F32) => Box::new(Floats(float::F32)),
        Encoding::Float(FloatType::F16) => Box::new(Floats(float::F16)),
        Encoding::Float(FloatType::Bf16) => match c.bf16_dot() {
            Some(dot) => Box::new(dot),
            None => Box::new(Floats(float::Bf16)),
        },
        Encoding::Grouped(e) => match e {
            _ if e == Grouped::symmetric(4) => {
                Box::new(Integers::<4, 32, false, false> { zero: 8 })
            }
            _ if e == Grouped::symmetric(5) => {
                Box::new(Integers::<5, 32, false, false> { zero: 16 })
            }
            _ if e == Grouped::symmetric(8) => {
                Box::new(Integers::<8, 32, false, false> { zero: 128 })
            }
            _ if e == Grouped::two_level_affine(4) => {
                Box::new(Integers::<4, 32, true, true> { zero: 0 })
            }
            _ if e == Grouped::two_level_affine(5) => {
                Box::new(Integers::<5, 32, true, true> { zero: 0 })
            }
            _ if e == Grouped::two_level_symmetric(6) => {
                Box::new(Integers::<6, 16, false, true> { zero: 32 })
            }
            _ => return None,
        },
    })
}

impl<C: Core, D: Decoder> Kernel<C> for D {
    fn strip_bytes(&self, columns: usize) -> usize {
        columns.div_ceil(D::COLUMNS) * D::BYTES * strip_rows::<C>()
    }

    fn pack(&self, rows: &EncodedRows, count: usize, columns: usize, strip: &mut [u8]) {
        for (index, tile) in strip.chunks_exact_mut(D::BYTES * C::LANES).enumerate() {
            let (column, first_row) = (index / TILES * D::COLUMNS, index % TILES * C::LANES);
            let width = D::COLUMNS.min(columns - column);
            for (lane, row) in (first_row..count).take(C::LANES).enumerate() {
                let start = row * columns + column;
                D::pack::<C>(rows, start..start + width, lane, tile);
            }
        }
    }

    fn request(&self, inputs: &mut Inputs) {
        D::Input::request(inputs);
    }

    fn multiply(
        &self,
        c: C,
        strip: &[u8],
        inputs: &Inputs,
        panel: Range<usize>,
        out: &mut Products,
    ) {
        let x = inputs.panel(&panel);
        // The guards keep panels that a core never makes from being compiled.
        match panel.len() {
            8 if const { C::SUMS >= 16 } => multiply::<C, D, 8>(c, *self, strip, x, out),
            4 if const { C::SUMS >= 8 } => multiply::<C, D, 4>(c, *self, strip, x, out),
            2 => multiply::<C, D, 2>(c, *self, strip, x, out),
            _ => multiply::<C, D, 1>(c, *self, strip, x, out),
        }
    }
}

fn multiply<C: Core, D: Decoder, const TOKENS: usize>(
    c: C,
    decoder: D,
    strip: &[u8],
    x: &[D::Input],
    out: &mut Products,
) {
    c.run(
        #[inline(always)]
        || {
            let tiles = const { tiles_at_once::<C>(TOKENS) };
            let (tile_bytes, chunks) = (D::BYTES * C::LANES, D::COLUMNS / CHUNK);
            let block_bytes = TILES * tile_bytes;
            let chunk_bytes = tiles * tile_bytes / chunks;
            // A block's tiles are read side by side, so fetching stays whole blocks ahead.
            let distance = READ_AHEAD_BYTES.next_multiple_of(block_bytes);
            let mut passes = [[[c.splat(0.0); TOKENS]; TILES]; TILES];
            let x = x.as_chunks::<TOKENS>().0.chunks_exact(chunks);
            for (block, x) in strip.chunks_exact(block_bytes).zip(x) {
                for (pass, sums) in passes[..TILES / tiles].iter_mut().enumerate() {
                    if tiles < TILES {
                        // With its address out, the array stays in memory, and leaves the registers
                        // to the decoder.
                        hint::black_box(&mut *sums);
                    }
                    let block = &block[pass * tiles * tile_bytes..][..tiles * tile_bytes];
                    for (chunk, x) in (0..chunks).zip(x) {
                        let start = block.as_ptr().wrapping_add(distance + chunk * chunk_bytes);
                        let ahead = ReadAhead { start, bytes: chunk_bytes };
                        decoder.accumulate(c, block, chunk, ahead, x, sums);
                    }
                }
            }
            for tile in 0..TILES {
                for (sum, out) in passes[tile / tiles][tile % tiles].iter().zip(&mut *out) {
                    c.store(*sum, &mut out[tile * C::LANES..]);
                }
            }
        },
    );
}
