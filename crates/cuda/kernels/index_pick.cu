// Picks the blocks that score highest for a token, and the earlier among equals. One block a token.
#include "index.cuh"
#include "threshold.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
index_pick(const Picks picks, const Place* places, const float* scores, u32 stride, u32 as_list) {
  let_next_kernel_start();
  const u32 whole = whole_blocks(places[blockIdx.x]), warp = warp_index(), lane = lane_index();
  await_input();
  if (as_list && whole <= KEPT) return;
  scores += u64(blockIdx.x) * stride;
  // No score is negative, so neither is this.
  const float floor = whole <= KEPT ? 0.f : threshold(KEPT, [&](auto use) {
    for (u32 block = threadIdx.x; block < whole; block += THREADS) use(scores[block], 1);
  });

  // Calls `use(block, above, level)` for this warp's runs of 32 blocks, with the lanes above and at the floor.
  auto for_each_run = [&](auto use) {
    const u32 runs = whole / 32 + 1, own = divide_up(runs, THREADS / 32);
    for (u32 run = warp * own; run < min((warp + 1) * own, runs); run++) {
      const u32 block = 32 * run + lane;
      const float score = block >= whole ? -1.f : whole <= KEPT ? 1.f : scores[block];
      use(block, __ballot_sync(ALL_LANES, score > floor), __ballot_sync(ALL_LANES, score == floor));
    }
  };
  __shared__ uint2 counts[THREADS / 32];
  uint2 count = {};
  for_each_run([&](u32, u32 above, u32 level) { count.x += __popc(above), count.y += __popc(level); });
  counts[warp] = count;
  __syncthreads();
  count = counts[lane];
  const u32 ties = KEPT - __reduce_add_sync(ALL_LANES, count.x), earlier_lanes = (1u << lane) - 1;
  u32 earlier_ties = __reduce_add_sync(ALL_LANES, lane < warp ? count.y : 0);
  u32 earlier = __reduce_add_sync(ALL_LANES, lane < warp ? count.x : 0) + min(earlier_ties, ties);

  u32* words = picks.of(blockIdx.x);
  for_each_run([&](u32 block, u32 above, u32 level) {
    const u32 picked = above | level & __ballot_sync(ALL_LANES, earlier_ties + __popc(level & earlier_lanes) < ties);
    const u32 unfinished = __ballot_sync(ALL_LANES, block == whole);
    if (as_list && picked >> lane & 1) words[earlier + __popc(picked & earlier_lanes)] = block;
    if (!as_list && lane == 0) words[block / 32] = picked | unfinished;
    earlier += __popc(picked), earlier_ties += __popc(level);
  });
}
