//! The part of the matrix kernel that is compiled for each kind of code.

use std::ops::Range;

use volano_program::{Code, Encoding, FloatType};

use super::{
    CHUNK, Inputs, ReadAhead, Strip, TILES, Wide, Widened,
    float::{self, Floats},
    input::{Input, panels},
    integer::Integers,
};
use crate::isa::Core;

/// How many tiles fit in the registers beside `tokens` tokens.
pub(super) const fn tiles_at_once<C: Core>(tokens: usize) -> usize {
    if tokens * TILES <= C::SUMS { TILES } else { C::SUMS.div_ceil(tokens) }
}

/// One block of a strip.
pub(super) struct Block<'a, C: Core> {
    pub strip: Strip<'a>,
    pub codes: &'a [u8],
    pub chunks: Range<usize>,
    pub widened: &'a Widened<C>,
    /// Turns the index of a half chunk into that of its group.
    pub group_shift: u32,
}

/// One chunk of [`tiles_at_once`] consecutive tiles.
pub(super) struct Piece<'a, C: Core> {
    pub codes: &'a [u8],
    pub first_tile: usize,
    /// Those of each half of the chunk.
    pub scales: [&'a Wide<C>; 2],
    /// Whether the halves are different groups.
    pub two_groups: bool,
    pub ahead: ReadAhead,
}

/// How one chunk of a tile is stored and multiplied.
pub(super) trait Decoder: Copy + Send + Sync + 'static {
    /// The form in which it takes a chunk of a token.
    type Input: Input;
    /// Bytes that a weight takes in [`volano_program::EncodedRows::codes`].
    const SOURCE_BYTES: usize;
    /// Bytes that a chunk takes for each row.
    const BYTES: usize;

    /// Writes up to a chunk of `codes` to a lane of a zeroed tile.
    fn pack<C: Core>(codes: &[u8], lane: usize, tile: &mut [u8]);

    /// Adds a piece's products to `sums`.
    fn accumulate<C: Core, const TOKENS: usize>(
        &self,
        c: C,
        piece: &Piece<'_, C>,
        x: &[Self::Input; TOKENS],
        sums: &mut [Wide<C>; TOKENS],
    );
}

/// A [`Decoder`] with its type erased.
pub(super) trait AnyDecoder<C: Core>: Send + Sync {
    fn chunk_bytes(&self) -> usize;

    /// Writes the `weights` among `codes` to one row of a zeroed block.
    fn pack(&self, codes: &[u8], weights: Range<usize>, row: usize, block: &mut [u8]);

    fn request(&self, inputs: &mut Inputs);

    fn multiply(
        &self,
        c: C,
        block: &Block<'_, C>,
        inputs: &Inputs,
        batch: &Range<usize>,
        sums: &mut [Wide<C>],
    );
}

pub(super) fn of<C: Core>(c: C, encoding: Encoding) -> Box<dyn AnyDecoder<C>> {
    match encoding {
        Encoding::Float(FloatType::F32) => Box::new(Floats(float::F32)),
        Encoding::Float(FloatType::F16) => Box::new(Floats(float::F16)),
        Encoding::Float(FloatType::Bf16) => match c.bf16_dot() {
            Some(dot) => Box::new(dot),
            None => Box::new(Floats(float::Bf16)),
        },
        Encoding::Grouped(grouped) => match grouped.code {
            Code::Integer { bits: 2, .. } => Box::new(Integers::<2, 2>::PLAIN),
            Code::Integer { bits: 3, .. } => Box::new(Integers::<3, 3>::PLAIN),
            Code::Integer { bits: 4, .. } => Box::new(Integers::<4, 4>::PLAIN),
            Code::Integer { bits: 5, .. } => Box::new(Integers::<5, 5>::PLAIN),
            Code::Integer { bits: 6, .. } => Box::new(Integers::<6, 6>::PLAIN),
            Code::Integer { .. } => Box::new(Integers::<8, 8>::PLAIN),
            Code::Fp4 => Box::new(Integers::<4, 5>::looked_up(grouped.code)),
            Code::Iq4 => Box::new(Integers::<4, 8>::looked_up(grouped.code)),
            Code::Fp8 => Box::new(Floats(float::Fp8)),
        },
    }
}

impl<C: Core, D: Decoder> AnyDecoder<C> for D {
    fn chunk_bytes(&self) -> usize {
        D::BYTES
    }

    fn pack(&self, codes: &[u8], weights: Range<usize>, row: usize, block: &mut [u8]) {
        let codes = &codes[weights.start * D::SOURCE_BYTES..weights.end * D::SOURCE_BYTES];
        let tiles = block.chunks_exact_mut(D::BYTES * C::LANES).skip(row / C::LANES).step_by(TILES);
        for (codes, tile) in codes.chunks(CHUNK * D::SOURCE_BYTES).zip(tiles) {
            D::pack::<C>(codes, row % C::LANES, tile);
        }
    }

    fn request(&self, inputs: &mut Inputs) {
        D::Input::request(inputs);
    }

    fn multiply(
        &self,
        c: C,
        block: &Block<'_, C>,
        inputs: &Inputs,
        batch: &Range<usize>,
        sums: &mut [Wide<C>],
    ) {
        for panel in panels::<C>(batch) {
            let x = inputs.panel(&panel, &block.chunks);
            let sums = &mut sums[panel.start - batch.start..];
            // The guards keep panels that a core never makes from being compiled.
            match panel.len() {
                8 if const { C::SUMS >= 16 } => multiply::<C, D, 8>(c, self, block, x, sums),
                4 if const { C::SUMS >= 8 } => multiply::<C, D, 4>(c, self, block, x, sums),
                2 => multiply::<C, D, 2>(c, self, block, x, sums),
                _ => multiply::<C, D, 1>(c, self, block, x, sums),
            }
        }
    }
}

fn multiply<C: Core, D: Decoder, const TOKENS: usize>(
    c: C,
    decoder: &D,
    block: &Block<'_, C>,
    x: &[D::Input],
    sums: &mut [Wide<C>],
) {
    let sums = &mut sums.as_chunks_mut::<TOKENS>().0[0];
    let Block { strip, codes, widened, group_shift, .. } = *block;
    c.run(
        #[inline(always)]
        move || {
            let (tiles, tile_bytes) = (const { tiles_at_once::<C>(TOKENS) }, D::BYTES * C::LANES);
            let chunks = codes.chunks_exact(TILES * tile_bytes).zip(x.as_chunks::<TOKENS>().0);
            for (chunk, (codes, x)) in chunks.enumerate() {
                let scales = |half: usize| &widened.scales[(2 * chunk + half) >> group_shift];
                let (scales, two_groups) = ([scales(0), scales(1)], group_shift == 0);
                for pass in 0..TILES / tiles {
                    let first_tile = pass * tiles;
                    let codes = &codes[first_tile * tile_bytes..][..tiles * tile_bytes];
                    let ahead = strip.ahead_of(codes);
                    let piece = Piece { codes, first_tile, scales, two_groups, ahead };
                    decoder.accumulate(c, &piece, x, sums);
                }
            }
        },
    );
}
