// Scores the whole blocks of tokens that drop some. The grid is runs of 16 blocks a warp, by groups of
// tokens. A warp keeps its keys for as long as the tokens share them. Shape: HEADS.
#include "index.cuh"
#include "tensor.cuh"

// A lane takes eight neighbouring elements of keys and queries alike, which only reorders the sum.
constexpr u32 TURNS = INDEX_WIDTH / 32;

extern "C" __global__ void
index_score(const IndexPage* pages, const Place* places, const u32* page_lists, const uint4* queries,
            float* scores, u32 stride, u32 tokens, u32 group) {
  let_next_kernel_start();
  const u32 first = (blockIdx.x * blockDim.x / 32 + warp_index()) * 16, row = lane_index() / 4;
  const u32 part = lane_index() % 4;
  await_input();
  uint4 keys[2][TURNS];
  u32 held_list = NONE, held_count = 0;
  for (u32 token = blockIdx.y * group; token < min((blockIdx.y + 1) * group, tokens); token++) {
    const u32 whole = whole_blocks(places[token]), list = places[token].pages[0], count = min(whole - first, 16);
    if (whole <= max(KEPT, first)) continue;
    if (list != held_list || count != held_count)
      UNROLL for (u32 half = 0; half < 2; half++) {
        const u32 block = first + min(8 * half + row, count - 1);
        const uint4* key =
            reinterpret_cast<const uint4*>(pages[page_lists[list + block / PAGE_BLOCKS]].keys[block % PAGE_BLOCKS]);
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) keys[half][turn] = __ldcg(key + 4 * turn + part);
      }
    held_list = list, held_count = count;

    float totals[2] = {};
    UNROLL for (u32 batch = 0, head = row; batch < divide_up(HEADS, 8); batch++, head += 8) {
      float sums[4] = {};
      UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        const uint4 query = head < HEADS ? queries[((token * HEADS + head) * TURNS + turn) * 4 + part] : uint4{};
        const uint4 upper = keys[0][turn], lower = keys[1][turn];
        mma(sums, {upper.x, lower.x, upper.y, lower.y}, query.x, query.y);
        mma(sums, {upper.z, lower.z, upper.w, lower.w}, query.z, query.w);
      }
      UNROLL for (u32 i = 0; i < 4; i++) totals[i / 2] += fmaxf(sums[i], 0.f);
    }
    UNROLL for (u32 half = 0; half < 2; half++) {
      const float total = warp_reduce<4>(totals[half], Sum{});
      if (part == 0 && 8 * half + row < count) scores[u64(token) * stride + first + 8 * half + row] = total;
    }
  }
}
