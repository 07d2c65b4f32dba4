// Decoders from the weight layout that `tiles.rs` writes and describes, to tensor-core fragments.
//
// A codec turns one span (16 rows by 64 columns) into four fragments. Spans are fetched a stage
// at a time, and a stage may start with a header that its spans share.
#pragma once
#include "half.cuh"
#include "tensor.cuh"

constexpr u32 TILE_ROWS = 16, SPAN_COLUMNS = 64;

struct Halves {
  static constexpr u32 STAGE_SPANS = 1, HEADER_BYTES = 0, SPAN_BYTES = 2048;

  INLINE explicit Halves(const u8*) {}

  INLINE void decode(const u8* span, Fragment (&fragments)[4]) const {
    UNROLL for (int step = 0; step < 4; step++) {
      const auto words = Words<4>::at(span, 32 * step + lane_index());
      UNROLL for (int i = 0; i < 4; i++) fragments[step][i] = words.word[i];
    }
  }
};

// Bits FIRST to FIRST + BITS of a lane's codes. Each byte serves one column of an upper row with
// its low nibble, and of a lower row with its high one.
template <u32 BITS, u32 FIRST> struct Plane {
  static constexpr u32 BYTES = 128 * BITS, STEPS_A_WORD = 4 / BITS;
  const Words<BITS> words;

  INLINE explicit Plane(const u8* plane) : words(Words<BITS>::at(plane, lane_index())) {}

  // A lower row's bits stay four places up. Its row factor makes up for that.
  INLINE u32 codes(int step, int word) const {
    const int shift = step % STEPS_A_WORD * BITS + word / 2 * 8 - FIRST;
    const u32 bits = words.word[step / STEPS_A_WORD];
    return (shift < 0 ? bits << -shift : bits >> shift) & ((0x10001u << BITS) - 0x10001u) << (FIRST + word % 2 * 4);
  }
};

// Codes as the low bits of halves, which makes them subnormal: code * 2^-24, exactly.
template <u32 BITS> struct Codes {
  static constexpr u32 LOW = BITS >= 4 ? 4 : 2, LOWER_ROW_SHIFT = 4;
  const Plane<LOW, 0> low;
  const Plane<BITS == LOW ? 1 : BITS - LOW, LOW> high;

  INLINE explicit Codes(const u8* span) : low(span), high(span + low.BYTES) {}
  INLINE u32 operator()(int step, int word) const { return low.codes(step, word) | (BITS == LOW ? 0 : high.codes(step, word)); }
};

template <> struct Codes<8> {
  static constexpr u32 LOWER_ROW_SHIFT = 0;
  const Words<4> rows[2];

  INLINE explicit Codes(const u8* span) : rows{Words<4>::at(span, lane_index()), Words<4>::at(span, 32 + lane_index())} {}
  INLINE u32 operator()(int step, int word) const { return __byte_perm(rows[word % 2].word[step], 0, word / 2 ? 0x4341 : 0x4240); }
};

// One fused multiply-add a pair takes codes to weights, so each weight is rounded once.
// Scales and offsets come in pairs too: the upper row's and the lower row's.
template <u32 BITS, u32 ZERO, u32 GROUP, bool OFFSETS, bool TWO_LEVEL> struct Integers {
  static constexpr u32 GROUPS = SPAN_COLUMNS / GROUP, TERMS = OFFSETS ? 2 : 1;
  static constexpr u32 FACTOR_WORDS = GROUPS * TERMS / (TWO_LEVEL ? 2 : 1);
  static constexpr u32 STAGE_SPANS = BITS == 8 ? 2 : 4;
  static constexpr u32 HEADER_BYTES = TWO_LEVEL ? 32 * TERMS : 0, SPAN_BYTES = 128 * BITS + 32 * FACTOR_WORDS;
  Words<TERMS> block;

  INLINE explicit Integers(const u8* header) {
    if constexpr (TWO_LEVEL) block = Words<TERMS>::at(header, lane_index() / 4);
  }

  INLINE void decode(const u8* span, Fragment (&fragments)[4]) const {
    const Codes<BITS> codes(span);
    const auto factors = Words<FACTOR_WORDS>::at(span + 128 * BITS, lane_index() / 4);
    UNROLL for (int step = 0; step < 4; step++) {
      const u32 group = step * 16 / GROUP, scales = scale(factors, group);
      constexpr u32 MINUS_ZERO = 0x80008000 | ZERO | ZERO << (16 + Codes<BITS>::LOWER_ROW_SHIFT);
      const u32 offsets = OFFSETS ? offset(factors, group) : multiply_halves(scales, MINUS_ZERO);
      UNROLL for (int word = 0; word < 4; word++)
        fragments[step][word] = fma_halves(codes(step, word), repeat_half(scales, word % 2), repeat_half(offsets, word % 2));
    }
  }

 private:
  // The pair of bytes at `index`, each under the high byte `fill`.
  static INLINE u32 widen(const Words<FACTOR_WORDS>& factors, u32 index, u32 fill) {
    return __byte_perm(factors.word[index / 2], fill, index % 2 ? 0x4342 : 0x4140);
  }

  INLINE u32 scale(const Words<FACTOR_WORDS>& factors, u32 group) const {
    if constexpr (!TWO_LEVEL) return factors.word[group * TERMS];
    // Under 0x64 a byte reads as 1024 + byte, and multiples are stored with 128 added.
    else return multiply_halves(subtract_halves(widen(factors, group * TERMS, 0x64), 0x64806480), block.word[0]);
  }

  INLINE u32 offset(const Words<FACTOR_WORDS>& factors, u32 group) const {
    if constexpr (!TWO_LEVEL) return factors.word[group * TERMS + TERMS - 1];
    else return multiply_halves(widen(factors, group * TERMS + TERMS - 1, 0), block.word[TERMS - 1]);
  }
};

template <class Codec> constexpr u32 STAGE_BYTES = Codec::HEADER_BYTES + Codec::STAGE_SPANS * Codec::SPAN_BYTES;

// The bytes of a tile before `span`, which starts a stage if stages have headers.
template <class Codec> INLINE u32 bytes_before(u32 span) {
  return span * Codec::SPAN_BYTES + span / Codec::STAGE_SPANS * Codec::HEADER_BYTES;
}
