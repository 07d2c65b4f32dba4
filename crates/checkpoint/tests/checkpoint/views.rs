//! Views give the right rows of any encoding, however they are cut into reads.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use volano_checkpoint::view::{Runs, concatenate, transpose_each};
use volano_program::FloatType::{Bf16, F16, F32};
use volano_program::{
    Code, EncodedRows, Encoding, Grouped, Matrix, Offset, Scale, WeightError, WeightSource,
};

const COLUMNS: usize = 256;

fn matrices(rows: usize, seed: u64) -> Vec<Matrix> {
    let grouped = [
        Grouped::affine(4, 64, Bf16),
        Grouped::zero_point(4, 128, F16),
        Grouped { code: Code::Fp4, group: 16, scale: Scale::Fp8, offset: Offset::None },
        Grouped {
            scale: Scale::TwoLevel,
            offset: Offset::LikeScale,
            ..Grouped::affine(4, 32, F16)
        },
    ];
    let encodings = grouped.map(Encoding::Grouped).into_iter().chain([Encoding::Float(Bf16)]);
    encodings.map(|encoding| Matrix::random(rows, COLUMNS, encoding, 1.0, seed)).collect()
}

/// Reads a matrix whole, and checks that short reads give the same.
fn weights(matrix: &Matrix) -> Vec<f32> {
    let whole = matrix.decode(0..matrix.rows).unwrap();
    for length in [1, 7, 16] {
        let starts = (0..matrix.rows).step_by(length);
        let reads = starts.flat_map(|at| matrix.decode(at..matrix.rows.min(at + length)).unwrap());
        assert_eq!(reads.collect::<Vec<_>>(), whole, "{matrix:?} in reads of {length}");
    }
    whole
}

#[test]
fn runs_of_rows() {
    for matrix in matrices(60, 0) {
        for (within, period) in [(1..2, 2), (0..1, 2), (2..5, 6), (10..20, 20), (3..44, 60)] {
            let rows = (0..matrix.rows).filter(|row| within.contains(&(row % period)));
            let expected: Vec<_> =
                rows.flat_map(|row| matrix.decode(row..row + 1).unwrap()).collect();
            assert_eq!(weights(&Runs { within, period }.of_matrix(&matrix)), expected);
        }
    }
}

#[test]
fn one_matrix_after_another() {
    for ((a, b), c) in matrices(5, 1).into_iter().zip(matrices(20, 2)).zip(matrices(3, 3)) {
        let parts = [a, b, c];
        let expected: Vec<_> = parts.iter().flat_map(weights).collect();
        assert_eq!(weights(&concatenate(&parts).unwrap()), expected);
    }
    assert!(concatenate(&matrices(4, 0)).is_none());
}

#[test]
fn transposed_blocks() {
    for float in [F32, Bf16] {
        let matrix = Matrix::random(3 * 6, 10, Encoding::Float(float), 1.0, 0);
        let stored = weights(&matrix);
        let expected = (0..180).map(|i| stored[i / 60 * 60 + i % 6 * 10 + i % 60 / 6]);
        let view = transpose_each(&matrix, 3).unwrap();
        assert_eq!((view.rows, weights(&view)), (30, expected.collect()));
    }
    assert!(transpose_each(&matrices(4, 0)[0], 2).is_none());
    let by_row =
        Matrix::random(32, 32, Encoding::Grouped(Grouped::scaled(Code::Fp8, 16, F32)), 1.0, 0);
    crate::assert_says(transpose_each(&by_row, 2).unwrap().decode(0..1), &["square blocks"]);
}

/// Notes the rows that are read.
struct Watched(Matrix, Mutex<Vec<Range<usize>>>);

impl WeightSource for Watched {
    fn append(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
        self.1.lock().unwrap().push(rows.clone());
        self.0.source.append(rows, out)
    }
}

#[test]
fn a_pass_over_alternate_transposed_rows_reads_each_block_once_and_keeps_none() {
    let stored = Matrix::random(2 * 8, 64, Encoding::Float(Bf16), 1.0, 0);
    let watched = Arc::new(Watched(stored.clone(), Mutex::default()));
    let transposed = transpose_each(&Matrix { source: watched.clone(), ..stored }, 2).unwrap();
    for within in [0..1, 1..2] {
        let view = Runs { within, period: 2 }.of_matrix(&transposed);
        (0..view.rows).step_by(8).for_each(|row| drop(view.decode(row..row + 8).unwrap()));
    }
    assert_eq!(*watched.1.lock().unwrap(), [0..8, 8..16, 0..8, 8..16]);
}
