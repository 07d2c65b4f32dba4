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
