//! The matrix kernel, and the layout of the weights that it reads.
//!
//! A *tile* is as many rows as a vector has lanes, interleaved so that each lane computes one
//! output and no sum crosses lanes. A *strip* is [`TILES`] tiles, stored a [`BLOCK`] of columns at a
//! time so that it is read as one stream: the block's scales and offsets, then its codes a
//! [`CHUNK`] at a time. The kernel widens a block's scales once for a *batch* of tokens, and decodes
//! each weight once for a *panel* of those. Every output is summed in one order whatever their
//! sizes, so a token's bits do not depend on its neighbours.

/// An array with an expression's value for each tile. A closure might not be inlined.
macro_rules! wide {
    ($tile:ident => $value:expr) => {
        [
            {
                let $tile = 0;
                $value
            },
            {
                let $tile = 1;
                $value
            },
            {
                let $tile = 2;
                $value
            },
            {
                let $tile = 3;
                $value
            },
        ]
    };
}
pub(crate) use wide;

mod decoder;
mod factors;
mod float;
mod input;
mod integer;
mod store;

use std::ops::Range;

use bytemuck::Zeroable;
use volano_program::{BLOCK, EncodedRows, Encoding};

use crate::{isa::Core, stream::Stream};
use decoder::{AnyDecoder, Block};
use factors::Factors;
pub(crate) use factors::Widened;
pub(crate) use input::{Inputs, Source, batches};
pub(crate) use store::{Layout, Packed, Store, Tiled};

/// Tiles in a strip.
pub(crate) const TILES: usize = 4;
/// Columns in one piece of a token's input.
const CHUNK: usize = 32;
/// The most tokens in a batch.
pub(crate) const BATCH: usize = 32;

/// A float for each row of a strip.
pub(crate) type Wide<C> = [<C as Core>::Floats; TILES];

pub(crate) const fn strip_rows<C: Core>() -> usize {
    TILES * C::LANES
}

/// Packs and multiplies the strips of one matrix.
pub(crate) struct Kernel<C: Core> {
    c: C,
    decoder: Box<dyn AnyDecoder<C>>,
    factors: Option<Factors>,
    columns: usize,
}

/// Where the parts of a block lie in its strip.
struct Extent {
    chunks: Range<usize>,
    factors: Range<usize>,
    codes: Range<usize>,
}

/// The weights of one block of a strip, among [`EncodedRows`] that are `width` weights wide.
struct Patch {
    rows: Range<usize>,
    columns: Range<usize>,
    width: usize,
}

impl Patch {
    /// Each row's part of a `list` that has `entries` for so many `weights`.
    #[inline(always)]
    fn of<'a, T>(
        &self,
        list: &'a [T],
        entries: usize,
        weights: usize,
    ) -> impl Iterator<Item = &'a [T]> + Clone + use<'a, T> {
        let [start, end, width] =
            [self.columns.start, self.columns.end, self.width].map(|at| at / weights * entries);
        let rows = list[self.rows.start * width..self.rows.end * width].chunks_exact(width);
        rows.map(move |row| &row[start..end])
    }
}

impl<C: Core> Kernel<C> {
    fn new(c: C, encoding: Encoding, columns: usize) -> Self {
        let factors = match encoding {
            Encoding::Float(_) => None,
            Encoding::Grouped(grouped) => Some(Factors(grouped)),
        };
        Self { c, decoder: decoder::of(c, encoding), factors, columns }
    }

    /// The factors of whole rows come before the first block.
    fn header_bytes(&self) -> usize {
        self.factors.map_or(0, Factors::row_bytes) * strip_rows::<C>()
    }

    fn blocks(&self) -> impl Iterator<Item = Extent> {
        let (all, chunk_bytes) = (self.columns.div_ceil(CHUNK), self.decoder.chunk_bytes());
        let mut end = self.header_bytes();
        (0..all).step_by(BLOCK / CHUNK).map(move |first| {
            let chunks = first..all.min(first + BLOCK / CHUNK);
            let mut take = |row_bytes: usize| {
                end += row_bytes * strip_rows::<C>();
                end - row_bytes * strip_rows::<C>()..end
            };
            let factors = take(self.factors.map_or(0, |factors| factors.bytes(chunks.len())));
            Extent { factors, codes: take(chunks.len() * chunk_bytes), chunks }
        })
    }

    fn strip_bytes(&self) -> usize {
        self.blocks().last().map_or(0, |block| block.codes.end)
    }

    /// Writes `some` of the `rows` to a zeroed strip.
    fn pack(&self, rows: &EncodedRows, some: Range<usize>, strip: &mut [u8]) {
        for Extent { chunks, factors, codes } in self.blocks() {
            let columns = chunks.start * CHUNK..self.columns.min(chunks.end * CHUNK);
            let patch = Patch { rows: some.clone(), columns, width: self.columns };
            self.decoder.pack(self.c, &rows.codes, &patch, &mut strip[codes]);
            if let Some(format) = self.factors {
                format.pack(self.c, rows, &patch, &mut strip[factors]);
            }
        }
        if let Some(factors) = self.factors {
            factors.pack_rows(rows, some, self.columns, &mut strip[..self.header_bytes()]);
        }
    }

    /// Asks for the form of input that it multiplies.
    pub fn request(&self, inputs: &mut Inputs) {
        self.decoder.request(inputs);
    }

    /// Writes the products of a strip and a `batch` of `inputs` to `sums`, one for each token.
    pub fn multiply(
        &self,
        c: C,
        strip: Stream<'_>,
        inputs: &Inputs,
        batch: &Range<usize>,
        widened: &mut Widened<C>,
        sums: &mut [Wide<C>],
    ) {
        sums.fill(Zeroable::zeroed());
        for Extent { chunks, factors, codes } in self.blocks() {
            if let Some(format) = self.factors {
                format.widen(c, strip, &strip.bytes[factors], chunks.len(), widened);
                format.add_offsets(c, widened, inputs, batch, &chunks, sums);
            }
            let group_shift = self.factors.map_or(0, Factors::group_shift);
            let block = Block { strip, codes: &strip.bytes[codes], chunks, widened, group_shift };
            self.decoder.multiply(c, &block, inputs, batch, sums);
        }
        if let Some(factors) = self.factors {
            factors.finish(c, &strip.bytes[..self.header_bytes()], sums);
        }
    }
}
