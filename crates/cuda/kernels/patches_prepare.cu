// Normalizes and turns the heads of a tower's patches. The grid is batches of heads, by groups of
// eight patches, by kinds of head. A warp takes a patch. Shape: BATCH.
#include "patch.cuh"
#include "patch_heads.cuh"
#include "source.cuh"

extern "C" __global__ void __launch_bounds__(256)
patches_prepare(const __grid_constant__ Layer layer, const PatchHeads heads, const Source input,
                const Patch* patches, u32 count) {
  let_next_kernel_start();
  // Heads go through shared memory both ways, so that global memory is read and written in runs.
  __shared__ __align__(16) float rows[8][BATCH * HEAD_WIDTH];
  // A ninth row spreads the cores over the banks.
  __shared__ __align__(16) u16 cores[BATCH][KEY_CORES][9][8];
  const HeadKind kind = HeadKind(blockIdx.z);
  const u32 warp = warp_index(), patch = 8 * blockIdx.y + warp, first = blockIdx.x * BATCH;
  const u32 all = kind == QUERY ? HEADS : KV_HEADS;
  if (first >= all) return;
  const u32 batch = min(BATCH, all - first), used = kind == VALUE ? VALUE_CORES : KEY_CORES;
  const auto transform = HeadTransform::at(layer, kind, patches[min(patch, count - 1)].coordinates);
  await_input();

  float2 pairs[divide_up(BATCH * HEAD_WIDTH, 64)];
  UNROLL for (u32 turn = 0, i = lane_index(); turn < divide_up(BATCH * HEAD_WIDTH, 64); turn++, i += 32)
    pairs[turn] = patch < count && 2 * i < batch * HEAD_WIDTH ? input.get_pair(patch, head_column(kind, first) + 2 * i)
                                                              : float2{};
  UNROLL for (u32 turn = 0, i = lane_index(); turn < divide_up(BATCH * HEAD_WIDTH, 64); turn++, i += 32)
    if (2 * i < BATCH * HEAD_WIDTH) reinterpret_cast<float2*>(rows[warp])[i] = pairs[turn];
  __syncwarp();
  UNROLL for (u32 head = 0; head < BATCH; head++) {
    const auto raw = RawHead::of([&](u32 element) { return rows[warp][head * HEAD_WIDTH + element]; });
    transform.for_each(layer, kind, raw, [&](u32 element, float x) {
      if (element < 8 * KEY_CORES) cores[head][element / 8][warp][element % 8] = to_half(patch < count ? x : 0.f);
    });
  }
  __syncthreads();

  for (u32 index = threadIdx.x; index < batch * KEY_CORES * 8; index += 256) {
    const u32 head = index / (KEY_CORES * 8), row = index % (KEY_CORES * 8);
    uint4* group = reinterpret_cast<uint4*>(heads.at(kind, first + head, patch));
    if (row < used * 8) group[row] = *reinterpret_cast<uint4*>(cores[head][row / 8][row % 8]);
  }
}
