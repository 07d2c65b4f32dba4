// Attention in a tower, where every patch sees all the others. Shape: WARPS, KEYS (a tile).
//
// The grid is blocks of 16 queries a warp, by heads.
#include "attention.cuh"
#include "patch_heads.cuh"

constexpr u32 BLOCK_QUERIES = 16 * WARPS, QUERY_BYTES = BLOCK_QUERIES / 8 * ASKING_BYTES;
constexpr u32 TILE_BYTES = KEYS / 8 * ANSWERING_BYTES;

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
patches_attend(const __grid_constant__ Layer layer, const Sink sink, const PatchHeads heads, u32 stages) {
  let_next_kernel_start();
  const u32 head = blockIdx.y, first = blockIdx.x * BLOCK_QUERIES, patches = sink.tokens;
  __shared__ Barrier has_queries;
  if (threadIdx.x == 0) has_queries.start(BULK_ARRIVALS);
  auto tiles = block_ring(arena, stages, TILE_BYTES, divide_up(patches, KEYS), [&](u32 tile, u8* to, Barrier& done) {
    copy_in_bulk(to, heads.at(KEY, head / SHARING, tile * KEYS), TILE_BYTES, done, Retention::choose(true));
  });
  u8* staged = arena + stages * TILE_BYTES;
  await_input();
  if (warp_index() == 0)
    copy_in_bulk(staged, heads.at(QUERY, head, first), QUERY_BYTES, has_queries, Retention::choose(false));
  tiles.prime();
  has_queries.wait(0);

  const Cores queries =
      Cores{shared_address(staged), ASKING_BYTES}.from(warp_index() / GroupUnit::SIZE * GroupUnit::SIZE * 16, 0);
  Peaks peaks;
  float mixed[VALUE_CORES][4] = {};
  NO_UNROLL for (u32 position = 0; position < patches; position += KEYS) {
    const Cores keys{tiles.acquire(), ANSWERING_BYTES}, values = keys.from(0, 8 * KEY_CORES);
    float scores[KEYS / 8][4];
    GroupUnit::begin();
    multiply_cores<false>(scores, queries, keys);
    UNROLL for (u32 column = 16; column < HEAD_WIDTH; column += 16)
      multiply_cores<true>(scores, queries.from(0, column), keys.from(0, column));
    GroupUnit::finish(scores);

    if (position + KEYS > patches) hide(scores, [&](u32, u32 key) { return position + key >= patches; });
    Fragment shares[KEYS / 16];
    UNROLL for (u32 half = 0; half < 2; half++) {
      const float shrink = peaks.exponentiate(scores, half, shares);
      UNROLL for (auto& group : mixed) group[2 * half] *= shrink, group[2 * half + 1] *= shrink;
    }

    GroupUnit::begin();
    UNROLL for (u32 step = 0; step < KEYS / 16; step++)
      multiply_cores_transposed(mixed, shares[step], values.from(16 * step, 0));
    GroupUnit::finish(mixed);
    tiles.release();
  }

  UNROLL for (u32 half = 0; half < 2; half++) {
    const Conclusion conclusion{layer, first + threadIdx.x / 32 * 16 + 8 * half + lane_index() / 4, head};
    const float factor = conclusion.factor(peaks.largest[half], peaks.total(half));
    UNROLL for (u32 group = 0; group < VALUE_CORES; group++) {
      const float* pair = mixed[group] + 2 * half;
      if (const u32 element = 8 * group + lane_index() % 4 * 2; conclusion.token < patches && element < HEAD_WIDTH)
        conclusion.write(sink, element, pair[0], pair[1], factor, conclusion.gates(element));
    }
  }
}
