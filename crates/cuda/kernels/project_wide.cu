// A projection of many tokens. Shape: TOKENS (a block), MAX_WARPS, PIECE_SPANS.
//
// A block multiplies one slice of several tiles by one block of tokens, which its warps share.
// The grid is blocks of tokens, by groups of tiles, by slices.
#include "project.cuh"

constexpr u32 GROUPS = TOKENS / 8, PANEL_BYTES = TOKENS * PANEL_ROW_BYTES;

// Leaves each slice's sums in `partials`. For the warp that comes last, it is true and adds them up.
INLINE bool gather_slices(float (&sums)[GROUPS][4], float4* partials, u32* arrivals) {
  const u32 slices = gridDim.z, job = (blockIdx.y * gridDim.x + blockIdx.x) * (blockDim.x / 32) + warp_index();
  auto partial = [&](u32 slice, u32 group) { return partials + ((job * slices + slice) * GROUPS + group) * 32 + lane_index(); };
  UNROLL for (u32 group = 0; group < GROUPS; group++) __stcg(partial(blockIdx.z, group), to_vector(sums[group]));
  __syncwarp();
  if (!__any_sync(ALL_LANES, lane_index() == 0 && arrives_last(arrivals + job, slices))) return false;
  __syncwarp();

  UNROLL for (u32 group = 0; group < GROUPS; group++) {
    const float4 first = __ldcg(partial(0, group));
    sums[group][0] = first.x, sums[group][1] = first.y, sums[group][2] = first.z, sums[group][3] = first.w;
  }
  _Pragma("unroll (GROUPS <= 4 ? 3 : 1)") for (u32 slice = 1; slice < slices; slice++)
    UNROLL for (u32 group = 0; group < GROUPS; group++) add_slice(sums[group], __ldcg(partial(slice, group)));
  return true;
}

extern "C" __global__ void __launch_bounds__(MAX_WARPS * 32, 1)
project_wide(const __grid_constant__ Projection projection, const u8* operand, float4* partials, u32* arrivals,
             u32 spans, u32 grain, u32 weight_stages, u32 input_stages) {
  let_next_kernel_start();
  const u32 warps = blockDim.x / 32;
  u32 group = blockIdx.y;
  const u32 which = projection.find_segment(group, warps);
  const Segment& segment = projection.segments[which];
  // Warps past the end repeat the last tile, because their group multiplies together.
  const u32 own_tile = group * warps + warp_index(), tile = min(own_tile, segment.tiles() - 1);
  const Slice slice(blockIdx.z, gridDim.z, spans, grain);

  WeightStream<MAX_WARPS> weights(arena + input_stages * PIECE_SPANS * PANEL_BYTES, weight_stages, Retention::choose(gridDim.x > 1));
  Codecs::with(which, [&]<class Codec>() { weights.template prime<Codec>(segment, tile, spans, slice); });
  const Epilogue epilogue(segment, tile);

  const u8* panels = operand + u64(blockIdx.x * spans + slice.first) * PANEL_BYTES;
  auto input = block_ring(arena, input_stages, PIECE_SPANS * PANEL_BYTES, divide_up(slice.spans, PIECE_SPANS), [&](u32 piece, u8* to, Barrier& done) {
    const u32 first = piece * PIECE_SPANS;
    copy_in_bulk(to, panels + first * PANEL_BYTES, min(PIECE_SPANS, slice.spans - first) * PANEL_BYTES, done, Retention::choose(true));
  });
  await_input();
  input.prime();

  float sums[GROUPS][4] = {};
  u32 piece = 0;
  Codecs::with(which, [&]<class Codec>() {
    weights.template for_each_span<Codec>(slice.spans, [&](u32 span, const Fragment (&fragments)[4]) {
      if (span % PIECE_SPANS == 0) piece = input.acquire();
      GroupUnit::begin();
      UNROLL for (int step = 0; step < 4; step++)
        GroupUnit::multiply(sums, fragments[step], piece + span % PIECE_SPANS * PANEL_BYTES, PANEL_GROUP_BYTES, 16 * step);
      GroupUnit::finish(sums);
      if (span % PIECE_SPANS == PIECE_SPANS - 1) input.release();
    });
  });

  if (own_tile != tile || (gridDim.z > 1 && !gather_slices(sums, partials, arrivals))) return;
  UNROLL for (u32 group = 0; group < GROUPS; group++) epilogue.write(projection.sink, blockIdx.x * TOKENS + 8 * group, sums[group]);
}
