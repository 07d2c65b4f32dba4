//! GGUF's tensor types, each unpacked without loss onto an encoding.
//!
//! The loops run over arrays of fixed length, which the compiler turns into vector code.

use std::array::from_fn;

use half::f16;
use volano_program::{EncodedRows, FloatType, IntegerEncoding};

use crate::tensor::{Layout, UnknownType};

macro_rules! blocks {
    ($encoding:ident($bits:literal), $bytes:literal, $unpack:ident) => {
        Layout::Blocks {
            encoding: IntegerEncoding::$encoding($bits),
            bytes: $bytes,
            unpack: |bytes, out| {
                bytes.as_chunks::<$bytes>().0.iter().for_each(|block| $unpack(block, out))
            },
        }
    };
}

/// By type id.
const READABLE: [(u32, Layout); 9] = [
    (0, Layout::Float(FloatType::F32)),
    (1, Layout::Float(FloatType::F16)),
    (30, Layout::Float(FloatType::Bf16)),
    (8, blocks!(symmetric(8), 34, q8_0)),
    (2, blocks!(symmetric(4), 18, q4_0)),
    (6, blocks!(symmetric(5), 22, q5_0)),
    (12, blocks!(two_level_affine(4), 144, q4_k)),
    (13, blocks!(two_level_affine(5), 176, q5_k)),
    (14, blocks!(two_level_symmetric(6), 210, q6_k)),
];

/// In order of id, with a dash for each id that is retired.
const NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K \
    IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - \
    TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3";

pub(super) fn layout(type_id: u32) -> Result<Layout, UnknownType> {
    let name = |id: u32| match NAMES.split(' ').nth(id as usize) {
        None | Some("-") => format!("number {id}"),
        Some(name) => name.to_owned(),
    };
    READABLE.iter().find(|(id, _)| *id == type_id).map(|&(_, layout)| layout).ok_or_else(|| {
        UnknownType { name: name(type_id), known: READABLE.map(|(id, _)| name(id)).join(", ") }
    })
}

/// A scale, then signed bytes.
fn q8_0(block: &[u8; 34], out: &mut EncodedRows) {
    out.scales.push(half_at(block, 0));
    out.codes.extend(block[2..].iter().map(|code| code ^ 0x80));
}

/// A scale, then nibbles.
fn q4_0(block: &[u8; 18], out: &mut EncodedRows) {
    out.scales.push(half_at(block, 0));
    out.codes.extend(block[2..].iter().map(|pair| pair & 15));
    out.codes.extend(block[2..].iter().map(|pair| pair >> 4));
}

/// A scale, each code's fifth bit, then nibbles.
fn q5_0(block: &[u8; 22], out: &mut EncodedRows) {
    const FIFTH_BITS: [u64; 256] = {
        let mut table = [0; 256];
        let mut index = 0;
        while index < 256 * 8 {
            let (byte, bit) = (index / 8, index % 8);
            table[byte] |= (byte as u64 >> bit & 1) << (8 * bit + 4);
            index += 1;
        }
        table
    };
    out.scales.push(half_at(block, 0));
    let nibbles = block[6..].as_chunks::<8>().0;
    let eights: [[u8; 8]; 4] = from_fn(|i| {
        let low = u64::from_le_bytes(nibbles[i % 2]) >> (i / 2 * 4) & 0x0f0f_0f0f_0f0f_0f0f;
        (low | FIFTH_BITS[usize::from(block[2 + i])]).to_le_bytes()
    });
    out.codes.extend_from_slice(eights.as_flattened());
}

/// Scales and offsets, then 32 bytes for each two groups: one in the low nibbles, one in the high.
fn q4_k(block: &[u8; 144], out: &mut EncodedRows) {
    two_level_affine(block, out);
    for pairs in block[16..].as_chunks::<32>().0 {
        out.codes.extend(pairs.iter().map(|pair| pair & 15));
        out.codes.extend(pairs.iter().map(|pair| pair >> 4));
    }
}

/// As Q4_K, with 32 bytes before the nibbles in which bit `g` is the fifth bit of group `g`.
fn q5_k(block: &[u8; 176], out: &mut EncodedRows) {
    two_level_affine(block, out);
    let (fifths, nibbles) = (&block[16..48], block[48..].as_chunks::<32>().0);
    for group in 0..8 {
        let (shift, bit) = (group % 2 * 4, 1 << group);
        let bytes = nibbles[group / 2].iter().zip(fifths);
        out.codes
            .extend(bytes.map(|(low, high)| low >> shift & 15 | u8::from(high & bit != 0) << 4));
    }
}

/// Nibbles, pairs of high bits, a signed multiple for each group, then the scale. Each half of the
/// block spreads its four runs of 32 codes over 64 bytes of nibbles and 32 of high bits.
fn q6_k(block: &[u8; 210], out: &mut EncodedRows) {
    out.scales.push(half_at(block, 208));
    out.scale_multiples.extend(block[192..208].iter().map(|byte| byte.cast_signed()));
    let (nibbles, highs) = block[..192].as_chunks::<32>().0.split_at(4);
    for half in 0..2 {
        for run in 0..4 {
            let bytes = nibbles[2 * half + run % 2].iter().zip(&highs[half]);
            let (low_shift, high_shift) = (run / 2 * 4, run * 2);
            out.codes.extend(
                bytes.map(|(low, high)| low >> low_shift & 15 | (high >> high_shift & 3) << 4),
            );
        }
    }
}

/// The first 16 bytes of Q4_K and Q5_K: a scale, a minimum, and eight six-bit multiples of each.
/// The last four multiples keep their top two bits above those of the first four.
#[inline(always)]
fn two_level_affine(block: &[u8], out: &mut EncodedRows) {
    out.scales.push(half_at(block, 0));
    // GGUF subtracts its minimum.
    out.offsets.push(-half_at(block, 2));
    let multiples = |first: usize, shift: usize| -> [u8; 8] {
        from_fn(|i| match block[first + i % 4] {
            byte if i < 4 => byte & 63,
            byte => block[8 + i] >> shift & 15 | byte >> 6 << 4,
        })
    };
    out.scale_multiples.extend(multiples(4, 0).map(u8::cast_signed));
    out.offset_multiples.extend(multiples(8, 4));
}

fn half_at(block: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([block[at], block[at + 1]])
}
