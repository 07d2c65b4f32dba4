//! The few encodings that every file format maps onto without loss.

use std::fmt;

use half::{bf16, f16};

/// Weights that share a first-level scale under [`Scale::TwoLevel`].
pub const BLOCK: usize = 256;

/// How a matrix's weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// One float a weight.
    Float(FloatType),
    /// Short codes with shared scales.
    Grouped(Grouped),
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

/// `weight = scale * value(code) + offset`, with one scale and offset for each group of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grouped {
    /// What a code stands for.
    pub code: Code,
    /// Consecutive weights that share a scale: 16, 32, 64 or 128. A reader repeats a wider one.
    pub group: usize,
    /// How scales are stored.
    pub scale: Scale,
    /// How offsets are stored. Only integer codes have any.
    pub offset: Offset,
}

/// What a weight's bits stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// `code - zero`.
    Integer {
        /// 2 to 6, or 8.
        bits: u8,
        /// The code for zero: the middle one without offsets, and 0 with them.
        zero: u8,
    },
    /// A 4-bit float with two bits of exponent.
    Fp4,
    /// An index into [`Code::IQ4`].
    Iq4,
    /// An 8-bit float with four bits of exponent, and no infinity.
    Fp8,
}

/// How a group's scale is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scale {
    /// As a float of this type.
    Float(FloatType),
    /// As a signed byte that multiplies the f16 scale of its [`BLOCK`].
    TwoLevel,
    /// As a [`Code::Fp8`] byte that multiplies the f32 scale of its row.
    Fp8,
    /// As a byte, which is its binary exponent plus 127.
    PowerOfTwo,
}

/// How a group's offset is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offset {
    /// It is zero.
    None,
    /// As its scale is, which is a float or has two levels.
    LikeScale,
    /// As the code that stands for zero. The scale is a float.
    ZeroPoint,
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

    /// Appends the nearest float of this type, little-endian.
    pub fn encode(self, value: f32, bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend(value.to_le_bytes()),
            Self::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
        }
    }

    /// The nearest float of this type.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
        }
    }
}

impl Code {
    /// The values of [`Code::Iq4`], which lie closer together where weights are commoner.
    pub const IQ4: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// Integers centred on zero.
    pub const fn signed(bits: u8) -> Self {
        Self::Integer { bits, zero: 1 << (bits - 1) }
    }

    /// Integers from zero up, for use with offsets.
    pub const fn unsigned(bits: u8) -> Self {
        Self::Integer { bits, zero: 0 }
    }

    /// Its width.
    pub const fn bits(self) -> u8 {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Fp4 | Self::Iq4 => 4,
            Self::Fp8 => 8,
        }
    }

    /// What `code` stands for.
    #[inline]
    pub fn value(self, code: u8) -> f32 {
        // A small float's bits, placed in an f32, read as its value times a fixed power of two.
        let widen = |sign: u8, rest: u8, shift: u32, bias: i32| {
            f32::from_bits(u32::from(sign) << 31 | u32::from(rest) << shift)
                * 2_f32.powi(127 - bias)
        };
        match self {
            Self::Integer { zero, .. } => f32::from(code) - f32::from(zero),
            Self::Fp4 => widen(code >> 3, code & 7, 22, 1),
            Self::Iq4 => f32::from(Self::IQ4[usize::from(code & 15)]),
            Self::Fp8 if code & 127 == 127 => f32::NAN,
            Self::Fp8 => widen(code >> 7, code & 127, 20, 7),
        }
    }
}

impl Scale {
    /// What a group's byte multiplies its scale by. A float scale has no such byte.
    #[inline]
    pub fn multiple(self, byte: u8) -> f32 {
        match self {
            Self::Float(_) => 1.0,
            Self::TwoLevel => f32::from(byte.cast_signed()),
            Self::Fp8 => Code::Fp8.value(byte),
            Self::PowerOfTwo => f32::from_bits((u32::from(byte) << 23).max(1 << 22)),
        }
    }
}

impl Grouped {
    /// Codes with a float scale for each `group`, and no offsets.
    pub const fn scaled(code: Code, group: usize, float: FloatType) -> Self {
        Self { code, group, scale: Scale::Float(float), offset: Offset::None }
    }

    /// Codes centred on zero, with an f16 scale for each 32.
    pub const fn symmetric(bits: u8) -> Self {
        Self::scaled(Code::signed(bits), 32, FloatType::F16)
    }

    /// Unsigned codes, with a float scale and offset for each `group`.
    pub const fn affine(bits: u8, group: usize, float: FloatType) -> Self {
        Self { offset: Offset::LikeScale, ..Self::scaled(Code::unsigned(bits), group, float) }
    }

    /// Unsigned codes, with a float scale and a zero point for each `group`.
    pub const fn zero_point(bits: u8, group: usize, float: FloatType) -> Self {
        Self { offset: Offset::ZeroPoint, ..Self::affine(bits, group, float) }
    }

    /// Codes centred on zero, with a two-level scale for each 16.
    pub const fn two_level_symmetric(bits: u8) -> Self {
        Self { code: Code::signed(bits), group: 16, scale: Scale::TwoLevel, offset: Offset::None }
    }

    /// Unsigned codes, with a two-level scale and offset for each 32, or for each 16 at two bits.
    pub const fn two_level_affine(bits: u8) -> Self {
        let group = if bits == 2 { 16 } else { 32 };
        Self {
            code: Code::unsigned(bits),
            group,
            scale: Scale::TwoLevel,
            offset: Offset::LikeScale,
        }
    }

    /// A row's length is a multiple of this.
    pub const fn block(self) -> usize {
        if matches!(self.scale, Scale::TwoLevel) { BLOCK } else { self.group }
    }

    /// The entries of [`crate::EncodedRows::scales`] for a row of `columns` weights.
    pub const fn scales_in_row(self, columns: usize) -> usize {
        match self.scale {
            Scale::Float(_) | Scale::TwoLevel => columns / self.block(),
            Scale::Fp8 => 1,
            Scale::PowerOfTwo => 0,
        }
    }

    /// Whether the fields go together as their descriptions say. Back ends run all that do.
    pub fn is_valid(self) -> bool {
        let (bits, is_float) = (self.code.bits(), matches!(self.scale, Scale::Float(_)));
        let centred = !matches!(self.code, Code::Integer { .. })
            || self.code == Code::signed(bits.clamp(1, 8));
        let offset_fits = match self.offset {
            Offset::None => centred,
            Offset::LikeScale => {
                self.code == Code::unsigned(bits) && (is_float || self.scale == Scale::TwoLevel)
            }
            Offset::ZeroPoint => self.code == Code::unsigned(bits) && is_float,
        };
        matches!(bits, 2..=6 | 8)
            && matches!(self.group, 16 | 32 | 64 | 128)
            && (is_float || self.group <= 32)
            && offset_fits
    }
}

impl Encoding {
    /// One of each kind that readers produce. Others differ only in group, bits and float type.
    pub const ALL: [Self; 24] = {
        use FloatType::{Bf16, F16, F32};
        const fn table(code: Code, group: usize, scale: Scale) -> Encoding {
            Encoding::Grouped(Grouped { code, group, scale, offset: Offset::None })
        }
        [
            Self::Float(F32),
            Self::Float(F16),
            Self::Float(Bf16),
            Self::Grouped(Grouped::symmetric(4)),
            Self::Grouped(Grouped::symmetric(5)),
            Self::Grouped(Grouped::symmetric(8)),
            Self::Grouped(Grouped::two_level_affine(4)),
            Self::Grouped(Grouped::two_level_affine(5)),
            Self::Grouped(Grouped::two_level_symmetric(6)),
            Self::Grouped(Grouped::two_level_affine(2)),
            Self::Grouped(Grouped::two_level_symmetric(3)),
            Self::Grouped(Grouped::affine(5, 32, F16)),
            Self::Grouped(Grouped::affine(2, 64, Bf16)),
            Self::Grouped(Grouped::affine(3, 128, F16)),
            Self::Grouped(Grouped::affine(4, 64, Bf16)),
            Self::Grouped(Grouped::affine(8, 64, F32)),
            Self::Grouped(Grouped::zero_point(4, 128, F16)),
            Self::Grouped(Grouped::zero_point(8, 32, Bf16)),
            Self::Grouped(Grouped::scaled(Code::signed(4), 128, Bf16)),
            Self::Grouped(Grouped::scaled(Code::Fp8, 128, F32)),
            table(Code::Iq4, 32, Scale::Float(F16)),
            table(Code::Iq4, 32, Scale::TwoLevel),
            table(Code::Fp4, 32, Scale::PowerOfTwo),
            table(Code::Fp4, 16, Scale::Fp8),
        ]
    };
}

impl fmt::Display for FloatType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Grouped { code, group, scale, offset } = match *self {
            Self::Float(float) => return float.fmt(f),
            Self::Grouped(grouped) => grouped,
        };
        let kind = match code {
            Code::Integer { .. } => "int",
            Code::Fp4 | Code::Fp8 => "fp",
            Code::Iq4 => "iq",
        };
        let levels = if scale == Scale::TwoLevel { "/256" } else { "" };
        let offset = match offset {
            Offset::None => "",
            Offset::LikeScale => "+offset",
            Offset::ZeroPoint => "+zero",
        };
        write!(f, "{kind}{}/{group}{levels}{offset}", code.bits())
    }
}
