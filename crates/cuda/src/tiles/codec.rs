//! The layout of a tile in each encoding. `kernels/codec.cuh` reads it.

use std::fmt;

use half::{f16, slice::HalfFloatSliceExt};
use volano_program::{EncodedRows, Encoding, FloatType};

use super::{SPAN_COLUMNS, Seat, TILE_ROWS, grouped::Layout, headroom, largest_magnitude};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Codec {
    /// For each step of each span, each lane's fragment as it is multiplied.
    Halves(FloatType),
    Grouped(Layout),
    /// Padded rows of f32, one after another: a table that is only looked up, and so loses nothing.
    Singles,
}

impl Codec {
    pub fn new(encoding: Encoding) -> Self {
        match encoding {
            Encoding::Float(float) => Self::Halves(float),
            Encoding::Grouped(grouped) => Self::Grouped(Layout(grouped)),
        }
    }

    /// The spans that are fetched at once.
    pub fn stage_spans(self) -> usize {
        match self {
            Self::Halves(_) | Self::Singles => 1,
            Self::Grouped(layout) => layout.stage_spans(),
        }
    }

    pub fn stage_bytes(self) -> usize {
        self.bytes_of(self.stage_spans())
    }

    /// The bytes of this many spans, from the start of a stage.
    pub fn bytes_of(self, spans: usize) -> usize {
        match self {
            Self::Halves(_) => spans * TILE_ROWS * SPAN_COLUMNS * size_of::<f16>(),
            Self::Singles => spans * TILE_ROWS * SPAN_COLUMNS * size_of::<f32>(),
            Self::Grouped(layout) => layout.bytes_of(spans),
        }
    }

    /// Adds one half's `rows` to a tile that started as zeros, and gives each row's factor.
    pub(super) fn pack(
        self,
        rows: &EncodedRows,
        half: usize,
        tile: &mut [u8],
        factors: &mut [f32],
    ) {
        let (mut floats, count) = (FloatRow::default(), factors.len());
        for (row, factor) in factors.iter_mut().enumerate() {
            let (seat, length) = (Seat { row, half }, rows.codes.len() / count);
            *factor = match self {
                Self::Halves(float) => {
                    floats.pack(float, &rows.codes[row * length..][..length], seat, tile)
                }
                Self::Grouped(layout) => layout.pack(rows, count, seat, tile),
                Self::Singles => {
                    let start = (half * TILE_ROWS / 2 + row) * tile.len() / TILE_ROWS;
                    tile[start..][..length].copy_from_slice(&rows.codes[row * length..][..length]);
                    1.0
                }
            };
        }
    }
}

/// Its C++ type.
impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Halves(_) | Self::Singles => f.write_str("Halves"),
            Self::Grouped(layout) => layout.fmt(f),
        }
    }
}

/// Buffers for a row of floats. Once scaled, a bf16 weight is exact as a half unless it is under
/// 2^-32 of its row's largest. An f32 weight is rounded to 11 bits, as the tensor cores require.
#[derive(Default)]
struct FloatRow {
    wide: Vec<f32>,
    narrow: Vec<f16>,
}

impl FloatRow {
    fn pack(&mut self, float: FloatType, bytes: &[u8], seat: Seat, tile: &mut [u8]) -> f32 {
        let padded = (bytes.len() / float.bytes()).next_multiple_of(SPAN_COLUMNS);
        self.wide.resize(padded, 0.0);
        self.narrow.resize(padded, f16::ZERO);
        float.decode(bytes, &mut self.wide);
        let scale = headroom(largest_magnitude(self.wide.iter().copied()));
        self.wide.iter_mut().for_each(|weight| *weight *= scale);
        self.narrow.convert_from_f32_slice(&self.wide);

        let steps = bytemuck::cast_slice::<f16, [[u8; 4]; 8]>(&self.narrow);
        for (pairs, fragments) in
            steps.iter().zip(bytemuck::cast_slice_mut::<u8, [[[u8; 4]; 4]; 32]>(tile))
        {
            for (pair, fragment) in fragments[4 * seat.row..][..4].iter_mut().enumerate() {
                (fragment[seat.half], fragment[2 + seat.half]) = (pairs[pair], pairs[4 + pair]);
            }
        }
        scale.recip()
    }
}
