// Chooses experts for many tokens, one warp each, and counts each expert's tokens.
#include "copy.cuh"
#include "routing.cuh"
#include "sorting.cuh"
#include "step.cuh"

// The memory has nothing to do until the tokens are sorted, so the warps without a token fetch the
// first `ahead` bytes of `weights`.
extern "C" __global__ void experts_route(const Router router, const Place* places, Choice* choices, u32* counts,
                                         const u8* weights, u32 ahead, u32 tokens) {
  let_next_kernel_start();
  const u32 token = blockIdx.x * (blockDim.x / 32) + warp_index(), rank = lane_index();
  const bool is_idle = token >= tokens || places[token].idle();
  await_input();
  if (token >= tokens) {
    constexpr u32 RUN = 4096;
    const u32 spare_warps = gridDim.x * (blockDim.x / 32) - tokens;
    for (u32 at = (token - tokens) * RUN; rank == 0 && at + RUN <= ahead; at += spare_warps * RUN)
      prefetch_in_bulk(weights + at, RUN);
    return;
  }
  Route route(router, token);
  route.choose();
  const float weight = route.weight(router);
  if (rank >= RANKS) return;
  // An idle token's choice would only have more experts read.
  if (is_idle) choices[token * RANKS + rank] = {NONE};
  else choices[token * RANKS + rank] = {route.expert, weight, rank < CHOSEN ? atomicAdd(counts + route.expert, 1) : 0};
}
