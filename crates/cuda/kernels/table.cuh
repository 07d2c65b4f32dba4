// Rows of a matrix that is stored in tiles. Shape: CODEC, IS_F32.
#pragma once
#include "codec.cuh"

struct Rows {
  using Codec = CODEC;
  const u8* tiles;
  const float* factors;
  u32 width, last_row;

  // Calls `use(column, x)` for this thread's share of a row times `scale`.
  template <class Use> INLINE void for_each_element(u32 row, float scale, Use use) const {
    const u32 spans = divide_up(width, SPAN_COLUMNS);
    if (IS_F32) {
      const float* floats = reinterpret_cast<const float*>(tiles) + u64(row) * spans * SPAN_COLUMNS;
      for (u32 column = threadIdx.x; column < width; column += blockDim.x) use(column, floats[column] * scale);
      return;
    }
    if (lane_index() / 4 != row % 8) return;
    const bool lower = row % TILE_ROWS >= 8;
    const u8* tile = tiles + u64(row / TILE_ROWS) * bytes_of<Codec>(spans);
    const float factor = factors[row] * scale;
    const u32 lap = blockDim.x / 32 * Codec::STAGE_SPANS;
    for (u32 first = threadIdx.x / 32 * Codec::STAGE_SPANS; first < spans; first += lap) {
      const u8* stage = tile + bytes_of<Codec>(first);
      for_each_fragment_of_stage<Codec>(stage, first, spans, [&](u32 span, int step, const Fragment& fragment) {
        UNROLL for (u32 side = 0; side < 2; side++) {
          const u32* rows = fragment + 2 * side;
          const u32 pair = lower ? rows[1] : rows[0];
          const u32 column = span * SPAN_COLUMNS + 16 * step + 8 * side + lane_index() % 4 * 2;
          if (column < width) use(column, to_float(pair) * factor);
          if (column + 1 < width) use(column + 1, to_float(pair >> 16) * factor);
        }
      });
    }
  }
};
