//! Weights in the order in which the tensor cores want them.
//!
//! A tile is 16 rows: an upper half and a lower one. Its bytes are a run of spans of 64 columns,
//! each laid out so that a lane loads its share of four fragments in one or two instructions.
//! Every row is scaled by a power of two to suit 16-bit floats, and its factor undoes that.

mod codec;

use std::ops::Range;

use volano_program::{EncodedRows, Matrix, WeightError};

pub(crate) use codec::Codec;

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const SPAN_COLUMNS: usize = 64;
const HALF_ROWS: usize = TILE_ROWS / 2;

/// Matrices of one encoding and width, to be repacked together.
#[derive(Clone, Debug)]
pub(crate) struct Tiles {
    pub codec: Codec,
    matrices: Vec<Matrix>,
    is_interleaved: bool,
}

impl Tiles {
    /// The rows of each matrix after those of the one before.
    pub fn stacked(matrices: Vec<Matrix>) -> Result<Self, String> {
        Ok(Self { codec: Codec::new(matrices[0].encoding)?, matrices, is_interleaved: false })
    }

    /// The first of two matrices in the upper half of each tile, and the second in the lower.
    pub fn interleaved(matrices: Vec<Matrix>) -> Result<Self, String> {
        Ok(Self { is_interleaved: true, ..Self::stacked(matrices)? })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.is_interleaved == other.is_interleaved
            && self
                .matrices
                .iter()
                .map(Matrix::identity)
                .eq(other.matrices.iter().map(Matrix::identity))
    }

    pub fn outputs(&self) -> usize {
        if self.is_interleaved {
            self.matrices[0].rows
        } else {
            self.matrices.iter().map(|matrix| matrix.rows).sum()
        }
    }

    pub fn count(&self) -> usize {
        self.outputs().div_ceil(if self.is_interleaved { HALF_ROWS } else { TILE_ROWS })
    }

    pub fn spans(&self) -> usize {
        self.matrices[0].columns.div_ceil(SPAN_COLUMNS)
    }

    pub fn tile_bytes(&self) -> usize {
        self.codec.bytes_before(self.spans())
    }

    /// The factors of all rows follow all tiles.
    pub fn factors_offset(&self) -> usize {
        self.count() * self.tile_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.factors_offset() + self.count() * TILE_ROWS * size_of::<f32>()
    }

    /// The matrices and rows that fill half a tile, from its top. Any rows left over are zero.
    fn sources(&self, half: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut first = HALF_ROWS * if self.is_interleaved { half / 2 } else { half };
        let mut end = first + HALF_ROWS;
        let matrices = self
            .matrices
            .iter()
            .enumerate()
            .filter(move |(index, _)| !self.is_interleaved || *index == half % 2);
        matrices.filter_map(move |(index, matrix)| {
            let rows = first..end.min(matrix.rows);
            (first, end) = (first.saturating_sub(matrix.rows), end.saturating_sub(matrix.rows));
            (!rows.is_empty()).then_some((index, rows))
        })
    }

    /// Puts one number for each row of each matrix in the order of the tiles' rows.
    pub fn arrange(&self, numbers: &[Option<&[f32]>]) -> Vec<f32> {
        let mut arranged = Vec::new();
        for half in 0..2 * self.count() {
            for (matrix, rows) in self.sources(half) {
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
        for (index, bytes) in bytes.chunks_mut(self.tile_bytes()).enumerate() {
            for is_lower in [false, true] {
                let half = 2 * index + usize::from(is_lower);
                let mut count = 0;
                rows.clear();
                for (matrix, range) in self.sources(2 * tiles.start + half) {
                    count += range.len();
                    self.matrices[matrix].source.append(range, &mut rows)?;
                }
                let factors = &mut factors[half * HALF_ROWS..][..count];
                self.codec.pack(&rows, self.matrices[0].columns, is_lower, bytes, factors);
            }
        }
        Ok((bytes, factors))
    }
}
