//! The one reader behind every quantized safetensors format. They differ in how they pack a plane
//! of numbers, and in how many weights share each number.

use std::{array::from_fn, io, iter::repeat_n, ops::Range, sync::Arc};

use volano_program::{EncodedRows, FloatType, Grouped, Scale};

use crate::folder::part::Part;
use crate::tensor::merge_fp4_zeros;

/// A weight that is stored as several tensors. Their shapes have been checked.
#[derive(Debug)]
pub(crate) struct Quantized {
    pub encoding: Grouped,
    /// For each column, the input that it multiplies, unless that is its own index.
    pub order: Option<Arc<[u32]>>,
    pub(super) columns: usize,
    pub(super) codes: Plane,
    pub(super) merges_zeros: bool,
    pub(super) scales: Shared,
    pub(super) offsets: Option<Shared>,
    pub(super) zero_points: Option<Shared>,
    /// What multiplies FP8 scales, and the rows that each covers.
    pub(super) outer_scales: Option<(Vec<f32>, usize)>,
}

/// A table of numbers in a tensor.
#[derive(Debug)]
pub(super) struct Plane {
    pub part: Part,
    /// Whether the tensor has a column, rather than a line, for each output or word of outputs.
    pub transposed: bool,
    pub packing: Packing,
    /// Of each number.
    pub bits: usize,
    /// Added to each number, which wraps around.
    pub bias: u8,
}

/// Which numbers share a little-endian word, the first in its lowest bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Packing {
    /// Neighbours in a row.
    Along,
    /// Those of consecutive rows.
    Across,
    /// Those of eight rows, the even ones first, as in AWQ.
    AcrossEvenFirst,
    /// As `Across`, with one taken from every number by a subtraction on the whole word.
    AcrossLessOne,
}

/// A plane with one number for each block of weights.
#[derive(Debug)]
pub(super) struct Shared {
    pub plane: Plane,
    /// The rows and the columns of a block.
    pub block: [usize; 2],
}

impl Quantized {
    pub fn append(&self, rows: Range<usize>, out: &mut EncodedRows) -> io::Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let (start, bypasses) = (out.codes.len(), out.bypasses_cache);
        let floats =
            |plane: &Plane, rows, count, out: &mut _| plane.floats(rows, count, bypasses, out);
        let integers =
            |plane: &Plane, rows, count, out: &mut _| plane.integers(rows, count, bypasses, out);
        integers(&self.codes, rows.clone(), self.columns, &mut out.codes)?;
        if self.merges_zeros {
            merge_fp4_zeros(&mut out.codes[start..]);
        }
        if let Some(order) = &self.order {
            for row in out.codes[start..].chunks_exact_mut(self.columns) {
                let stored = row.to_vec();
                row.iter_mut().zip(&**order).for_each(|(code, &at)| *code = stored[at as usize]);
            }
        }
        if let Scale::Float(_) = self.encoding.scale {
            self.spread(&self.scales, &rows, floats, &mut out.scales)?;
        } else {
            self.spread(&self.scales, &rows, integers, &mut out.scale_multiples)?;
        }
        if let Some(offsets) = &self.offsets {
            self.spread(offsets, &rows, floats, &mut out.offsets)?;
        }
        if let Some(zero_points) = &self.zero_points {
            self.spread(zero_points, &rows, integers, &mut out.zero_points)?;
        }
        if let Some((scales, rows_each)) = &self.outer_scales {
            out.scales.extend(rows.map(|row| scales[row / rows_each]));
        }
        Ok(())
    }

    /// Appends the number of its block for each group of `rows`.
    fn spread<T: Copy>(
        &self,
        Shared { plane, block: [height, width] }: &Shared,
        rows: &Range<usize>,
        read: impl Fn(&Plane, Range<usize>, usize, &mut Vec<T>) -> io::Result<()>,
        out: &mut Vec<T>,
    ) -> io::Result<()> {
        let (first, count) = (rows.start / height, self.columns.div_ceil(*width));
        if [*height, *width] == [1, self.encoding.group] {
            return read(plane, rows.clone(), count, out);
        }
        let mut numbers = Vec::new();
        read(plane, first..rows.end.div_ceil(*height), count, &mut numbers)?;
        let [repeats, groups] = [*width, self.columns].map(|span| span / self.encoding.group);
        for row in rows.clone() {
            let line = &numbers[(row / height - first) * count..][..count];
            out.extend(line.iter().flat_map(|&number| repeat_n(number, repeats)).take(groups));
        }
        Ok(())
    }
}

impl Plane {
    /// One number in each element of `part`, row by row.
    pub fn plain(part: Part) -> Self {
        let bits = part.dtype.bitsize();
        Self { part, transposed: false, packing: Packing::Along, bits, bias: 0 }
    }

    /// Whether the tensor holds exactly this many numbers, but for padding in its last words.
    pub fn holds(&self, [rows, columns]: [usize; 2]) -> bool {
        let words =
            |count: usize| count.saturating_mul(self.bits).div_ceil(self.part.dtype.bitsize());
        self.size()
            == if self.packing == Packing::Along {
                [rows, words(columns)]
            } else {
                [words(rows), columns]
            }
    }

    /// The tensor's lines and their elements, once it is turned the right way.
    pub fn size(&self) -> [usize; 2] {
        let (lines, width) = (self.part.lines(), self.part.width());
        if self.transposed { [width, lines] } else { [lines, width] }
    }

    fn read(&self, lines: Range<usize>, bypasses_cache: bool) -> io::Result<Vec<u8>> {
        let read = if self.transposed { Part::read_columns } else { Part::read_lines };
        read(&self.part, lines, bypasses_cache)
    }

    fn floats(
        &self,
        rows: Range<usize>,
        count: usize,
        bypasses_cache: bool,
        out: &mut Vec<f32>,
    ) -> io::Result<()> {
        let (start, float) = (out.len(), self.part.float().unwrap_or(FloatType::F32));
        out.resize(start + rows.len() * count, 0.0);
        float.decode(&self.read(rows, bypasses_cache)?, &mut out[start..]);
        Ok(())
    }

    fn integers(
        &self,
        rows: Range<usize>,
        count: usize,
        bypasses_cache: bool,
        out: &mut Vec<u8>,
    ) -> io::Result<()> {
        let start = out.len();
        out.resize(start + rows.len() * count, 0);
        let out = &mut out[start..];
        if self.packing == Packing::Along {
            let bytes = self.read(rows.clone(), bypasses_cache)?;
            let lines = bytes.chunks_exact(bytes.len() / rows.len());
            lines
                .zip(out.chunks_exact_mut(count))
                .for_each(|(line, row)| unpack(self.bits, line, row));
        } else {
            self.unpack_across(rows, count, bypasses_cache, out)?;
        }
        if self.bias != 0 {
            out.iter_mut().for_each(|number| *number = number.wrapping_add(self.bias));
        }
        Ok(())
    }

    fn unpack_across(
        &self,
        rows: Range<usize>,
        count: usize,
        bypasses_cache: bool,
        out: &mut [u8],
    ) -> io::Result<()> {
        let (bits, mask) = (self.bits, (1_u32 << self.bits) - 1);
        let first = rows.start * bits / 32;
        let bytes = self.read(first..(rows.end * bits).div_ceil(32), bypasses_cache)?;
        let line = |index: usize| {
            let words = &bytes.as_chunks::<4>().0[(index - first) * count..][..count];
            words.iter().map(|word| u32::from_le_bytes(*word))
        };
        // Three-bit numbers straddle words, so each has its own subtraction.
        let (to_word, to_number) = match self.packing {
            Packing::AcrossLessOne if bits == 3 => (0, 1),
            Packing::AcrossLessOne => (u32::MAX / mask, 0),
            _ => (0, 0),
        };
        for (row, out) in rows.zip(out.chunks_exact_mut(count)) {
            let even_first = row / 8 * 8 + row % 2 * 4 + row % 8 / 2;
            let bit =
                bits * if self.packing == Packing::AcrossEvenFirst { even_first } else { row };
            let (index, shift) = (bit / 32, bit % 32);
            let finish = |number: u32| (number.wrapping_add(to_number) & mask) as u8;
            let low = out.iter_mut().zip(line(index));
            if shift + bits <= 32 {
                low.for_each(|(out, word)| *out = finish(word.wrapping_add(to_word) >> shift));
            } else {
                for ((out, low), high) in low.zip(line(index + 1)) {
                    *out = finish(low >> shift | high << (32 - shift));
                }
            }
        }
        Ok(())
    }
}

/// Splits a little-endian stream of `bits`-bit numbers. Narrow ones come in eights.
fn unpack(bits: usize, bytes: &[u8], out: &mut [u8]) {
    fn eights<const BITS: usize>(bytes: &[u8], out: &mut [u8]) {
        // Halves the fields three times, which leaves each in a byte of its own.
        let split = |word: u64, fields: usize, lanes: u64| {
            let mask = ((1 << (fields * BITS)) - 1) * lanes;
            word & mask | (word >> (fields * BITS) & mask) << (8 * fields)
        };
        for (out, bytes) in out.as_chunks_mut::<8>().0.iter_mut().zip(bytes.as_chunks::<BITS>().0) {
            let word = u64::from_le_bytes(from_fn(|i| bytes.get(i).copied().unwrap_or(0)));
            *out = split(split(split(word, 4, 1), 2, 1 << 32 | 1), 1, 0x0001_0001_0001_0001)
                .to_le_bytes();
        }
    }
    match bits {
        2 => eights::<2>(bytes, out),
        3 => eights::<3>(bytes, out),
        4 => {
            for (out, &pair) in out.as_chunks_mut().0.iter_mut().zip(bytes) {
                *out = (u16::from(pair & 15) | u16::from(pair >> 4) << 8).to_le_bytes();
            }
        }
        5 => eights::<5>(bytes, out),
        6 => eights::<6>(bytes, out),
        _ => out.copy_from_slice(&bytes[..out.len()]),
    }
}
