//! Weights in the order in which the tensor cores want them.
//!
//! A tile is 16 rows: an upper half and a lower one. Its bytes are a run of spans of 64 columns,
//! each laid out so that a lane loads its share of four fragments in one or two instructions.
//! Every row is scaled to suit 16-bit floats, and its factor undoes that.

mod codec;
mod codes;
mod grouped;

use std::ops::Range;

use half::f16;
use volano_program::{EncodedRows, Encoding, FloatType, Matrix, WeightError};

pub(crate) use codec::Codec;

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const SPAN_COLUMNS: usize = 64;
const HALF_ROWS: usize = TILE_ROWS / 2;

/// Matrices of one encoding and width, to be repacked together.
#[derive(Clone, Debug)]
pub(crate) struct Tiles {
    pub codec: Codec,
    /// For each expert. Any beyond the matrices' rows have weights of zero.
    pub outputs: usize,
    matrices: Vec<Matrix>,
    /// Each has an equal run of the rows of every matrix, and tiles of its own.
    experts: usize,
    is_interleaved: bool,
}

/// Where a row sits in its tile.
#[derive(Clone, Copy)]
struct Seat {
    row: usize,
    half: usize,
}

impl Tiles {
    /// The rows of each matrix after those of the one before.
    pub fn stacked(matrices: Vec<Matrix>, experts: usize) -> Self {
        let outputs = matrices.iter().map(|matrix| matrix.rows / experts).sum();
        Self {
            codec: Codec::new(matrices[0].encoding),
            outputs,
            matrices,
            experts,
            is_interleaved: false,
        }
    }

    /// A matrix whose rows are looked up. Unless it is f32, a product can share it.
    pub fn table(matrix: &Matrix) -> Self {
        let tiles = Self::stacked(vec![matrix.clone()], 1);
        if matrix.encoding == Encoding::Float(FloatType::F32) {
            Self { codec: Codec::Singles, ..tiles }
        } else {
            tiles
        }
    }

    /// The first of two matrices in the upper half of each tile, and the second in the lower.
    pub fn interleaved(matrices: Vec<Matrix>, experts: usize) -> Self {
        let outputs = matrices[0].rows / experts;
        Self { is_interleaved: true, outputs, ..Self::stacked(matrices, experts) }
    }

    /// Those of one expert alone, with its rows read into memory.
    pub fn hold(&self, expert: usize) -> Result<Self, WeightError> {
        let matrices = self.matrices.iter().map(|matrix| {
            let own = matrix.rows / self.experts;
            matrix.hold(expert * own..(expert + 1) * own)
        });
        Ok(Self { matrices: matrices.collect::<Result<_, _>>()?, experts: 1, ..*self })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let shape =
            |tiles: &Self| (tiles.tile_bytes(), tiles.outputs, tiles.experts, tiles.is_interleaved);
        shape(self) == shape(other)
            && self
                .matrices
                .iter()
                .map(Matrix::identity)
                .eq(other.matrices.iter().map(Matrix::identity))
    }

    /// The tiles of one expert.
    pub fn count(&self) -> usize {
        self.outputs.div_ceil(if self.is_interleaved { HALF_ROWS } else { TILE_ROWS })
    }

    pub fn stored_count(&self) -> usize {
        self.experts * self.count()
    }

    pub fn spans(&self) -> usize {
        self.matrices[0].columns.div_ceil(SPAN_COLUMNS)
    }

    pub fn tile_bytes(&self) -> usize {
        self.codec.bytes_of(self.spans())
    }

    /// The factors of all rows follow all tiles.
    pub fn factors_offset(&self) -> usize {
        self.stored_count() * self.tile_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.factors_offset() + self.stored_count() * TILE_ROWS * size_of::<f32>()
    }

    /// The matrices and rows that fill half a tile, from its top. Any rows left over are zero.
    fn sources(&self, tile: usize, half: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (expert, tile) = (tile / self.count(), tile % self.count());
        let mut first = HALF_ROWS * if self.is_interleaved { tile } else { 2 * tile + half };
        let mut end = first + HALF_ROWS;
        let matrices = self
            .matrices
            .iter()
            .enumerate()
            .filter(move |(index, _)| !self.is_interleaved || *index == half);
        matrices.filter_map(move |(index, matrix)| {
            let own = matrix.rows / self.experts;
            let rows = expert * own + first..expert * own + end.min(own);
            (first, end) = (first.saturating_sub(own), end.saturating_sub(own));
            (!rows.is_empty()).then_some((index, rows))
        })
    }

    /// Puts one number for each row of each matrix in the order of the tiles' rows.
    pub fn arrange(&self, numbers: &[Option<&[f32]>]) -> Vec<f32> {
        let mut arranged = Vec::new();
        for half in 0..2 * self.stored_count() {
            for (matrix, rows) in self.sources(half / 2, half % 2) {
                arranged
                    .extend(rows.map(|row| numbers[matrix].map_or(0.0, |numbers| numbers[row])));
            }
            arranged.resize((half + 1) * HALF_ROWS, 0.0);
        }
        arranged
    }

    /// The bytes and the row factors of some of the tiles.
    pub fn pack(&self, tiles: Range<usize>) -> Result<(Vec<u8>, Vec<f32>), WeightError> {
        let mut bytes = vec![0; tiles.len() * self.tile_bytes()];
        let mut factors = vec![0.0; tiles.len() * TILE_ROWS];
        let mut rows = EncodedRows::default();
        for (tile, (bytes, factors)) in
            tiles.zip(bytes.chunks_mut(self.tile_bytes()).zip(factors.chunks_mut(TILE_ROWS)))
        {
            for (half, factors) in factors.chunks_mut(HALF_ROWS).enumerate() {
                let mut count = 0;
                rows.clear();
                for (matrix, range) in self.sources(tile, half) {
                    count += range.len();
                    self.matrices[matrix].source.append(range, &mut rows)?;
                }
                self.codec.pack(&rows, half, bytes, &mut factors[..count]);
            }
        }
        Ok((bytes, factors))
    }
}

/// The power of two that takes `largest` closest to the top of a half's range.
fn headroom(largest: f32) -> f32 {
    let room = (f16::MAX.to_f32() / largest).clamp(2_f32.powi(-100), 2_f32.powi(60));
    f32::from_bits(room.to_bits() & f32::INFINITY.to_bits())
}

fn largest_magnitude(numbers: impl Iterator<Item = f32>) -> f32 {
    // As integers, which lets the loop use vectors.
    f32::from_bits(numbers.map(|number| number.abs().to_bits()).max().unwrap_or(0))
}
