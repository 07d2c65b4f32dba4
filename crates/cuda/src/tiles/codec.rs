//! The layout of a span in each encoding. `kernels/codec.cuh` reads it.
//!
//! Lane `4 * row + pair` serves upper row `row` and the lower row beneath it. In step `step` of a
//! span its columns are `c`, `c + 1`, `c + 8` and `c + 9`, where `c = 16 * step + 2 * pair`.
//!
//! - Floats become halves: for each step, each lane's fragment as it is multiplied.
//! - 8-bit codes: for each half of the tile, each lane's word for each step.
//! - Narrower codes: a plane of the low bits and then one of the rest, each lane by lane.
//! - After the codes, row by row and group by group: the two halves' scales, then their offsets.
//! - In a two-level encoding those are multiples, and each four spans start with the block's own.

use std::fmt;

use half::{f16, slice::HalfFloatSliceExt};
use volano_program::{EncodedRows, Encoding, FloatType, IntegerEncoding};

use super::{HALF_ROWS, SPAN_COLUMNS, TILE_ROWS};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Codec(Encoding);

impl Codec {
    pub fn new(encoding: Encoding) -> Result<Self, String> {
        let known = Encoding::ALL.contains(&encoding);
        known
            .then_some(Self(encoding))
            .ok_or_else(|| format!("it has no decoder for {encoding} weights"))
    }

    /// The spans that are fetched at once.
    pub fn stage_spans(self) -> usize {
        match self.0 {
            Encoding::Float(_) => 1,
            Encoding::Integer(IntegerEncoding { bits: 8, .. }) => 2,
            Encoding::Integer(_) => 4,
        }
    }

    pub fn stage_bytes(self) -> usize {
        self.bytes_before(self.stage_spans())
    }

    /// The bytes of a tile before `span`, its stage's header included unless `span` starts it.
    pub fn bytes_before(self, span: usize) -> usize {
        match self.0 {
            Encoding::Float(_) => span * TILE_ROWS * SPAN_COLUMNS * size_of::<f16>(),
            Encoding::Integer(encoding) => {
                let layout = Layout(encoding);
                span * layout.span_bytes()
                    + span.div_ceil(self.stage_spans()) * layout.header_bytes()
            }
        }
    }

    /// Adds one half's `rows` to a tile that started as zeros, and gives each row's factor.
    pub(super) fn pack(
        self,
        rows: &EncodedRows,
        columns: usize,
        is_lower: bool,
        tile: &mut [u8],
        factors: &mut [f32],
    ) {
        let mut floats = FloatRow::default();
        for (row, factor) in factors.iter_mut().enumerate() {
            let seat = Seat { row, half: usize::from(is_lower) };
            *factor = match self.0 {
                Encoding::Float(float) => {
                    floats.pack(float, nth(&rows.codes, row, columns * float.bytes()), seat, tile)
                }
                Encoding::Integer(encoding) => Layout(encoding).pack(rows, columns, seat, tile),
            };
        }
    }
}

/// Its C++ type.
impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Encoding::Float(_) => f.write_str("Halves"),
            Encoding::Integer(IntegerEncoding { bits, zero, group, offsets, two_level }) => {
                write!(f, "Integers<{bits}, {zero}, {group}, {offsets}, {two_level}>")
            }
        }
    }
}

/// Where a row sits in its tile.
#[derive(Clone, Copy)]
struct Seat {
    row: usize,
    half: usize,
}

/// Row `index` of `all`, or nothing if `all` is empty.
fn nth<T>(all: &[T], index: usize, length: usize) -> &[T] {
    all.get(index * length..(index + 1) * length).unwrap_or_default()
}

/// The power of two that takes `largest` closest to the top of a half's range.
fn headroom(largest: f32) -> f32 {
    let room = (f16::MAX.to_f32() / largest).clamp(2_f32.powi(-120), 2_f32.powi(60));
    f32::from_bits(room.to_bits() & f32::INFINITY.to_bits())
}

fn largest_magnitude(numbers: impl Iterator<Item = f32>) -> f32 {
    // As integers, which lets the loop use vectors.
    f32::from_bits(numbers.map(|number| number.abs().to_bits()).max().unwrap_or(0))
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

#[derive(Clone, Copy)]
struct Layout(IntegerEncoding);

impl Layout {
    /// A scale, and perhaps an offset.
    fn terms(self) -> usize {
        1 + usize::from(self.0.offsets)
    }

    fn header_bytes(self) -> usize {
        if self.0.two_level { TILE_ROWS * self.terms() * size_of::<f16>() } else { 0 }
    }

    fn code_bytes(self) -> usize {
        TILE_ROWS * SPAN_COLUMNS / 8 * usize::from(self.0.bits)
    }

    fn span_bytes(self) -> usize {
        let term_bytes = if self.0.two_level { 1 } else { size_of::<f16>() };
        self.code_bytes() + TILE_ROWS * SPAN_COLUMNS / self.0.group * self.terms() * term_bytes
    }

    fn pack(self, rows: &EncodedRows, columns: usize, seat: Seat, tile: &mut [u8]) -> f32 {
        let (encoding, terms) = (self.0, self.terms());
        let (blocks, groups) = (columns / encoding.block(), columns / encoding.group);
        let (scales, offsets) =
            (nth(&rows.scales, seat.row, blocks), nth(&rows.offsets, seat.row, blocks));
        let scale_multiples = nth(&rows.scale_multiples, seat.row, groups);
        let offset_multiples = nth(&rows.offset_multiples, seat.row, groups);

        // Codes reach the decoder as multiples of 2^-24, or of 2^-20 from the high nibbles.
        let lift = if encoding.bits < 8 && seat.half == 1 { 16.0 } else { 1.0 };
        let widest_multiple =
            largest_magnitude(scale_multiples.iter().map(|&multiple| f32::from(multiple))).max(1.0);
        let largest = |halves: &[f16]| largest_magnitude(halves.iter().map(|half| half.to_f32()));
        let room = headroom((largest(scales) * widest_multiple).max(largest(offsets) * lift));
        let scaled = |half: f16, by: f32| f16::from_f32(half.to_f32() * by).to_le_bytes();

        let span_groups = SPAN_COLUMNS / encoding.group;
        let mut rest = tile;
        for (span, codes) in nth(&rows.codes, seat.row, columns).chunks(SPAN_COLUMNS).enumerate() {
            if encoding.two_level && span % 4 == 0 {
                let header;
                (header, rest) = rest.split_at_mut(self.header_bytes());
                let header = &mut header.as_chunks_mut().0[2 * terms * seat.row + seat.half..];
                header[0] = scaled(scales[span / 4], room);
                offsets
                    .get(span / 4)
                    .into_iter()
                    .for_each(|&offset| header[2] = scaled(offset, room * lift));
            }
            let bytes;
            (bytes, rest) = rest.split_at_mut(self.span_bytes());
            let (planes, factors) = bytes.split_at_mut(self.code_bytes());
            pack_codes(encoding.bits, lane_words(codes), seat, planes);
            for group in span * span_groups..groups.min((span + 1) * span_groups) {
                let at = 2 * terms * (seat.row * span_groups + group % span_groups) + seat.half;
                if encoding.two_level {
                    factors[at] = scale_multiples[group].cast_unsigned() ^ 128;
                    offset_multiples
                        .get(group)
                        .into_iter()
                        .for_each(|&multiple| factors[at + 2] = multiple);
                } else {
                    factors.as_chunks_mut().0[at] = scaled(scales[group], room);
                }
            }
        }
        2_f32.powi(24) / (room * lift)
    }
}

/// For each of a row's four lanes and each step, its codes in the order `c`, `c + 8`, `c + 1`, `c + 9`.
fn lane_words(codes: &[u8]) -> [[u32; 4]; 4] {
    let mut span = [0; SPAN_COLUMNS];
    span[..codes.len()].copy_from_slice(codes);
    std::array::from_fn(|pair| {
        std::array::from_fn(|step| {
            u32::from_le_bytes([0, 8, 1, 9].map(|column| span[16 * step + 2 * pair + column]))
        })
    })
}

fn pack_codes(bits: u8, words: [[u32; 4]; 4], seat: Seat, planes: &mut [u8]) {
    if bits == 8 {
        planes.as_chunks_mut::<64>().0[HALF_ROWS * seat.half + seat.row] = bytemuck::cast(words);
        return;
    }
    let (low, high) = planes.split_at_mut(512);
    pack_plane::<4>(words, 0, seat, low);
    match bits - 4 {
        1 => pack_plane::<1>(words, 4, seat, high),
        2 => pack_plane::<2>(words, 4, seat, high),
        _ => {}
    }
}

/// Adds `BITS` bits of each code, from bit `first` up. A lane has `BITS` words.
fn pack_plane<const BITS: usize>(words: [[u32; 4]; 4], first: usize, seat: Seat, plane: &mut [u8]) {
    let mask = 0x0101_0101 * ((1 << BITS) - 1);
    let own = &mut plane.as_chunks_mut().0[4 * BITS * seat.row..][..4 * BITS];
    for (bytes, steps) in own.iter_mut().zip(words.as_flattened().chunks(4 / BITS)) {
        let fields =
            steps.iter().enumerate().map(|(step, word)| (word >> first & mask) << (step * BITS));
        *bytes =
            (u32::from_le_bytes(*bytes) | fields.sum::<u32>() << (4 * seat.half)).to_le_bytes();
    }
}
