//! Scales and offsets. They are stored as compactly as in a file, and widened a block at a time, so
//! that decoders need not know their format.
//!
//! Each stored field is repeated for every row of the strip before the next begins.

use std::ops::Range;

use bytemuck::Zeroable;
use half::{bf16, f16, slice::HalfFloatSliceExt};
use volano_program::{BLOCK, Code, EncodedRows, FloatType, Grouped, Offset, Scale};

use super::{
    CHUNK, Inputs, Patch, TILES, Wide,
    input::{Quantized, panels},
    strip_rows,
};
use crate::{
    isa::{Core, FP8_UNIT, MAX_LANES},
    stream::{ReadAhead, Stream},
};

/// The narrowest group.
const HALF_CHUNK: usize = CHUNK / 2;
/// Groups whose multiples of a two-level scale and offset fill whole words.
const BUNDLE: usize = 8;
/// The most rows in a strip.
const MOST_ROWS: usize = TILES * MAX_LANES;

/// The factors of each group of a block. Offsets apply to codes that are centred on zero.
#[derive(Zeroable)]
#[zeroable(bound = "")]
pub(crate) struct Widened<C: Core> {
    pub(super) scales: [Wide<C>; BLOCK / HALF_CHUNK],
    offsets: [Wide<C>; BLOCK / HALF_CHUNK],
}

/// What a decoder's numbers are to be multiplied by, to give the values of its codes.
pub(super) fn unit(code: Code) -> f32 {
    match code {
        Code::Integer { .. } | Code::Iq4 => 1.0,
        Code::Fp4 => 0.5,
        Code::Fp8 => FP8_UNIT,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Factors(pub Grouped);

impl Factors {
    /// Turns the index of a half chunk into that of its group.
    pub fn group_shift(self) -> u32 {
        (self.0.group / HALF_CHUNK).trailing_zeros()
    }

    fn groups(self, chunks: usize) -> usize {
        (2 * chunks) >> self.group_shift()
    }

    /// The code that decoders take for zero.
    fn middle(self) -> u8 {
        1 << (self.0.code.bits() - 1)
    }

    /// The width of the multiples of a two-level scale and offset.
    fn multiple_bits(self) -> usize {
        if self.0.code.bits() == 2 { 4 } else { 6 }
    }

    /// Bytes for a whole row. Its factor also stands in for FP8's NaN, which cores read as a number.
    pub fn row_bytes(self) -> usize {
        if self.0.scale == Scale::Fp8 || self.0.code == Code::Fp8 { size_of::<f32>() } else { 0 }
    }

    /// Bytes for one row of a block of `chunks`.
    pub fn bytes(self, chunks: usize) -> usize {
        let groups = self.groups(chunks);
        match (self.0.scale, self.0.offset) {
            (Scale::Float(float), Offset::None) => groups * float.bytes(),
            (Scale::Float(float), Offset::LikeScale) => groups * 2 * float.bytes(),
            (Scale::Float(float), Offset::ZeroPoint) => groups * (float.bytes() + 1),
            (Scale::TwoLevel, Offset::None) => 2 + groups,
            (Scale::TwoLevel, _) => 4 + groups * 2 * self.multiple_bits() / 8,
            (Scale::Fp8 | Scale::PowerOfTwo, _) => groups,
        }
    }

    /// Writes the factor of each of the `count` of `rows`, if they have one.
    pub fn pack_rows(
        self,
        rows: &EncodedRows,
        some: Range<usize>,
        columns: usize,
        header: &mut [u8],
    ) {
        let has_nan = |bytes: &[u8], row: usize, width: usize| {
            bytes[row * width..][..width]
                .iter()
                .fold(false, |found, byte| found | (byte & 127 == 127))
        };
        for (row, stored) in some.zip(header.as_chunks_mut().0) {
            let mut factor = 1.0;
            if self.0.scale == Scale::Fp8 {
                let nan = has_nan(&rows.scale_multiples, row, columns / self.0.group);
                factor = if nan { f32::NAN } else { rows.scales[row] * FP8_UNIT };
            }
            if self.0.code == Code::Fp8 && has_nan(&rows.codes, row, columns) {
                factor = f32::NAN;
            }
            *stored = factor.to_le_bytes();
        }
    }

    /// Writes the factors of a `patch` of `rows` to a zeroed block.
    pub fn pack<C: Core>(self, c: C, rows: &EncodedRows, patch: &Patch, block: &mut [u8]) {
        let Grouped { group: size, scale, offset, .. } = self.0;
        let groups = 0..patch.columns.len() / size;
        let mut writer = Writer { rest: block, rows: strip_rows::<C>() };
        let floats = |list, size, index: usize| patch.of(list, 1, size).map(move |row| row[index]);
        let bytes = |list, index: usize| patch.of(list, 1, size).map(move |row: &[u8]| row[index]);
        c.run(
            #[inline(always)]
            || {
                if let Scale::Float(float) = scale {
                    for group in groups {
                        writer.floats(float, floats(&rows.scales, size, group));
                        match offset {
                            Offset::None => {}
                            Offset::LikeScale => {
                                writer.floats(float, floats(&rows.offsets, size, group))
                            }
                            Offset::ZeroPoint => {
                                let zeros = bytes(&rows.zero_points, group);
                                writer.put(zeros.map(|zero| [zero.wrapping_sub(self.middle())]));
                            }
                        }
                    }
                    return;
                }
                if scale == Scale::TwoLevel {
                    writer.floats(FloatType::F16, floats(&rows.scales, BLOCK, 0));
                }
                if offset == Offset::None {
                    let multiples = |group| bytes(&rows.scale_multiples, group).map(|byte| [byte]);
                    return groups.for_each(|group| writer.put(multiples(group)));
                }
                writer.floats(FloatType::F16, floats(&rows.offsets, BLOCK, 0));
                for bundle in 0..groups.len() / BUNDLE {
                    let multiples = [&rows.scale_multiples, &rows.offset_multiples].map(|list| {
                        let mut own = [0; MOST_ROWS];
                        for (own, row) in own.iter_mut().zip(patch.of(list, 1, size)) {
                            *own = u64::from_le_bytes(row.as_chunks().0[bundle]);
                        }
                        own
                    });
                    writer.bundle(self.multiple_bits(), &multiples);
                }
            },
        );
    }

    /// Widens the `stored` factors of a block of `chunks`.
    pub fn widen<C: Core>(
        self,
        c: C,
        strip: Stream<'_>,
        stored: &[u8],
        chunks: usize,
        Widened { scales, offsets }: &mut Widened<C>,
    ) {
        let (scales, middle) = (&mut scales[..self.groups(chunks)], f32::from(self.middle()));
        c.run(
            #[inline(always)]
            move || {
                ReadAhead::new(strip, stored, stored.len()).fetch(c, 0, 1);
                let mut reader = Reader { c, rest: stored };
                match (self.0.scale, self.0.offset) {
                    (Scale::Float(float), offset) => {
                        for (scales, offsets) in scales.iter_mut().zip(offsets) {
                            *scales = reader.floats(float);
                            if offset == Offset::LikeScale {
                                let stored = reader.floats(float);
                                *offsets = wide!(t => c.mul_add(scales[t], c.splat(middle), stored[t]));
                            } else if offset == Offset::ZeroPoint {
                                let zeros = reader.bytes();
                                *offsets = wide!(t => c.mul(scales[t], c.mul(c.to_floats(zeros[t]), c.splat(-1.0))));
                            }
                        }
                    }
                    (Scale::TwoLevel, Offset::None) => {
                        let scale = reader.floats(FloatType::F16);
                        for scales in scales {
                            let multiples = reader.bytes();
                            *scales = wide!(t => c.mul(scale[t], c.to_floats(multiples[t])));
                        }
                    }
                    (Scale::TwoLevel, _) => match self.multiple_bits() {
                        4 => reader.two_levels::<4>(middle, scales, offsets),
                        _ => reader.two_levels::<6>(middle, scales, offsets),
                    },
                    (Scale::Fp8, _) => {
                        for scales in scales {
                            let bytes = reader.take(1);
                            *scales = wide!(t => c.load_fp8(&bytes[t * C::LANES..]));
                        }
                    }
                    (Scale::PowerOfTwo, _) => {
                        let (least, no_sign) = (Scale::PowerOfTwo.multiple(0), u32::MAX >> 1);
                        for scales in scales {
                            let exponents = reader.bytes();
                            *scales = wide!(t => {
                                let bits = c.and(c.shift_left(exponents[t], 23), c.splat_word(no_sign));
                                c.max(c.splat(least), c.as_floats(bits))
                            });
                        }
                    }
                }
            },
        );
    }

    /// Adds each group's offset times the sum of its inputs.
    pub fn add_offsets<C: Core>(
        self,
        c: C,
        widened: &Widened<C>,
        inputs: &Inputs,
        batch: &Range<usize>,
        chunks: &Range<usize>,
        sums: &mut [Wide<C>],
    ) {
        if self.0.offset == Offset::None {
            return;
        }
        let shift = self.group_shift();
        c.run(
            #[inline(always)]
            move || {
                for panel in panels::<C>(batch) {
                    let x = inputs.panel::<Quantized>(&panel, chunks);
                    let sums = &mut sums[panel.start - batch.start..panel.end - batch.start];
                    match panel.len() {
                        1 => add_offsets::<C, 1>(c, widened, shift, x, sums),
                        _ => add_offsets::<C, 2>(c, widened, shift, x, sums),
                    }
                }
            },
        );
    }

    /// Applies the factors that all of a row shares.
    pub fn finish<C: Core>(self, c: C, header: &[u8], sums: &mut [Wide<C>]) {
        let unit = unit(self.0.code);
        if unit == 1.0 && header.is_empty() {
            return;
        }
        c.run(
            #[inline(always)]
            move || {
                let mut factors = [c.splat(unit); TILES];
                if !header.is_empty() {
                    let rows = Reader { c, rest: header }.floats(FloatType::F32);
                    factors = wide!(t => c.mul(factors[t], rows[t]));
                }
                for sums in sums {
                    *sums = wide!(t => c.mul(sums[t], factors[t]));
                }
            },
        );
    }
}

/// Goes through a panel `TOKENS` at a time.
#[inline(always)]
fn add_offsets<C: Core, const TOKENS: usize>(
    c: C,
    widened: &Widened<C>,
    shift: u32,
    x: &[Quantized],
    sums: &mut [Wide<C>],
) {
    let (x, runs) = (x.as_chunks::<TOKENS>().0, sums.len() / TOKENS);
    for (run, stored) in sums.as_chunks_mut::<TOKENS>().0.iter_mut().enumerate() {
        let (mut sums, mut half, mut at) = (*stored, 0, run);
        while let Some(x) = x.get(at) {
            let offsets = &widened.offsets[half >> shift];
            if shift == 0 {
                let second = &widened.offsets[half + 1];
                for (sums, x) in sums.iter_mut().zip(x) {
                    *sums = wide!(t => c.mul_add(offsets[t], c.splat(x.sums[0]), sums[t]));
                    *sums = wide!(t => c.mul_add(second[t], c.splat(x.sums[1]), sums[t]));
                }
            } else {
                for (sums, x) in sums.iter_mut().zip(x) {
                    *sums = wide!(t => c.mul_add(offsets[t], c.splat(x.sums[Quantized::WHOLE]), sums[t]));
                }
            }
            (half, at) = (half + 2, at + runs);
        }
        *stored = sums;
    }
}

/// Writes field after field.
struct Writer<'a> {
    rest: &'a mut [u8],
    rows: usize,
}

impl Writer<'_> {
    #[inline(always)]
    fn put<const BYTES: usize>(&mut self, values: impl Iterator<Item = [u8; BYTES]>) {
        let field;
        (field, self.rest) = std::mem::take(&mut self.rest).split_at_mut(BYTES * self.rows);
        field.as_chunks_mut().0.iter_mut().zip(values).for_each(|(bytes, value)| *bytes = value);
    }

    #[inline(always)]
    fn floats(&mut self, float: FloatType, values: impl Iterator<Item = f32>) {
        match float {
            FloatType::F32 => self.put(values.map(f32::to_le_bytes)),
            FloatType::Bf16 => self.put(values.map(|value| bf16::from_f32(value).to_le_bytes())),
            FloatType::F16 => {
                let (mut wide, mut narrow) = ([0.0; MOST_ROWS], [f16::ZERO; MOST_ROWS]);
                wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value);
                narrow[..self.rows].convert_from_f32_slice(&wide[..self.rows]);
                self.put(narrow.iter().map(|half| half.to_le_bytes()));
            }
        }
    }

    /// Takes each row's multiples of a bundle's scales and offsets, a byte each, down to `bits`.
    #[inline(always)]
    fn bundle(&mut self, bits: usize, [scales, offsets]: &[[u64; MOST_ROWS]; 2]) {
        let mut words = [[0; MOST_ROWS]; 3];
        for row in 0..MOST_ROWS {
            let pair = |group: usize| {
                scales[row] >> (8 * group) & 255 | (offsets[row] >> (8 * group) & 255) << bits
            };
            let four = |first| (0..4).fold(0, |all, i| all | pair(first + i) << (2 * bits * i));
            let (low, high) = (four(0) | four(4) << (8 * bits), four(4) >> (64 - 8 * bits));
            (words[0][row], words[1][row], words[2][row]) =
                (low as u32, (low >> 32) as u32, high as u32);
        }
        for field in &words[..bits / 2] {
            self.put(field.iter().map(|word| word.to_le_bytes()));
        }
    }
}

/// Reads field after field.
struct Reader<'a, C> {
    c: C,
    rest: &'a [u8],
}

impl<'a, C: Core> Reader<'a, C> {
    #[inline(always)]
    fn take(&mut self, row_bytes: usize) -> &'a [u8] {
        let field;
        (field, self.rest) = self.rest.split_at(row_bytes * strip_rows::<C>());
        field
    }

    #[inline(always)]
    fn bytes(&mut self) -> [C::Words; TILES] {
        let field = self.take(1);
        wide!(t => self.c.load_i8(&field[t * C::LANES..]))
    }

    #[inline(always)]
    fn floats(&mut self, float: FloatType) -> Wide<C> {
        let c = self.c;
        if float == FloatType::F32 {
            let field = self.take(4);
            return wide!(t => c.as_floats(c.load_words(&field[t * 4 * C::LANES..])));
        }
        let field = self.take(2);
        if float == FloatType::F16 {
            wide!(t => c.load_f16(&field[t * 2 * C::LANES..]))
        } else {
            wide!(t => c.load_bf16(&field[t * 2 * C::LANES..]))
        }
    }

    /// Reads a block's scale and offset, and then a multiple of each, of `BITS`, for every group.
    #[inline(always)]
    fn two_levels<const BITS: usize>(
        &mut self,
        middle: f32,
        scales: &mut [Wide<C>],
        offsets: &mut [Wide<C>],
    ) {
        let (c, scale, offset) = (self.c, self.floats(FloatType::F16), self.floats(FloatType::F16));
        let offsets = offsets.as_chunks_mut::<BUNDLE>().0;
        for (scales, offsets) in scales.as_chunks_mut::<BUNDLE>().0.iter_mut().zip(offsets) {
            let words = self.take(BUNDLE * 2 * BITS / 8);
            for tile in 0..TILES {
                for group in 0..BUNDLE {
                    let scale = c.mul(scale[tile], self.multiple::<BITS>(words, tile, 2 * group));
                    let offset =
                        c.mul(offset[tile], self.multiple::<BITS>(words, tile, 2 * group + 1));
                    scales[group][tile] = scale;
                    offsets[group][tile] = c.mul_add(scale, c.splat(middle), offset);
                }
            }
        }
    }

    #[inline(always)]
    fn multiple<const BITS: usize>(&self, words: &[u8], tile: usize, index: usize) -> C::Floats {
        let (c, word, shift) = (self.c, index * BITS / 32, index * BITS % 32);
        let words = &words[(word * TILES + tile) * 4 * C::LANES..];
        let mut bits = c.shift_right(c.load_words(words), shift);
        if shift + BITS > 32 {
            let next = c.load_words(&words[4 * strip_rows::<C>()..]);
            bits = c.or(bits, c.shift_left(next, 32 - shift));
        }
        c.to_floats(c.and(bits, c.splat_word((1 << BITS) - 1)))
    }
}
