//! Matrices made of parts of others, in any encoding. Nothing is read until a view is.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use volano_program::{
    Code, EncodedRows, Encoding, Grouped, Matrix, Scale, WeightError, WeightSource,
};

/// Runs shorter than this are read together with the rows between them, in one call.
const SHORT_RUN: usize = 8;

/// The same run of rows out of each period.
#[derive(Clone, Debug)]
pub struct Runs {
    /// The rows to take, counted from the start of a period. It is not empty.
    pub within: Range<usize>,
    /// It divides the number of rows.
    pub period: usize,
}

impl Runs {
    /// These rows of a matrix.
    pub fn of_matrix(&self, matrix: &Matrix) -> Matrix {
        let rows = matrix.rows / self.period * self.within.len();
        let source = Selection { source: matrix.source.clone(), runs: self.clone() };
        Matrix { rows, source: Arc::new(source), ..matrix.clone() }
    }

    /// These elements of a vector, such as the matrix's bias.
    pub fn of_vector(&self, vector: &[f32]) -> Vec<f32> {
        vector.chunks(self.period).flat_map(|run| &run[self.within.clone()]).copied().collect()
    }

    /// Where selected `rows` are stored.
    fn stored(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        by_block(rows, self.within.len()).map(|(period, rows)| {
            let start = period * self.period + self.within.start;
            start + rows.start..start + rows.end
        })
    }
}

struct Selection {
    source: Arc<dyn WeightSource>,
    runs: Runs,
}

impl WeightSource for Selection {
    fn append(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
        let (length, period) = (self.runs.within.len(), self.runs.period);
        if length >= SHORT_RUN || rows.is_empty() {
            return self.runs.stored(rows).try_for_each(|run| self.source.append(run, out));
        }
        let span = rows.start / length * period..rows.end.div_ceil(length) * period;
        let mut all = EncodedRows::default();
        self.source.append(span.clone(), &mut all)?;
        for run in self.runs.stored(rows) {
            all.copy_rows(span.len(), run.start - span.start..run.end - span.start, out);
        }
        Ok(())
    }
}

/// The first and the last half of each row, unless that would cut a block of its encoding.
pub fn halves(matrix: &Matrix) -> Option<[Matrix; 2]> {
    let block = if let Encoding::Grouped(grouped) = matrix.encoding { grouped.block() } else { 1 };
    let half = |index| {
        let source = Arc::new(Half { source: matrix.source.clone(), index });
        Matrix { columns: matrix.columns / 2, source, ..matrix.clone() }
    };
    matrix.columns.is_multiple_of(2 * block).then(|| [0, 1].map(half))
}

struct Half {
    source: Arc<dyn WeightSource>,
    index: usize,
}

impl WeightSource for Half {
    fn append(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
        let mut whole = EncodedRows::default();
        for row in rows {
            whole.clear();
            self.source.append(row..row + 1, &mut whole)?;
            if let [scale] = whole.scales[..] {
                // It is the whole row's.
                whole.scales.push(scale);
            }
            whole.copy_rows(2, self.index..self.index + 1, out);
        }
        Ok(())
    }
}

/// The rows of one matrix after those of another, if all agree in encoding and columns.
pub fn concatenate(parts: &[Matrix]) -> Option<Matrix> {
    let first = parts.first()?;
    let (mut rows, mut placed) = (0, Vec::new());
    for part in parts {
        if (part.encoding, part.columns) != (first.encoding, first.columns) {
            return None;
        }
        placed.push((rows..rows + part.rows, part.source.clone()));
        rows += part.rows;
    }
    Some(Matrix { rows, source: Arc::new(Concatenation(placed)), ..first.clone() })
}

/// Each part, with the rows that it has in the whole.
struct Concatenation(Vec<(Range<usize>, Arc<dyn WeightSource>)>);

impl WeightSource for Concatenation {
    fn append(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
        let first = self.0.partition_point(|(place, _)| place.end <= rows.start);
        for (place, source) in self.0[first..].iter().take_while(|part| part.0.start < rows.end) {
            let start = rows.start.max(place.start) - place.start;
            source.append(start..rows.end.min(place.end) - place.start, out)?;
        }
        Ok(())
    }
}

/// Transposes each of the `count` equal blocks of rows in a matrix, if it is of floats or of FP8.
/// FP8 must have a scale for each square of a group's side, or else reading fails.
pub fn transpose_each(matrix: &Matrix, count: usize) -> Option<Matrix> {
    let (element, group) =
        match matrix.encoding {
            Encoding::Float(float) => (float.bytes(), None),
            Encoding::Grouped(Grouped {
                code: Code::Fp8, scale: Scale::Float(_), group, ..
            }) if (matrix.rows / count).is_multiple_of(group) => (1, Some(group)),
            Encoding::Grouped(_) => return None,
        };
    let blocks = (0..count).map(|_| Mutex::default()).collect();
    let source = Transposition { stored: matrix.clone(), element, group, blocks };
    let (rows, columns) = (count * matrix.columns, matrix.rows / count);
    Some(Matrix { rows, columns, source: Arc::new(source), ..matrix.clone() })
}

struct Transposition {
    stored: Matrix,
    /// The bytes of a weight.
    element: usize,
    /// The side of the squares that share a scale, if there are scales.
    group: Option<usize>,
    blocks: Vec<Mutex<Option<Block>>>,
}

/// Any row of the result needs all of a stored block, so that is kept until it has served as many
/// rows as it has. A pass over the matrix thus reads it once, and leaves nothing behind.
struct Block {
    stored: Arc<EncodedRows>,
    rows_served: usize,
}

impl Transposition {
    fn block(&self, index: usize, rows: usize) -> Result<Arc<EncodedRows>, WeightError> {
        let mut slot = self.blocks[index].lock().unwrap_or_else(PoisonError::into_inner);
        let mut block = match slot.take() {
            Some(block) => block,
            None => {
                let (height, mut read) =
                    (self.stored.rows / self.blocks.len(), EncodedRows::default());
                self.stored.read(index * height..(index + 1) * height, &mut read)?;
                self.check_squares(&read.scales)?;
                Block { stored: Arc::new(read), rows_served: 0 }
            }
        };
        block.rows_served += rows;
        let stored = block.stored.clone();
        *slot = (block.rows_served < self.stored.columns).then_some(block);
        Ok(stored)
    }

    fn check_squares(&self, scales: &[f32]) -> Result<(), WeightError> {
        let Some(group) = self.group else { return Ok(()) };
        let across = self.stored.columns / group;
        let mut bands = scales.chunks(group * across);
        if bands.all(|band| band.chunks(across).all(|row| row == &band[..across])) {
            return Ok(());
        }
        let cause = "their scales are not those of square blocks; use a GGUF or unquantized copy";
        Err(WeightError { name: "transposed FP8 experts".to_owned(), cause: cause.into() })
    }
}

impl WeightSource for Transposition {
    fn append(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
        for (index, columns) in by_block(rows, self.stored.columns) {
            // A reader with a cache of its own may never ask for the rest, so nothing is kept.
            let served = if out.bypasses_cache { self.stored.columns } else { columns.len() };
            let (block, width) = (self.block(index, served)?, self.stored.columns);
            append_columns(&block.codes, self.element, width, columns.clone(), &mut out.codes);
            if let Some(group) = self.group {
                let down = |column: usize| block.scales[column / group..].iter().step_by(width);
                out.scales.extend(columns.flat_map(down));
            }
        }
        Ok(())
    }
}

/// Appends `columns` of a block, each as a row. It is `width` elements wide, and an `element` has
/// one, two or four bytes.
pub(crate) fn append_columns(
    block: &[u8],
    element: usize,
    width: usize,
    columns: Range<usize>,
    out: &mut Vec<u8>,
) {
    let gather = match element {
        1 => gather_columns::<1>,
        2 => gather_columns::<2>,
        _ => gather_columns::<4>,
    };
    gather(block, width, columns, out);
}

/// Each row is visited once, because rows lie too far apart to stay in the cache.
fn gather_columns<const BYTES: usize>(
    block: &[u8],
    width: usize,
    columns: Range<usize>,
    out: &mut Vec<u8>,
) {
    let (elements, start) = (block.as_chunks::<BYTES>().0, out.len());
    let height = elements.len() / width;
    out.resize(start + columns.len() * height * BYTES, 0);
    let out = out[start..].as_chunks_mut::<BYTES>().0;
    for (row, elements) in elements.chunks(width).enumerate() {
        for (column, element) in elements[columns.clone()].iter().enumerate() {
            out[column * height + row] = *element;
        }
    }
}

/// Cuts `rows` at multiples of `size`: each block's index, and the rows wanted within it.
fn by_block(rows: Range<usize>, size: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (rows.start / size..rows.end.div_ceil(size)).map(move |block| {
        let start = block * size;
        (block, rows.start.saturating_sub(start)..(rows.end - start).min(size))
    })
}
