//! A tensor in a file, as a source of weights.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

use positioned_io::ReadAt;
use volano_program::{EncodedRows, Encoding, FloatType, Matrix, WeightError, WeightSource};

use crate::{
    CheckpointError,
    file::{DISK_PIECE_BYTES, ModelFile},
    folder::Quantized,
};

/// Packed bytes read at a time: few enough to be unpacked while they are still in the core's cache.
const PIECE_BYTES: usize = 128 << 10;

/// By the names that transformers gives them.
pub(crate) type Tensors = BTreeMap<String, Arc<Tensor>>;

/// How a file lays out the weights of a row.
#[derive(Clone, Debug)]
pub(crate) enum Layout {
    Float(FloatType),
    Blocks {
        encoding: volano_program::Grouped,
        bytes: usize,
        /// Appends whole blocks.
        unpack: fn(&[u8], &mut EncodedRows),
    },
    /// Spread over several tensors, which have been checked against their files.
    Quantized(Arc<Quantized>),
    /// Zeros that a file may hold whether or not the model has a place for them.
    Filler,
}

/// A type that Volano cannot read. It is an error only if a model needs the tensor.
#[derive(Debug)]
pub(crate) struct UnknownType {
    pub name: String,
    /// The types that it does read from this kind of file.
    pub known: String,
}

#[derive(Debug)]
pub(crate) struct Tensor {
    /// What the file calls it.
    pub name: String,
    pub file: Arc<ModelFile>,
    pub start: u64,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub layout: Result<Layout, UnknownType>,
    /// If set, the file interleaves the two halves of each run of this many rows.
    pub interleaved: Option<usize>,
}

impl Layout {
    pub fn encoding(&self) -> Encoding {
        match *self {
            Self::Float(float) => Encoding::Float(float),
            Self::Blocks { encoding, .. } => Encoding::Grouped(encoding),
            Self::Quantized(ref weight) => Encoding::Grouped(weight.encoding),
            Self::Filler => Encoding::Float(FloatType::F32),
        }
    }

    /// The weights and the bytes of its smallest unit, if rows are read from the tensor itself.
    fn unit(&self) -> (usize, usize) {
        match *self {
            Self::Float(float) => (1, float.bytes()),
            Self::Blocks { encoding, bytes, .. } => (encoding.block(), bytes),
            Self::Quantized(_) | Self::Filler => (1, 0),
        }
    }

    /// The size of a whole number of units.
    fn bytes(&self, weights: usize) -> usize {
        let (unit, bytes) = self.unit();
        (weights / unit).saturating_mul(bytes)
    }
}

impl Tensor {
    /// Checks it against its file, so that reading needs no further checks, and files it as `name`.
    pub fn add_to(self, tensors: &mut Tensors, name: String) -> Result<(), CheckpointError> {
        let corrupt = |problem: &str| {
            CheckpointError::corrupt(&self.file.path, format!("tensor {} {problem}", self.name))
        };
        if self.shape.contains(&0) {
            return Err(corrupt("has a dimension of zero"));
        }
        if tensors.contains_key(&name) {
            return Err(corrupt("is stored twice"));
        }
        if let Ok(layout) = &self.layout {
            if !self.columns().is_multiple_of(layout.unit().0) {
                return Err(corrupt("has rows that end inside a block"));
            }
            let bytes = layout.bytes(self.weights()) as u64;
            self.file.check_range(self.start, bytes, &format!("tensor {}", self.name))?;
        }
        if let Some(run) = self.interleaved
            && !(run.is_multiple_of(2) && self.rows().is_multiple_of(run))
        {
            return Err(corrupt("does not hold whole heads of an even width"));
        }
        tensors.insert(name, Arc::new(self));
        Ok(())
    }

    /// A vector becomes one column.
    pub fn matrix(self: &Arc<Self>, shape: &[usize]) -> Result<Matrix, CheckpointError> {
        let (path, tensor) = (self.file.path.clone(), self.name.clone());
        let encoding = match &self.layout {
            Ok(layout) => layout.encoding(),
            Err(UnknownType { name, known }) => {
                let (found, known) = (name.clone(), known.clone());
                return Err(CheckpointError::TensorType { path, tensor, found, known });
            }
        };
        if self.shape != shape {
            let (found, expected) = (self.shape.clone(), shape.to_vec());
            return Err(CheckpointError::Shape { path, tensor, found, expected });
        }
        Ok(Matrix { rows: self.rows(), columns: self.columns(), encoding, source: self.clone() })
    }

    pub fn is_copy_of(&self, other: &Self) -> Result<bool, WeightError> {
        let (Ok(layout), Ok(other_layout)) = (&self.layout, &other.layout) else {
            return Ok(false);
        };
        if layout.unit().1 == 0
            || other_layout.unit().1 == 0
            || (&self.shape, layout.encoding(), self.interleaved)
                != (&other.shape, other_layout.encoding(), other.interleaved)
        {
            return Ok(false);
        }
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for piece in pieces(0..layout.bytes(self.weights()), PIECE_BYTES) {
            self.read(piece.clone(), &mut ours, 0)?;
            other.read(piece, &mut theirs, 0)?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn weights(&self) -> usize {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    fn columns(&self) -> usize {
        if let [_, .., columns] = self.shape[..] { columns } else { 1 }
    }

    fn rows(&self) -> usize {
        self.weights() / self.columns()
    }

    /// Appends rows in the order in which the file has them.
    fn append_stored(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
        let layout = self.layout.as_ref().map_err(|_| self.error(io::ErrorKind::Unsupported))?;
        let row_bytes = layout.bytes(self.columns());
        let range = rows.start * row_bytes..rows.end * row_bytes;
        let end = out.codes.len();
        let (bytes, unpack): (_, fn(&[u8], &mut EncodedRows)) = match layout {
            Layout::Blocks { bytes, unpack, .. } => (*bytes, *unpack),
            Layout::Float(_) if out.bypasses_cache => {
                (1, |bytes, out| out.codes.extend_from_slice(bytes))
            }
            Layout::Float(_) => return self.read(range, &mut out.codes, end),
            Layout::Quantized(weight) => {
                return weight.append(rows, out).map_err(|e| self.error(e));
            }
            Layout::Filler => {
                out.codes.resize(end + rows.len() * self.columns() * size_of::<f32>(), 0);
                return Ok(());
            }
        };
        out.codes.reserve(rows.len() * self.columns());
        let most = if out.bypasses_cache { DISK_PIECE_BYTES } else { PIECE_BYTES };
        for piece in pieces(range, most / bytes * bytes) {
            let (start, bypasses) = (self.start + piece.start as u64, out.bypasses_cache);
            let read = self.file.lend(start, piece.len(), bypasses, |packed| unpack(packed, out));
            read.map_err(|cause| self.error(cause))?;
        }
        Ok(())
    }

    /// Replaces what follows the first `keep` bytes of `out` with these bytes of the tensor.
    fn read(&self, bytes: Range<usize>, out: &mut Vec<u8>, keep: usize) -> Result<(), WeightError> {
        out.resize(keep + bytes.len(), 0);
        let start = self.start + bytes.start as u64;
        self.file.file.read_exact_at(start, &mut out[keep..]).map_err(|cause| self.error(cause))
    }

    fn error(&self, cause: impl Into<io::Error>) -> WeightError {
        let name = format!("tensor {} of {}", self.name, self.file.path.display());
        WeightError { name, cause: cause.into().into() }
    }
}

impl WeightSource for Tensor {
    fn append(&self, mut rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
        let Some(run) = self.interleaved else { return self.append_stored(rows, out) };
        rows.try_for_each(|row| {
            let (place, half) = (row % run, run / 2);
            let stored = row - place + 2 * (place % half) + place / half;
            self.append_stored(stored..stored + 1, out)
        })
    }
}

fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// For the formats in which FP4's negative zero is plain zero.
pub(crate) fn merge_fp4_zeros(codes: &mut [u8]) {
    codes.iter_mut().for_each(|code| *code = if *code == 8 { 0 } else { *code });
}
