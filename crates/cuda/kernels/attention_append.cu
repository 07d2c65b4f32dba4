// Puts each token's keys and values in the cache and its queries in `queries`, one block a token.
// That is null for generated tokens, whose attention reads its queries itself. They have one block
// for their keys and another for their values.
#include "heads.cuh"

extern "C" __global__ void attention_append(const __grid_constant__ Layer layer, u16* queries) {
  let_next_kernel_start();
  const u32 token = blockIdx.x, warps = blockDim.x / 32;
  const Place place = layer.places[token];
  if (place.idle()) return await_input();
  UNROLL for (u32 index = QUERY; index <= (HAS_CACHE ? VALUE : QUERY); index++) {
    const HeadKind kind = HeadKind(index);
    if (!queries && kind != KEY + blockIdx.y) continue;
    const auto transform = HeadTransform::at(layer, kind, place.location());
    await_input();
    for (u32 head = warp_index(); head < (kind == QUERY ? HEADS : KV_HEADS); head += warps) {
      u8* group = kind == QUERY ? nullptr : layer.group(place, head, place.position);
      transform.apply(layer, kind, place, RawHead::read(layer, kind, token, head), [&](u32 element, u16 half) {
        if (kind == QUERY) queries[(u64(token) * HEADS + head) * PADDED_WIDTH + element] = half;
        else *reinterpret_cast<u16*>(group + cached_offset(kind, place.position, element)) = half;
      });
    }
  }
}
