// Attention for prompt tokens, whose heads are already appended. Shape: WARPS.
//
// A block takes 16 queries a warp from one row, counting through the heads that share a key head
// and then through the tokens. It reads the cache a page at a time, and so at absolute positions.
#include "attention.cuh"

constexpr u32 BLOCK_QUERIES = 16 * WARPS, PAGE_BYTES = PAGE_TOKENS / 8 * KEY_GROUP_BYTES;

// The grid is key heads by blocks of queries. The rows' places count from `first_place`.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
attention_prompt(const __grid_constant__ Layer layer, const Sink sink, const u32* queries, const Row* rows, u32 row_count, u32 first_place, u32 stages) {
  let_next_kernel_start();
  const u32 kv_head = blockIdx.x, lane = lane_index();
  const Piece piece = find_piece(blockIdx.y, row_count, [&](u32 index) {
    const Row row = rows[index];
    const bool runs = row.first_place >= first_place && !layer.places[row.first_place - first_place].idle();
    return runs ? divide_up(row.places * SHARING, BLOCK_QUERIES) : 0;
  });
  if (piece.owner == NONE) return await_input();

  const Row row = rows[piece.owner];
  const u32 first_token = row.first_place - first_place;
  const Place place = layer.places[first_token];
  // The latest queries have the most keys, so they start first.
  const u32 begin = (piece.count - 1 - piece.index) * BLOCK_QUERIES, end = min(begin + BLOCK_QUERIES, row.places * SHARING);
  const u32 first_page = layer.first_visible(place.position + begin / SHARING) / PAGE_TOKENS;
  const u32 pages = (place.position + (end - 1) / SHARING) / PAGE_TOKENS + 1 - first_page;
  auto cache = block_ring(arena, stages, PAGE_BYTES, pages, [&](u32 page, u8* to, Barrier& done) {
    copy_in_bulk(to, layer.group(place, kv_head, (first_page + page) * PAGE_TOKENS), PAGE_BYTES, done, Retention::choose(true));
  });
  await_input();
  cache.prime();

  auto query_index = [&](u32 half) { return begin + threadIdx.x / 32 * 16 + 8 * half + lane / 4; };
  RunningSoftmax<GroupUnit, PAGE_TOKENS> softmax;
  UNROLL for (u32 half = 0; half < 2; half++) {
    const u32 index = min(query_index(half), end - 1);
    softmax.last[half] = place.position + index / SHARING;
    softmax.first[half] = layer.first_visible(softmax.last[half]);
    const u32* query = queries + (u64(first_token + index / SHARING) * HEADS + kv_head * SHARING + index % SHARING) * (PADDED_WIDTH / 2);
    UNROLL for (u32 eighth = 0; eighth < PADDED_WIDTH / 8; eighth++)
      softmax.queries[eighth / 2][eighth % 2 * 2 + half] = __ldcg(query + 4 * eighth + lane % 4);
  }

  for (u32 page = first_page; page < first_page + pages; page++) {
    softmax.absorb(cache.acquire(), page * PAGE_TOKENS);
    cache.release();
  }

  UNROLL for (u32 half = 0; half < 2; half++) {
    const u32 index = query_index(half), head = kv_head * SHARING + index % SHARING;
    const float factor = __frcp_rn(softmax.total(half));
    if (index < end) softmax.for_each_pair(half, [&](u32 element, float x, float y) {
      sink.put_pair(first_token + index / SHARING, head * HEAD_WIDTH + element, x * factor, y * factor);
    });
  }
}
