// The down products of a few tokens' experts, and their sum. The grid is BLOCKS by tokens.
// Shape: EXPERT_SPANS, SHARED_SPANS.
//
// A block has a warp for each rank of each of its tiles, so it owns its outputs.
#include "narrow.cuh"
#include "routing.cuh"

// One warp's outputs, on their way to the sum.
struct Results {
  static constexpr u32 tokens = 1;
  float* rows;
  INLINE void put(u32, u32 column, float x) const { rows[column % TILE_ROWS] = x; }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32, 2)
experts_down(const __grid_constant__ Projection projection, const Router router, const u8* inner, u32 stages) {
  let_next_kernel_start();
  const Share share(blockIdx.x);
  if (share.first == share.end) return hold_place();
  const u32 token = blockIdx.y, warp = warp_index(), rank = warp % RANKS, is_shared = HAS_SHARED && rank == CHOSEN;
  const bool busy = share.first + warp / RANKS < share.end;
  WeightStream<WARPS> weights(arena, stages, Retention::choose(gridDim.y > 1));

  // The kernel before this one has already waited for the scores.
  Route route(router, token);
  route.choose();
  const u32 tile = min(share.first + warp / RANKS, share.end - 1);
  const Job job{projection, is_shared, __shfl_sync(ALL_LANES, route.expert, rank), tile, Slice(is_shared ? SHARED_SPANS : EXPERT_SPANS)};
  const Epilogue epilogue(job);
  const float weight = route.weight(router);
  // Among many tokens, most blocks start only once the kernel before has ended.
  if (busy) weights.prime(job, gridDim.y <= 2);

  const Staged staged(stages);
  await_input();
  staged.copy(inner, token * RANKS, RANKS);
  __syncthreads();

  __shared__ float results[WARPS][TILE_ROWS];
  float sums[4] = {};
  if (busy) staged.multiply(sums, weights, job, rank);
  epilogue.write(Results{results[warp]}, 0, sums);
  __syncthreads();
  if (!busy || rank > 0) return;
  const u32 row = lane_index() % TILE_ROWS, output = tile * TILE_ROWS + row;
  float sum = 0.f;
  UNROLL for (u32 from = 0; from < RANKS; from++) sum = fmaf(__shfl_sync(ALL_LANES, weight, from), results[warp + from][row], sum);
  if (lane_index() < TILE_ROWS && output < job.segment().outputs) projection.sink.put(token, output, sum);
}
