// The two forms of a value in device memory: rows of floats, and operands.
//
// An operand is what the tensor cores read: halves, in blocks of tokens, each block a run of
// panels of 64 columns. It is scaled down so that outliers of a few million still fit.
#pragma once
#include "half.cuh"
#include "tensor.cuh"

INLINE u32 operand_pair(float low, float high) { return pack_halves(low * OPERAND_SCALE, high * OPERAND_SCALE); }

// The byte at which a token's column lies, in an operand with blocks of `block` tokens.
INLINE u64 operand_offset(u32 token, u32 column, u32 columns, u32 block) {
  const u32 within = token & (block - 1), panels = divide_up(columns, PANEL_COLUMNS);
  const u32 rows_before = (token - within) * panels + column / PANEL_COLUMNS * block + within / 8 * 8;
  return u64(rows_before) * PANEL_ROW_BYTES + swizzled(token, column);
}

// Where a kernel's results go.
struct Sink {
  enum Mode : u32 { STORE, ADD, OPERAND };
  u8* data;
  u32 stride, tokens, block;
  Mode mode;

  INLINE void put(u32 token, u32 column, float x) const {
    float* element = reinterpret_cast<float*>(data) + u64(token) * stride + column;
    if (mode == OPERAND) *reinterpret_cast<u16*>(data + operand_offset(token, column, stride, block)) = operand_pair(x, 0.f);
    else if (mode == STORE) *element = x;
    // Each element has one writer, so this has no order to depend on. It only saves the round trip.
    else asm volatile("red.global.add.f32 [%0], %1;" ::"l"(element), "f"(x) : "memory");
  }

  // `column` is even.
  INLINE void put_pair(u32 token, u32 column, float low, float high) const {
    if (mode == OPERAND) *reinterpret_cast<u32*>(data + operand_offset(token, column, stride, block)) = operand_pair(low, high);
    else put(token, column, low), put(token, column + 1, high);
  }
};
