// Reads each token's row out of the tiles of a table, one block a token. Shape: CODEC, IS_F32.
#include "codec.cuh"
#include "sink.cuh"
#include "step.cuh"

using Codec = CODEC;

// `stand_ins` is null for a table that they do not replace.
extern "C" __global__ void embed(const Sink sink, const Place* places, const u8* table, const float* factors, const float* stand_ins, u32 width, u32 last_token, float scale) {
  let_next_kernel_start();
  Place place = places[blockIdx.x];
  // A drafter's table may lack the model's padding rows.
  place.token = min(place.token, last_token);
  if (stand_ins && place.stand_in != NONE) {
    for (u32 column = threadIdx.x; column < width; column += blockDim.x)
      sink.put(blockIdx.x, column, stand_ins[u64(place.stand_in) * width + column]);
    return;
  }
  if (IS_F32) {
    for (u32 column = threadIdx.x; column < width; column += blockDim.x)
      sink.put(blockIdx.x, column, reinterpret_cast<const float*>(table)[u64(place.token) * sink.stride + column] * scale);
    return;
  }
  if (lane_index() / 4 != place.token % 8) return;
  const bool lower = place.token % TILE_ROWS >= 8;
  const u32 spans = divide_up(width, SPAN_COLUMNS);
  const u8* tile = table + u64(place.token / TILE_ROWS) * bytes_of<Codec>(spans);
  const float factor = factors[place.token] * scale;
  for (u32 first = threadIdx.x / 32 * Codec::STAGE_SPANS; first < spans; first += blockDim.x / 32 * Codec::STAGE_SPANS)
    for_each_fragment_of_stage<Codec>(tile + bytes_of<Codec>(first), first, spans, [&](u32 span, int step, const Fragment& fragment) {
      UNROLL for (u32 side = 0; side < 2; side++) {
        const u32* rows = fragment + 2 * side;
        const u32 pair = lower ? rows[1] : rows[0], column = span * SPAN_COLUMNS + 16 * step + 8 * side + lane_index() % 4 * 2;
        if (column < width) sink.put(blockIdx.x, column, to_float(pair) * factor);
        if (column + 1 < width) sink.put(blockIdx.x, column + 1, to_float(pair >> 16) * factor);
      }
    });
}
