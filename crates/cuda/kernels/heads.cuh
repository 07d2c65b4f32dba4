// Attention's heads on their way into the cache. Shape: HEADS, KV_HEADS, HEAD_WIDTH, ROTARY_PAIRS,
// WINDOWED, HAS_CACHE, GATED, and the heads of the input before KEYS_AT, VALUES_AT and GATES_AT.
//
// The cache holds, for each page and key head, groups of eight positions. A group is the panels
// of its keys and then those of its values, so any run of groups is one copy, ready to multiply.
#pragma once
#include "step.cuh"
#include "value.cuh"

constexpr u32 SHARING = HEADS / KV_HEADS;
constexpr u32 PANELS = divide_up(HEAD_WIDTH, PANEL_COLUMNS), PADDED_WIDTH = PANELS * PANEL_COLUMNS;
constexpr u32 VALUES_OFFSET = PANELS * PANEL_GROUP_BYTES, KEY_GROUP_BYTES = 2 * VALUES_OFFSET;

struct Layer {
  const float* input;
  u8* cache;
  const Place* places;
  const u32* page_lists;
  Slot* slots;
  const float* frequencies;
  const float* sinks;     // In bits, or null.
  const float* norms[3];  // For each kind of head, or null.
  float epsilons[3];
  float magnitude, query_scale;
  u32 input_stride, window, unused;

  INLINE u32 first_visible(u32 position) const { return position - min(position, window - 1); }

  // The group that holds `position`.
  INLINE u8* group(const Place& place, u32 kv_head, u32 position) const {
    const u64 page = page_lists[place.pages[WINDOWED] + position / PAGE_TOKENS];
    return cache + ((page * KV_HEADS + kv_head) * (PAGE_TOKENS / 8) + position % PAGE_TOKENS / 8) * KEY_GROUP_BYTES;
  }
};

enum HeadKind : u32 { QUERY, KEY, VALUE };

// Where an element of a key or a value lies within its group.
INLINE u32 cached_offset(HeadKind kind, u32 position, u32 element) {
  return (kind == VALUE ? VALUES_OFFSET : 0) + panel_offset_in(0, position, element);
}

// One warp's work of norming and rotating heads of one kind at one position.
struct HeadTransform {
  static constexpr u32 TURNS = PADDED_WIDTH / 32;
  const Layer& layer;
  const HeadKind kind;
  const float* const norm;
  // An element becomes `own` times itself plus `other` times its partner in the rotation.
  float own[TURNS], other[TURNS];

  // It reads only constants, so it can be made before the input is ready.
  INLINE HeadTransform(const Layer& layer, HeadKind kind, u32 position)
      : layer(layer), kind(kind), norm(layer.norms[kind]) {
    const float scale = kind == QUERY ? layer.query_scale : 1.f;
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
      const u32 i = element(turn);
      float cosine = 1.f, sine = 0.f;
      if (kind != VALUE && i < 2 * ROTARY_PAIRS) {
        const float angle = reduced(position * layer.frequencies[min(i, partner(i))]);
        cosine = __cosf(angle) * layer.magnitude;
        sine = __sinf(angle) * (i < partner(i) ? -layer.magnitude : layer.magnitude);
      }
      const bool weighted = norm && i < HEAD_WIDTH;
      own[turn] = cosine * scale * (weighted ? norm[i] : 1.f);
      other[turn] = sine * scale * (weighted ? norm[partner(i)] : 1.f);
    }
  }

  // Calls `store(element, half)` for each element of a token's head, padding included.
  template <class Store> INLINE void apply(u32 token, const Place& place, u32 head, Store store) const {
    const u32 heads_before = head + (kind == QUERY ? 0 : kind == KEY ? KEYS_AT : VALUES_AT);
    const float* input = layer.input + u64(token) * layer.input_stride + heads_before * HEAD_WIDTH;
    float mixed[TURNS], squares = 0.f;
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
      const u32 i = element(turn);
      const float x = i < HEAD_WIDTH ? __ldcg(input + i) : 0.f, y = i < HEAD_WIDTH ? __ldcg(input + partner(i)) : 0.f;
      mixed[turn] = fmaf(x, own[turn], y * other[turn]);
      squares = fmaf(x, x, squares);
    }
    const float factor = norm ? norm_factor(warp_reduce(squares, Sum{}), HEAD_WIDTH, layer.epsilons[kind]) : 1.f;
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
      // The cache must stay finite: a later owner of the page multiplies what it masks by zero.
      const float x = mixed[turn] * factor;
      const bool fits = fabsf(x) <= LARGEST_HALF;
      if (!fits) layer.slots[place.slot].fault = NOT_FINITE;
      store(element(turn), to_half(fits ? x : 0.f));
    }
  }

 private:
  static INLINE u32 element(u32 turn) { return 32 * turn + lane_index(); }
  static INLINE u32 partner(int i) { return i < ROTARY_PAIRS ? i + ROTARY_PAIRS : i < 2 * ROTARY_PAIRS ? i - ROTARY_PAIRS : i; }

  // The same angle within half a turn of zero, where the fast sine is accurate.
  static INLINE float reduced(float angle) {
    const float turns = rintf(angle * 0.159154943f);
    return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
  }
};
