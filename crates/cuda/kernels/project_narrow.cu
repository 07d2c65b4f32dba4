// A projection of up to eight tokens. Shape: ALL_SPANS, TILES (a block), SLICES, GRAIN, FLOAT_INPUT.
//
// A block holds the whole input and every slice of its tiles, so nothing crosses between blocks,
// and most of its weights arrive while the kernel before it is still running.
#include "norm.cuh"
#include "project.cuh"

constexpr u32 WARPS = TILES * SLICES, COLUMNS = ALL_SPANS * SPAN_COLUMNS;
// The padding spreads tokens over the banks.
constexpr u32 TOKEN_BYTES = COLUMNS * 2 + 16;

INLINE void stage_operand(u8* staged, const u8* operand, u32 tokens) {
  await_input();
  for (u32 token = 0; token < tokens; token++)
    for (u32 column = threadIdx.x * 8; column < COLUMNS; column += WARPS * 32 * 8)
      copy_16_bytes(staged + token * TOKEN_BYTES + column * 2, operand + operand_offset(token, column, COLUMNS, 8));
  await_own_copies();
  __syncthreads();
}

INLINE void stage_floats(u8* staged, const FloatInput& input, u32 tokens) {
  const Normalizer<COLUMNS, WARPS> normalizer(input);
  await_input();
  for (u32 token = 0; token < tokens; token++) {
    normalizer.convert(token, [&](u32 column, uint4 halves) {
      *reinterpret_cast<uint4*>(staged + token * TOKEN_BYTES + column * 2) = halves;
    });
    __syncthreads();
  }
}

// The input is `operand`, or `floats` if that is null.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 2)
project_narrow(const __grid_constant__ Projection projection, const FloatInput floats, const u8* operand, u32 stages) {
  let_next_kernel_start();
  const u32 warp = warp_index(), lane = lane_index(), tokens = projection.sink.tokens;
  // Tiles are dealt out in turn, so that every block gets its share of a wider encoding.
  u32 tile = warp / SLICES * gridDim.x + blockIdx.x;
  const u32 which = projection.find_segment(tile, 1);
  const Segment& segment = projection.segments[which];
  const bool busy = tile < segment.tiles();
  const Slice slice(warp % SLICES, SLICES, ALL_SPANS, GRAIN);

  WeightStream<WARPS> weights(arena, stages, Retention::choose(false));
  if (busy) Codecs::with(which, [&]<class Codec>() { weights.template prime<Codec>(segment, tile, ALL_SPANS, slice); });
  const Epilogue epilogue(segment, busy ? tile : 0);

  u8* staged = arena + WARPS * stages * RING_STAGE_BYTES;
  if (FLOAT_INPUT && !operand) stage_floats(staged, floats, tokens);
  else stage_operand(staged, operand, tokens);

  float sums[4] = {};
  const u32 input = shared_address(staged) + min(lane % 8, tokens - 1) * TOKEN_BYTES + lane / 8 * 16 + slice.first * SPAN_COLUMNS * 2;
  if (busy) Codecs::with(which, [&]<class Codec>() {
    weights.template for_each_span<Codec>(slice.spans, [&](u32 span, const Fragment (&fragments)[4]) {
      UNROLL for (int step = 0; step < 4; step += 2) {
        Fragment x;
        load_matrices(x, input + (span * SPAN_COLUMNS + step * 16) * 2);
        mma(sums, fragments[step], x[0], x[1]);
        mma(sums, fragments[step + 1], x[2], x[3]);
      }
    });
  });

  if constexpr (SLICES > 1) {
    // A warp's ring is free by now.
    auto partial = [&](u32 later) { return reinterpret_cast<float4*>(weights.ring + later * stages * RING_STAGE_BYTES) + lane; };
    *partial(0) = to_vector(sums);
    __syncthreads();
    if (warp % SLICES > 0) return;
    UNROLL for (u32 later = 1; later < SLICES; later++) add_slice(sums, *partial(later));
  }
  if (busy) epilogue.write(projection.sink, 0, sums);
}
