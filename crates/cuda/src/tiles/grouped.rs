//! The stages of a grouped encoding.
//!
//! A stage is a header and then the codes of its spans. Under two levels the header starts with
//! the block's scales and offsets. Then, row by row and group by group, come the two halves'
//! scales and their offsets. A zero point is stored as the offset that it amounts to.

use std::fmt;

use half::f16;
use volano_program::{Code, EncodedRows, Grouped, Offset, Scale};

use super::{HALF_ROWS, SPAN_COLUMNS, Seat, TILE_ROWS, codes, headroom, largest_magnitude};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout(pub Grouped);

/// How a header holds each group's scale and offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Factors {
    Halves,
    /// A byte each, the scale's with 128 added.
    Multiples,
    /// One byte for both.
    Nibbles,
    /// The high byte of a half.
    Exponents,
    EightBitFloats,
}

/// One row of [`EncodedRows`].
struct Row<'a> {
    codes: &'a [u8],
    scales: &'a [f32],
    offsets: &'a [f32],
    scale_multiples: &'a [u8],
    offset_multiples: &'a [u8],
    zero_points: &'a [u8],
}

impl<'a> Row<'a> {
    fn new(rows: &'a EncodedRows, index: usize, count: usize) -> Self {
        fn nth<T>(all: &[T], index: usize, count: usize) -> &[T] {
            &all[index * all.len() / count..][..all.len() / count]
        }
        Self {
            codes: nth(&rows.codes, index, count),
            scales: nth(&rows.scales, index, count),
            offsets: nth(&rows.offsets, index, count),
            scale_multiples: nth(&rows.scale_multiples, index, count),
            offset_multiples: nth(&rows.offset_multiples, index, count),
            zero_points: nth(&rows.zero_points, index, count),
        }
    }
}

impl Layout {
    fn factors(self) -> Factors {
        match self.0.scale {
            Scale::Float(_) => Factors::Halves,
            Scale::TwoLevel if self.terms() == 2 && self.0.code.bits() == 2 => Factors::Nibbles,
            Scale::TwoLevel => Factors::Multiples,
            Scale::PowerOfTwo => Factors::Exponents,
            Scale::Fp8 => Factors::EightBitFloats,
        }
    }

    /// A scale, and perhaps an offset.
    fn terms(self) -> usize {
        1 + usize::from(self.0.offset != Offset::None)
    }

    pub fn stage_spans(self) -> usize {
        if self.0.code.bits() == 8 && self.0.scale != Scale::TwoLevel { 2 } else { 4 }
    }

    fn stage_groups(self) -> usize {
        self.stage_spans() * SPAN_COLUMNS / self.0.group
    }

    fn block_bytes(self) -> usize {
        if self.0.scale == Scale::TwoLevel {
            TILE_ROWS * self.terms() * size_of::<f16>()
        } else {
            0
        }
    }

    /// For one group of a pair of rows.
    fn group_bytes(self) -> usize {
        match self.factors() {
            Factors::Halves => 4 * self.terms(),
            Factors::Multiples => 2 * self.terms(),
            Factors::Nibbles | Factors::Exponents | Factors::EightBitFloats => 2,
        }
    }

    fn header_bytes(self) -> usize {
        self.block_bytes() + HALF_ROWS * self.stage_groups() * self.group_bytes()
    }

    fn span_bytes(self) -> usize {
        TILE_ROWS * SPAN_COLUMNS / 8 * usize::from(self.0.code.bits())
    }

    pub fn bytes_of(self, spans: usize) -> usize {
        spans * self.span_bytes() + spans.div_ceil(self.stage_spans()) * self.header_bytes()
    }

    /// Adds one of `count` rows to a tile, and returns its factor.
    pub(super) fn pack(self, rows: &EncodedRows, count: usize, seat: Seat, tile: &mut [u8]) -> f32 {
        let (row, unit) = (Row::new(rows, seat.row, count), codes::unit(self.0.code, seat));
        let room = self.room(&row, unit);
        let stages = tile.chunks_mut(self.bytes_of(self.stage_spans()));
        for (stage, (bytes, codes)) in
            stages.zip(row.codes.chunks(self.stage_spans() * SPAN_COLUMNS)).enumerate()
        {
            let (header, spans) = bytes.split_at_mut(self.header_bytes());
            self.pack_header(&row, stage, seat, [room, room * unit], header);
            for (span, codes) in spans.chunks_mut(self.span_bytes()).zip(codes.chunks(SPAN_COLUMNS))
            {
                codes::pack(self.0.code, codes, seat, span);
            }
        }
        // The kernels read an 8-bit NaN as a number, so the factor has to carry it.
        let has_nan = |bytes: &[u8]| bytes.iter().map(|byte| byte & 127).max() == Some(127);
        let is_nan = self.0.code == Code::Fp8 && has_nan(row.codes)
            || self.0.scale == Scale::Fp8 && has_nan(row.scale_multiples);
        if is_nan { f32::NAN } else { (room * unit).recip() }
    }

    /// What the row's scales are multiplied by on their way to halves.
    fn room(self, row: &Row<'_>, unit: f32) -> f32 {
        let largest = |floats: &[f32]| largest_magnitude(floats.iter().copied());
        let multiple = || {
            largest_magnitude(row.scale_multiples.iter().map(|&byte| self.0.scale.multiple(byte)))
        };
        let (scale, offset) = match self.0.scale {
            Scale::Float(_) => (largest(row.scales), largest(row.offsets) * unit),
            Scale::TwoLevel => (
                largest(row.scales) * multiple().max(1.0),
                largest(row.offsets) * unit * SUBNORMAL_STEPS,
            ),
            Scale::PowerOfTwo => (multiple(), 0.0),
            Scale::Fp8 => return 64.0 / row.scales[0],
        };
        // The largest 8-bit float comes out above one.
        headroom(offset.max(scale * if self.0.code == Code::Fp8 { 2.0 } else { 1.0 }))
    }

    /// `rooms` multiply scales and offsets.
    fn pack_header(
        self,
        row: &Row<'_>,
        stage: usize,
        seat: Seat,
        rooms: [f32; 2],
        header: &mut [u8],
    ) {
        let half = |number: f32| f16::from_f32(number).to_le_bytes();
        let (factors, (block, groups)) = (self.factors(), header.split_at_mut(self.block_bytes()));
        if self.0.scale == Scale::TwoLevel {
            let own = &mut block.as_chunks_mut().0[2 * self.terms() * seat.row + seat.half..];
            own[0] = half(row.scales[stage] * rooms[0]);
            if let Some(offset) = row.offsets.get(stage) {
                let lift = if factors == Factors::Nibbles { 16.0 } else { 1.0 };
                own[2] = half(offset * rooms[1] * SUBNORMAL_STEPS / lift);
            }
        }
        let own = groups
            .chunks_mut(self.group_bytes())
            .skip(seat.row * self.stage_groups())
            .take(self.stage_groups());
        for (bytes, group) in own.zip(stage * self.stage_groups()..row.codes.len() / self.0.group) {
            let multiple = || row.scale_multiples[group];
            match factors {
                Factors::Halves => {
                    let (halves, scale) = (bytes.as_chunks_mut().0, row.scales[group]);
                    halves[seat.half] = half(scale * rooms[0]);
                    let from_zero_point =
                        row.zero_points.get(group).map(|&zero| -scale * f32::from(zero));
                    if let Some(offset) = from_zero_point.or(row.offsets.get(group).copied()) {
                        halves[2 + seat.half] = half(offset * rooms[1]);
                    }
                }
                Factors::Multiples => {
                    bytes[seat.half] = multiple() ^ 128;
                    if let Some(&offset) = row.offset_multiples.get(group) {
                        bytes[2 + seat.half] = offset;
                    }
                }
                Factors::Nibbles => {
                    bytes[seat.half] = multiple() | row.offset_multiples[group] << 4
                }
                Factors::Exponents => {
                    bytes[seat.half] = half(self.0.scale.multiple(multiple()) * rooms[0])[1]
                }
                Factors::EightBitFloats => bytes[seat.half] = multiple(),
            }
        }
    }
}

/// An offset's multiple is read as a subnormal half, of which this many make one.
const SUBNORMAL_STEPS: f32 = (1 << 24) as f32;

/// Its C++ type.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (codes, has_offsets) = (codes::reader(self.0.code), self.terms() == 2);
        write!(
            f,
            "Grouped<{codes}, {}, Factors::{:?}, {has_offsets}>",
            self.0.group,
            self.factors()
        )
    }
}
