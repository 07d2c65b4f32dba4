// Attention for generated tokens. Shape: WARPS, KEYS (a tile), SPLIT_TILES, MAX_SPLITS.
//
// A token's visible tiles are cut into splits by its position alone. A block takes one split for
// up to 16 heads that share a key head, its warps take the split's tiles in turn, and the block
// that finishes last merges the splits in order.
#include "attention.cuh"

constexpr u32 TILE_BYTES = KEYS / 8 * KEY_GROUP_BYTES;
constexpr u32 BLOCK_HEADS = SHARING < 16 ? SHARING : 16, KEY_HEAD_GROUPS = divide_up(SHARING, 16) * PARTS, HEAD_GROUPS = KV_HEADS * KEY_HEAD_GROUPS;

// Attention over some of the positions, not yet divided by its total.
struct Partial {
  float mixed[BLOCK_HEADS][PART_WIDTH];
  float2 peak_and_total[BLOCK_HEADS];
};

struct Merged {
  float2 mixed, peak_and_total;
};

// Merges a pair of elements over `count` partials, which `read(index)` gives.
template <class Read> INLINE Merged merge(u32 count, Read read) {
  Merged all = {{}, {-INFINITY, 0.f}};
  for (u32 first = 0; first < count; first += 8) {
    Merged parts[8];
    float peak = all.peak_and_total.x;
    UNROLL for (u32 i = 0; i < 8; i++) {
      parts[i] = first + i < count ? read(first + i) : Merged{{}, {-INFINITY, 0.f}};
      peak = fmaxf(peak, parts[i].peak_and_total.x);
    }
    const float shrink = fast_exp2(all.peak_and_total.x - peak);
    all = {{all.mixed.x * shrink, all.mixed.y * shrink}, {peak, all.peak_and_total.y * shrink}};
    UNROLL for (const Merged& part : parts) {
      const float share = fast_exp2(part.peak_and_total.x - peak);
      all.mixed = {fmaf(part.mixed.x, share, all.mixed.x), fmaf(part.mixed.y, share, all.mixed.y)};
      all.peak_and_total.y = fmaf(part.peak_and_total.y, share, all.peak_and_total.y);
    }
  }
  return all;
}

INLINE u32 visible_tiles(const Layer& layer, const Place& place) {
  return place.idle() ? 0 : place.position / KEYS + 1 - layer.first_visible(place.position) / KEYS;
}

// The block's work on one split.
struct Split {
  struct alignas(128) Heads {
    u8 queries[divide_up(BLOCK_HEADS, 8) * QUERY_GROUP_BYTES];
    u16 key_and_value[2][PADDED_WIDTH];
  };
  const Layer& layer;
  const Piece piece;
  const u32 head_group;
  const Place place = layer.places[piece.owner];
  const u32 kv_head = head_group / KEY_HEAD_GROUPS, earlier_heads = head_group % KEY_HEAD_GROUPS / PARTS * 16, part = head_group % PARTS;
  const u32 first_head = kv_head * SHARING + earlier_heads, heads = min(BLOCK_HEADS, SHARING - earlier_heads);
  const u32 begin = boundary(piece.index), end = boundary(piece.index + 1);
  const u32 warp = warp_index();
  u8* const tile = arena + warp * TILE_BYTES;

  INLINE u32 boundary(u32 split) const {
    return layer.first_visible(place.position) / KEYS + split * visible_tiles(layer, place) / piece.count;
  }

  INLINE void request(u32 index, Barrier& filled) const {
    if (index < end) copy_in_bulk(tile, layer.group(place, kv_head, index * KEYS), TILE_BYTES, filled, Retention::choose(false));
  }

  INLINE void transform_heads(Heads& staged, bool appends) const {
    for (u32 index = warp; index < BLOCK_HEADS + (appends ? 2 : 0); index += WARPS) {
      const HeadKind kind = index < BLOCK_HEADS ? QUERY : HeadKind(KEY + index - BLOCK_HEADS);
      const HeadTransform transform(layer, kind, place.position);
      u8* group = layer.group(place, kv_head, place.position);
      await_input();
      transform.apply(piece.owner, place, kind == QUERY ? first_head + min(index, heads - 1) : kv_head, [&](u32 element, u16 half) {
        if (kind == QUERY) *reinterpret_cast<u16*>(staged.queries + query_offset(index, element)) = half;
        else staged.key_and_value[kind - KEY][element] = half;
        if (kind != QUERY && head_group % KEY_HEAD_GROUPS == 0) *reinterpret_cast<u16*>(group + cached_offset(kind, place.position, element)) = half;
      });
    }
    await_input();
    __syncthreads();
  }

  // The tile was fetched before the token's own key and value existed.
  INLINE void patch_tile(const Heads& staged) const {
    for (u32 chunk = lane_index(); chunk < 2 * PADDED_WIDTH / 8; chunk += 32) {
      const u32 which = chunk / (PADDED_WIDTH / 8), element = chunk % (PADDED_WIDTH / 8) * 8;
      u8* to = tile + place.position % KEYS / 8 * KEY_GROUP_BYTES + cached_offset(HeadKind(KEY + which), place.position, element);
      *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(&staged.key_and_value[which][element]);
    }
    __syncwarp();
  }

  // Leaves each warp's mixed values in its tile, and its peaks and totals in `statistics`.
  INLINE void attend(float2 (&statistics)[WARPS][BLOCK_HEADS], Barrier& filled, u32& parity, bool appends) const {
    Heads& staged = *reinterpret_cast<Heads*>(arena + WARPS * TILE_BYTES);
    const u32 lane = lane_index();
    appends &= piece.index + 1 == piece.count;
    request(begin + warp, filled);
    transform_heads(staged, appends);
    if (begin + warp >= end) return;

    RunningSoftmax<WarpUnit, KEYS> softmax{{shared_address(staged.queries), BLOCK_HEADS > 8 ? QUERY_GROUP_BYTES : 0}, part};
    softmax.first[0] = softmax.first[1] = layer.first_visible(place.position);
    softmax.last[0] = softmax.last[1] = place.position;

    for (u32 index = begin + warp; index < end; index += WARPS) {
      filled.wait(parity);
      parity ^= 1;
      if (appends && index + 1 == end) patch_tile(staged);
      softmax.absorb(shared_address(tile), index * KEYS);
      __syncwarp();
      request(index + WARPS, filled);
    }

    UNROLL for (u32 half = 0; half < divide_up(BLOCK_HEADS, 8); half++) {
      const u32 head = 8 * half + lane / 4;
      const float total = softmax.total(half);
      if (head >= BLOCK_HEADS) continue;
      if (lane % 4 == 0) statistics[warp][head] = {softmax.largest[half], total};
      softmax.for_each_pair(half, [&](u32 element, float x, float y) { *warp_result(warp, head, element) = {x, y}; });
    }
  }

  static INLINE float2* warp_result(u32 warp, u32 head, u32 element) {
    return reinterpret_cast<float2*>(arena + warp * TILE_BYTES + (head * PART_WIDTH + element) * sizeof(float));
  }

  template <class Use> INLINE void for_each_pair(Use use) const {
    for (u32 index = 2 * threadIdx.x; index < heads * PART_WIDTH; index += 2 * WARPS * 32)
      if (part * PART_WIDTH + index % PART_WIDTH < HEAD_WIDTH) use(index / PART_WIDTH, index % PART_WIDTH);
  }

  INLINE void write(const Sink& sink, u32 head, u32 element, Merged all) const {
    const Conclusion conclusion(layer, piece.owner, first_head + head, all.peak_and_total.x, all.peak_and_total.y);
    conclusion.write(sink, part * PART_WIDTH + element, all.mixed.x, all.mixed.y);
  }

  INLINE void conclude(const float2 (&statistics)[WARPS][BLOCK_HEADS], const Sink& sink, Partial* partials, u32* arrivals) const {
    const u32 job = piece.owner * HEAD_GROUPS + head_group;
    partials += job * MAX_SPLITS;
    for_each_pair([&](u32 head, u32 element) {
      const Merged all = merge(min(WARPS, end - begin), [&](u32 from) { return Merged{*warp_result(from, head, element), statistics[from][head]}; });
      if (piece.count == 1) return write(sink, head, element, all);
      __stcg(reinterpret_cast<float2*>(&partials[piece.index].mixed[head][element]), all.mixed);
      if (element == 0) __stcg(&partials[piece.index].peak_and_total[head], all.peak_and_total);
    });
    publish_shared_writes();
    __syncthreads();
    if (piece.count == 1 || !__syncthreads_or(threadIdx.x == 0 && arrives_last(arrivals + job, piece.count))) return;
    for_each_pair([&](u32 head, u32 element) {
      write(sink, head, element, merge(piece.count, [&](u32 from) {
        return Merged{__ldcg(reinterpret_cast<const float2*>(&partials[from].mixed[head][element])), __ldcg(&partials[from].peak_and_total[head])};
      }));
    });
  }
};

// Blocks take the tokens' splits in turn, for each group of heads. If `appends`, no
// two tokens share a sequence, and the kernel itself puts their keys and values in the cache.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 2)
attention_decode(const __grid_constant__ Layer layer, const Sink sink, Partial* partials, u32* arrivals, u32 appends) {
  if (X_ATRIGGER == 0) let_next_kernel_start();
  if (X_ATRIGGER == 1) await_input(), let_next_kernel_start();
  __shared__ Barrier barriers[WARPS];
  __shared__ float2 statistics[WARPS][BLOCK_HEADS];
  Barrier& filled = barriers[warp_index()];
  if (lane_index() == 0) filled.start(BULK_ARRIVALS);
  publish_shared_writes();
  __syncwarp();
  if (!appends) await_input();

  u32 parity = 0;
  for (u32 index = blockIdx.x;; index += gridDim.x) {
    const Piece piece = find_piece(index / HEAD_GROUPS, sink.tokens, [&](u32 token) {
      return min(divide_up(visible_tiles(layer, layer.places[token]), SPLIT_TILES), MAX_SPLITS);
    });
    if (piece.owner == NONE) break;
    const Split split{layer, piece, index % HEAD_GROUPS};
    split.attend(statistics, filled, parity, appends);
    __syncthreads();
    split.conclude(statistics, sink, partials, arrivals);
  }
  hold_place();
}
