//! How a span's codes are packed. `kernels/codes.cuh` reads them.
//!
//! Lane `4 * row + pair` serves upper row `row` and the lower row beneath it. In step `step` of a
//! span its columns are `c`, `c + 8`, `c + 1` and `c + 9`, where `c = 16 * step + 2 * pair`, and
//! they are the four bytes of one word.
//!
//! - 8-bit codes: for each half of the tile, each lane's word for each step.
//! - Narrower ones share a byte between the two rows. They come as a plane of the low four or two
//!   bits and then one of the rest, each lane by lane, with several steps in a word if they fit.

use volano_program::Code;

use super::{HALF_ROWS, SPAN_COLUMNS, Seat};

/// The C++ type that reads them.
pub(super) fn reader(code: Code) -> String {
    match code {
        Code::Integer { bits, zero } => format!("Integers<{bits}, {zero}>"),
        Code::Fp4 => "Fp4".to_owned(),
        Code::Fp8 => "Fp8".to_owned(),
        Code::Iq4 => {
            let [a, b, c, d]: [u32; 4] =
                bytemuck::cast(Code::IQ4.map(|value| value.cast_unsigned() ^ 128));
            format!("Table<{a}u, {b}u, {c}u, {d}u>")
        }
    }
}

/// The half that the reader makes of a code for one.
pub(super) fn unit(code: Code, seat: Seat) -> f32 {
    2_f32.powi(match code {
        Code::Integer { bits: ..8, .. } if seat.half == 1 => -20,
        Code::Integer { .. } | Code::Iq4 => -24,
        Code::Fp4 => -14,
        Code::Fp8 => -8,
    })
}

/// Adds one row's `codes`, which may end early, to a span that started as zeros.
pub(super) fn pack(code: Code, codes: &[u8], seat: Seat, span: &mut [u8]) {
    let mut padded = [0; SPAN_COLUMNS];
    padded[..codes.len()].copy_from_slice(codes);
    let words: [u32; 16] = std::array::from_fn(|index| {
        let first = 16 * (index % 4) + 2 * (index / 4);
        u32::from_le_bytes([0, 8, 1, 9].map(|column| padded[first + column]))
    });
    let nibble = |fields: u32| fields << (4 * seat.half);
    match (code, code.bits()) {
        (_, 8) => {
            span.as_chunks_mut::<64>().0[HALF_ROWS * seat.half + seat.row] = bytemuck::cast(words)
        }
        (Code::Fp4, _) => pack_plane::<4>(words, 0, seat, span, |fields| {
            let (signs, magnitudes) = (fields >> 3 & 0x0101_0101, fields & 0x0707_0707);
            if seat.half == 0 { signs << 7 | magnitudes << 1 } else { magnitudes << 4 | signs }
        }),
        (_, 4..) => pack_plane::<4>(words, 0, seat, span, nibble),
        _ => pack_plane::<2>(words, 0, seat, span, nibble),
    }
    match code.bits() {
        3 => pack_plane::<1>(words, 2, seat, &mut span[256..], nibble),
        5 => pack_plane::<1>(words, 4, seat, &mut span[512..], nibble),
        6 => pack_plane::<2>(words, 4, seat, &mut span[512..], nibble),
        _ => {}
    }
}

/// Adds `BITS` bits of each code, from bit `first` up. `place` moves nibbles to their row's bits.
fn pack_plane<const BITS: usize>(
    words: [u32; 16],
    first: usize,
    seat: Seat,
    plane: &mut [u8],
    place: impl Fn(u32) -> u32,
) {
    let mask = 0x0101_0101 * ((1 << BITS) - 1);
    let own = &mut plane.as_chunks_mut().0[4 * BITS * seat.row..][..4 * BITS];
    for (bytes, steps) in own.iter_mut().zip(words.chunks(4 / BITS)) {
        let fields =
            steps.iter().enumerate().map(|(step, word)| (word >> first & mask) << (step * BITS));
        *bytes = (u32::from_le_bytes(*bytes) | place(fields.sum())).to_le_bytes();
    }
}
