//! Weights, in the few encodings that every file format maps onto without loss.

use std::{error::Error, fmt, ops::Range, sync::Arc};

use half::{bf16, f16};

/// Weights that share a first-level scale in a two-level encoding.
pub const BLOCK: usize = 256;

/// How a matrix's weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// One float a weight.
    Float(FloatType),
    /// Small integers with shared scales.
    Integer(IntegerEncoding),
}

/// A floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatType {
    /// IEEE binary32.
    F32,
    /// IEEE binary16.
    F16,
    /// The upper half of binary32.
    Bf16,
}

/// `weight = scale * (code - zero) + offset`, with one scale and offset for each group of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IntegerEncoding {
    /// Width of a code.
    pub bits: u8,
    /// The code that stands for zero.
    pub zero: u8,
    /// Consecutive weights that share a scale.
    pub group: usize,
    /// Whether groups have offsets.
    pub offsets: bool,
    /// Whether a group's scale and offset are small multiples of those of its [`BLOCK`].
    pub two_level: bool,
}

impl FloatType {
    /// Bytes a weight.
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Widens little-endian floats of this type into `out`.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], out: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(x, b)| *x = widen(*b));
        }
        match self {
            Self::F32 => each(bytes, out, f32::from_le_bytes),
            Self::F16 => each(bytes, out, |b| f16::from_le_bytes(b).to_f32()),
            Self::Bf16 => {
                each(bytes, out, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16))
            }
        }
    }

    pub(crate) fn encode(self, value: f32, bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend(value.to_le_bytes()),
            Self::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
        }
    }
}

impl IntegerEncoding {
    /// Weights that share one entry of [`EncodedRows::scales`]. A row holds a whole number of them.
    pub const fn block(self) -> usize {
        if self.two_level { BLOCK } else { self.group }
    }

    /// Codes centred on zero, with a scale for each 32.
    pub const fn symmetric(bits: u8) -> Self {
        Self { bits, zero: 1 << (bits - 1), group: 32, offsets: false, two_level: false }
    }

    /// Codes centred on zero, with a two-level scale for each 16.
    pub const fn two_level_symmetric(bits: u8) -> Self {
        Self { group: 16, two_level: true, ..Self::symmetric(bits) }
    }

    /// Unsigned codes, with a two-level scale and offset for each 32.
    pub const fn two_level_affine(bits: u8) -> Self {
        Self { bits, zero: 0, group: 32, offsets: true, two_level: true }
    }
}

impl Encoding {
    /// Every encoding that a reader produces, and so every one that a back end must run.
    pub const ALL: [Self; 9] = [
        Self::Float(FloatType::F32),
        Self::Float(FloatType::F16),
        Self::Float(FloatType::Bf16),
        Self::Integer(IntegerEncoding::symmetric(4)),
        Self::Integer(IntegerEncoding::symmetric(5)),
        Self::Integer(IntegerEncoding::symmetric(8)),
        Self::Integer(IntegerEncoding::two_level_affine(4)),
        Self::Integer(IntegerEncoding::two_level_affine(5)),
        Self::Integer(IntegerEncoding::two_level_symmetric(6)),
    ];
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(FloatType::F32) => f.write_str("f32"),
            Self::Float(FloatType::F16) => f.write_str("f16"),
            Self::Float(FloatType::Bf16) => f.write_str("bf16"),
            Self::Integer(integer) => {
                let offsets = if integer.offsets { "+offset" } else { "" };
                let levels = if integer.two_level { "/256" } else { "" };
                write!(f, "int{}/{}{levels}{offsets}", integer.bits, integer.group)
            }
        }
    }
}

/// Consecutive rows of a matrix with their bit packing undone. Each field is row-major, and empty
/// if the encoding has no use for it.
#[derive(Clone, Debug, Default)]
pub struct EncodedRows {
    /// One byte for each integer code, or little-endian floats.
    pub codes: Vec<u8>,
    /// One for each [`IntegerEncoding::block`].
    pub scales: Vec<f16>,
    /// One for each [`IntegerEncoding::block`].
    pub offsets: Vec<f16>,
    /// Each group's multiple of its block's scale. In `0..64` if the encoding has offsets.
    pub scale_multiples: Vec<i8>,
    /// Each group's multiple of its block's offset, in `0..64`.
    pub offset_multiples: Vec<u8>,
}

impl EncodedRows {
    /// Empties every field and keeps its allocation.
    pub fn clear(&mut self) {
        self.codes.clear();
        self.scales.clear();
        self.offsets.clear();
        self.scale_multiples.clear();
        self.offset_multiples.clear();
    }

    /// Writes the value of every weight into `out`.
    pub fn decode(&self, encoding: Encoding, out: &mut [f32]) {
        let integer = match encoding {
            Encoding::Float(float) => return float.decode(&self.codes, out),
            Encoding::Integer(integer) => integer,
        };
        let groups = out.chunks_mut(integer.group).zip(self.codes.chunks(integer.group));
        for (group, (weights, codes)) in groups.enumerate() {
            let block = group * integer.group / integer.block();
            let scale = self.scales[block].to_f32()
                * self.scale_multiples.get(group).map_or(1.0, |&m| f32::from(m));
            let offset = self.offsets.get(block).map(|offset| {
                offset.to_f32() * self.offset_multiples.get(group).map_or(1.0, |&m| f32::from(m))
            });
            for (weight, &code) in weights.iter_mut().zip(codes) {
                let scaled = scale * (f32::from(code) - f32::from(integer.zero));
                *weight = offset.map_or(scaled, |offset| scaled + offset);
            }
        }
    }
}

/// Weights could not be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {name}: {cause}")]
pub struct WeightError {
    /// The tensor and where it is stored.
    pub name: String,
    /// What went wrong.
    pub cause: Box<dyn Error + Send + Sync>,
}

/// Where a matrix's weights come from.
///
/// A back end may ask for any rows, from any thread, at any time. That is what lets it load in
/// parallel, and fetch one expert or one row of a huge table long after the rest.
pub trait WeightSource: Send + Sync {
    /// Appends `rows`, which lie within the matrix, to `out`.
    fn append(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError>;
}

/// A matrix with one row for each output. Cloning it copies no weights.
#[derive(Clone)]
pub struct Matrix {
    /// Outputs.
    pub rows: usize,
    /// Inputs.
    pub columns: usize,
    /// How the weights are stored.
    pub encoding: Encoding,
    /// Where they are.
    pub source: Arc<dyn WeightSource>,
}

impl Matrix {
    /// A matrix of the row-major `weights`.
    pub fn from_f32(columns: usize, weights: Vec<f32>) -> Self {
        struct InMemory(usize, Vec<f32>);
        impl WeightSource for InMemory {
            fn append(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
                let weights = &self.1[rows.start * self.0..rows.end * self.0];
                out.codes.extend(weights.iter().flat_map(|weight| weight.to_le_bytes()));
                Ok(())
            }
        }
        Self {
            rows: weights.len().checked_div(columns).unwrap_or(0),
            columns,
            encoding: Encoding::Float(FloatType::F32),
            source: Arc::new(InMemory(columns, weights)),
        }
    }

    /// Replaces the contents of `out` with `rows`.
    pub fn read(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
        out.clear();
        self.source.append(rows, out)
    }

    /// The values of `rows`, row-major.
    pub fn decode(&self, rows: Range<usize>) -> Result<Vec<f32>, WeightError> {
        let mut weights = vec![0.0; rows.len() * self.columns];
        let mut encoded = EncodedRows::default();
        self.read(rows, &mut encoded)?;
        encoded.decode(self.encoding, &mut weights);
        Ok(weights)
    }

    /// Equal for clones of one matrix, so that a back end holds tied weights once.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.source).addr()
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{} {}", self.rows, self.columns, self.encoding)
    }
}
