// Keeps each token's key for an indexer, and makes that of a block when the token ends one. One
// block a token. `layer` describes the indexer's heads, and `queries` is null if none is needed.
#include "heads.cuh"
#include "index.cuh"

extern "C" __global__ void index_append(const __grid_constant__ Layer layer, u16* queries) {
  let_next_kernel_start();
  const u32 token = blockIdx.x;
  const Place place = layer.places[token];
  if (place.idle()) return await_input();
  if (warp_index() > 0) {
    const auto transform = HeadTransform::at(layer, QUERY, place.location());
    await_input();
    for (u32 head = warp_index() - 1; head < HEADS && queries; head += blockDim.x / 32 - 1)
      transform.apply(layer, QUERY, place, RawHead::read(layer, QUERY, token, head), [&](u32 element, u16 half) {
        queries[(u64(token) * HEADS + head) * INDEX_WIDTH + element] = half;
      });
    return;
  }

  IndexPage& page = reinterpret_cast<IndexPage*>(layer.cache)[layer.page(place, place.position)];
  const u32 within = place.position % PAGE_TOKENS, block = within / BLOCK;
  const u32 here = earlier_in_row(layer.places + token, BLOCK - 1);
  await_input();
  // Other blocks are only now storing the keys of this pass, so those come from the input, rounded alike.
  auto raw_key = [&](u32 back, u32 element) {
    return back <= here ? to_half(__ldcg(layer.head(KEY, token - back, 0) + element))
                        : __ldcg(&page.raw_keys[within - back][element]);
  };
  if (within % BLOCK == BLOCK - 1) {
    const RawHead mean = RawHead::of([&](u32 element) {
      float sum = 0.f;
      UNROLL for (u32 back = 0; back < BLOCK; back++) sum += to_float(raw_key(back, element));
      return sum * (1.f / BLOCK);
    });
    const uint4 kept = __ldcg(&page.first_coordinates[block]);
    const uint3 first = here == BLOCK - 1 ? layer.places[token - here].location() : uint3{kept.x, kept.y, kept.z};
    HeadTransform::at(layer, KEY, first).apply(layer, KEY, place, mean, [&](u32 element, u16 half) {
      page.keys[block][element] = half;
    });
  }
  for (u32 element = lane_index(); element < HEAD_WIDTH; element += 32)
    page.raw_keys[within][element] = raw_key(0, element);
  const uint3 own = place.location();
  if (within % BLOCK == 0 && lane_index() == 0) page.first_coordinates[block] = {own.x, own.y, own.z};
}
