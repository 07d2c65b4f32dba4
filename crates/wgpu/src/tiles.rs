//! Weights in the order in which the shaders read them. `shaders/lib/codec.wgsl` is the other half.
//!
//! A tile is 16 rows. It has the fields of [`EncodedRows`] one after another, each transposed, so
//! that one load of 16 bytes gets a word of four rows. The codes of a unit of 32 columns are a plane
//! of low bits and perhaps one of high bits, in whose words four columns lie a byte apart.

use std::ops::Range;

use half::{bf16, f16};
use volano_program::{
    Code, EncodedRows, Encoding, FloatType, Grouped, Linear, Offset, Scale, WeightError,
};

use crate::call::{Call, NONE};

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const UNIT: usize = 32;

/// Matrices of one encoding and width, with the rows of each after those of the one before.
#[derive(Clone, Debug)]
pub(crate) struct Tiles {
    parts: Vec<Linear>,
    /// Each has an equal run of the rows of every part, and tiles of its own.
    pub experts: usize,
    /// Those of one expert.
    pub rows: usize,
    pub columns: usize,
    encoding: Encoding,
    /// The bytes of a row up to the end of its codes, scales, offsets, multiples of scales,
    /// multiples of offsets or zero points, and bias.
    ends: [usize; 6],
}

impl Tiles {
    pub fn new(parts: Vec<Linear>, experts: usize) -> Self {
        let (encoding, columns) = (parts[0].matrix.encoding, parts[0].matrix.columns);
        let padded = columns.next_multiple_of(UNIT);
        let mut ends = [padded * bits(encoding) / 8, 0, 0, 0, 0, 0];
        if let Encoding::Grouped(grouped @ Grouped { scale, offset, .. }) = encoding {
            let floats = grouped.scales_in_row(padded) * scale_type(scale).bytes();
            let has_multiples = !matches!(scale, Scale::Float(_));
            let has_extras = offset == Offset::ZeroPoint
                || has_multiples && offset == Offset::LikeScale && grouped.code.bits() > 2;
            ends[1] = floats;
            ends[2] = floats * usize::from(offset == Offset::LikeScale);
            ends[3] = padded / grouped.group * usize::from(has_multiples);
            ends[4] = padded / grouped.group * usize::from(has_extras);
        }
        ends[5] = size_of::<f32>() * usize::from(parts.iter().any(|part| part.bias.is_some()));
        (1..ends.len()).for_each(|field| ends[field] += ends[field - 1]);
        let rows = parts.iter().map(|part| part.matrix.rows / experts).sum();
        Self { parts, experts, rows, columns, encoding, ends }
    }

    /// Stacks each run of `parts` that have one encoding.
    pub fn runs(parts: &[&Linear], experts: usize) -> Vec<Self> {
        let runs = parts.chunk_by(|a, b| a.matrix.encoding == b.matrix.encoding);
        runs.map(|run| Self::new(run.iter().copied().cloned().collect(), experts)).collect()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let same = |(a, b): (&Linear, &Linear)| {
            a.matrix.identity() == b.matrix.identity() && a.bias == b.bias
        };
        (self.experts, self.rows, self.ends) == (other.experts, other.rows, other.ends)
            && self.parts.iter().zip(&other.parts).all(same)
    }

    /// The tiles of one expert.
    pub fn count(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    pub fn tile_bytes(&self) -> usize {
        TILE_ROWS * self.ends[5]
    }

    pub fn expert_bytes(&self) -> usize {
        self.count() * self.tile_bytes()
    }

    /// Tells a shader how to read them.
    pub fn describe(&self, call: Call) -> Call {
        let float_code = |float| match float {
            FloatType::F16 => 4,
            FloatType::Bf16 => 5,
            FloatType::F32 => 6,
        };
        let (code, zero, Grouped { group, scale, offset, .. }) = match self.encoding {
            Encoding::Float(float) => (float_code(float), 0, Grouped::symmetric(8)),
            Encoding::Grouped(grouped) => match grouped.code {
                Code::Integer { zero, .. } => (0, zero.into(), grouped),
                Code::Fp4 => (1, 0, grouped),
                Code::Iq4 => (2, 128, grouped),
                Code::Fp8 => (3, 0, grouped),
            },
        };
        let scale_kind = match scale {
            Scale::Float(_) => 0,
            Scale::TwoLevel => 1,
            Scale::Fp8 => 2,
            Scale::PowerOfTwo => 3,
        };
        let iq4: [u32; 4] = bytemuck::cast(Code::IQ4.map(|value| value.cast_unsigned() ^ 128));
        let [codes, scales, offsets, multiples, extras, all] = self.ends;
        call.constants([
            ("BITS", bits(self.encoding)),
            ("LOW_BITS", 1 << bits(self.encoding).min(8).ilog2()),
            ("CODE", code),
            ("ZERO", zero),
            ("GROUP", group),
            ("SCALE", scale_kind),
            ("SCALE_TYPE", float_code(scale_type(scale))),
            ("OFFSET", offset as usize),
            ("IQ4_0", iq4[0] as usize),
            ("IQ4_1", iq4[1] as usize),
            ("IQ4_2", iq4[2] as usize),
            ("IQ4_3", iq4[3] as usize),
        ])
        .numbers([
            ("scales_at", codes),
            ("offsets_at", scales),
            ("multiples_at", offsets),
            ("extras_at", multiples),
            ("biases_at", if all > extras { extras } else { NONE }),
            ("tile_size", all),
        ])
    }

    /// Repacks some of one expert's tiles into `out`, by way of `rows`.
    pub fn pack(
        &self,
        expert: usize,
        tiles: Range<usize>,
        rows: &mut EncodedRows,
        out: &mut [u8],
    ) -> Result<(), WeightError> {
        let (mut first, mut end) = (tiles.start * TILE_ROWS, tiles.end * TILE_ROWS);
        let mut biases = Vec::new();
        rows.clear();
        for Linear { matrix, bias } in &self.parts {
            let own = matrix.rows / self.experts;
            let range = expert * own + first..expert * own + end.min(own);
            (first, end) = (first.saturating_sub(own), end.saturating_sub(own));
            if !range.is_empty() {
                biases.extend(range.clone().map(|row| bias.as_ref().map_or(0.0, |bias| bias[row])));
                matrix.source.append(range, rows)?;
            }
        }
        out.fill(0);
        for (index, bias) in biases.iter().enumerate() {
            let tile = &mut out[index / TILE_ROWS * self.tile_bytes()..][..self.tile_bytes()];
            let mut row = Row { tile, ends: self.ends, index, count: biases.len() };
            match self.encoding {
                Encoding::Float(_) => row.put_words(row.share(&rows.codes)),
                Encoding::Grouped(grouped) => row.put_grouped(grouped, rows),
            }
            row.put(5, [bias.to_le_bytes()]);
        }
        Ok(())
    }
}

fn bits(encoding: Encoding) -> usize {
    match encoding {
        Encoding::Float(float) => 8 * float.bytes(),
        Encoding::Grouped(grouped) => grouped.code.bits().into(),
    }
}

fn scale_type(scale: Scale) -> FloatType {
    match scale {
        Scale::Float(float) => float,
        Scale::TwoLevel => FloatType::F16,
        Scale::Fp8 | Scale::PowerOfTwo => FloatType::F32,
    }
}

/// One of `count` rows that are being repacked, and its tile.
struct Row<'a> {
    tile: &'a mut [u8],
    ends: [usize; 6],
    index: usize,
    count: usize,
}

impl Row<'_> {
    fn share<'a, T>(&self, all: &'a [T]) -> &'a [T] {
        &all[all.len() / self.count * self.index..][..all.len() / self.count]
    }

    /// The row's entries of a field, each beside those of the other rows.
    fn field<const N: usize>(&mut self, field: usize) -> &mut [[[u8; N]; TILE_ROWS]] {
        let start = field.checked_sub(1).map_or(0, |before| self.ends[before]);
        bytemuck::cast_slice_mut(&mut self.tile[TILE_ROWS * start..TILE_ROWS * self.ends[field]])
    }

    fn put<const N: usize>(&mut self, field: usize, entries: impl IntoIterator<Item = [u8; N]>) {
        let seat = self.index % TILE_ROWS;
        self.field(field).iter_mut().zip(entries).for_each(|(all, entry)| all[seat] = entry);
    }

    fn put_words(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks::<4>();
        self.put(0, words.iter().copied().chain([padded(rest)]));
    }

    fn put_floats(&mut self, field: usize, float: FloatType, floats: impl Iterator<Item = f32>) {
        match float {
            FloatType::F32 => self.put(field, floats.map(f32::to_le_bytes)),
            FloatType::F16 => self.put(field, floats.map(|x| f16::from_f32(x).to_le_bytes())),
            FloatType::Bf16 => self.put(field, floats.map(|x| bf16::from_f32(x).to_le_bytes())),
        }
    }

    fn put_planes<const BITS: usize>(&mut self, codes: &[u8]) {
        let (seat, low_bits) = (self.index % TILE_ROWS, 1 << BITS.ilog2());
        let (units, rest) = codes.as_chunks::<UNIT>();
        let units = units.iter().copied().chain([padded(rest)]);
        for (unit, out) in units.zip(self.field::<4>(0).as_chunks_mut::<BITS>().0) {
            let (quads, mut words) = (bytemuck::cast::<_, [u32; 8]>(unit), [0_u32; BITS]);
            let mut plane = |start: usize, bits: usize| {
                let mask = ((1 << bits) - 1) * 0x0101_0101;
                for (index, quad) in quads.iter().enumerate() {
                    words[start + index * bits / 8] |= (quad >> start & mask) << (index * bits % 8);
                }
            };
            plane(0, low_bits);
            if BITS > low_bits {
                plane(low_bits, BITS - low_bits);
            }
            out.iter_mut().zip(words).for_each(|(all, word)| all[seat] = word.to_le_bytes());
        }
    }

    fn put_grouped(&mut self, encoding: Grouped, rows: &EncodedRows) {
        let [codes, multiples, offset_multiples, zero_points] =
            [&rows.codes, &rows.scale_multiples, &rows.offset_multiples, &rows.zero_points]
                .map(|all| self.share(all));
        match encoding.code.bits() {
            2 => self.put_planes::<2>(codes),
            3 => self.put_planes::<3>(codes),
            4 => self.put_planes::<4>(codes),
            5 => self.put_planes::<5>(codes),
            6 => self.put_planes::<6>(codes),
            _ => self.put_words(codes),
        }
        // Shaders would read FP8's NaN as a number, so the row's scales stand in for it.
        let has_nan = |bytes: &[u8]| bytes.contains(&127) || bytes.contains(&255);
        let is_damaged = encoding.code == Code::Fp8 && has_nan(codes)
            || encoding.scale == Scale::Fp8 && has_nan(multiples);
        let scales =
            self.share(&rows.scales).iter().map(|&x| if is_damaged { f32::NAN } else { x });
        self.put_floats(1, scale_type(encoding.scale), scales);
        self.put_floats(2, scale_type(encoding.scale), self.share(&rows.offsets).iter().copied());
        if encoding.code.bits() == 2 && !offset_multiples.is_empty() {
            self.put(3, multiples.iter().zip(offset_multiples).map(|(a, b)| [a | b << 4]));
        } else {
            self.put(3, multiples.iter().map(|&byte| [byte]));
            self.put(4, offset_multiples.iter().chain(zero_points).map(|&byte| [byte]));
        }
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}
