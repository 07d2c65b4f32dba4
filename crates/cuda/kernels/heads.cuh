// Attention's heads on their way into the cache. Shape: HEADS, KV_HEADS, HEAD_WIDTH, ROTARY_PAIRS,
// HAS_AXES, WINDOWED, HAS_CACHE, GATED, and the heads of the input before KEYS_AT, VALUES_AT
// and GATES_AT.
//
// The cache holds, for each page and key head, groups of eight positions. A group is the panels
// of its keys and then those of its values, so any run of groups is one copy, ready to multiply.
#pragma once
#include "step.cuh"
#include "value.cuh"

constexpr u32 SHARING = HEADS / KV_HEADS;
constexpr u32 PANELS = divide_up(HEAD_WIDTH, PANEL_COLUMNS), PADDED_WIDTH = PANELS * PANEL_COLUMNS;
constexpr u32 VALUES_OFFSET = PANELS * PANEL_GROUP_BYTES, KEY_GROUP_BYTES = 2 * VALUES_OFFSET;

enum HeadKind : u32 { QUERY, KEY, VALUE };

// The column of the input at which a head starts.
INLINE u32 head_column(HeadKind kind, u32 head) {
  return (head + (kind == QUERY ? 0 : kind == KEY ? KEYS_AT : VALUES_AT)) * HEAD_WIDTH;
}

struct Layer {
  const float* input;
  u8* cache;
  const Place* places;
  const u32* page_lists;
  Slot* slots;
  const float* frequencies;  // If HAS_AXES, the axis of each follows.
  const float* sinks;        // In bits, or null.
  const float* norms[3];     // For each kind of head, or null.
  float epsilons[3];
  float magnitude, query_scale;
  u32 input_stride, window, unused;

  INLINE u32 first_visible(u32 position) const { return position - min(position, window - 1); }

  INLINE const float* head(HeadKind kind, u32 token, u32 head) const {
    return input + u64(token) * input_stride + head_column(kind, head);
  }

  INLINE u64 page(const Place& place, u32 position) const {
    return page_lists[place.pages[WINDOWED] + position / PAGE_TOKENS];
  }

  // The group that holds `position`.
  INLINE u8* group(const Place& place, u32 kv_head, u32 position) const {
    const u64 first = (page(place, position) * KV_HEADS + kv_head) * (PAGE_TOKENS / 8);
    return cache + (first + position % PAGE_TOKENS / 8) * KEY_GROUP_BYTES;
  }
};

// Where an element of a key or a value lies within its group.
INLINE u32 cached_offset(HeadKind kind, u32 position, u32 element) {
  return (kind == VALUE ? VALUES_OFFSET : 0) + panel_offset_in(0, position, element);
}

// A warp holds a head with its lanes taking the elements in turn.
constexpr u32 HEAD_TURNS = PADDED_WIDTH / 32;
INLINE u32 own_element(u32 turn) { return 32 * turn + lane_index(); }
INLINE u32 rotary_partner(int i) {
  return i < int(ROTARY_PAIRS) ? i + ROTARY_PAIRS : i < int(2 * ROTARY_PAIRS) ? i - ROTARY_PAIRS : i;
}

// A head of the input: this lane's elements, and their partners in the rotation.
struct RawHead {
  float own[HEAD_TURNS], other[HEAD_TURNS];

  static INLINE RawHead read(const Layer& layer, HeadKind kind, u32 token, u32 head) {
    const float* input = layer.head(kind, token, head);
    return of([&](u32 element) { return __ldcg(input + element); });
  }

  template <class Load> static INLINE RawHead of(Load load) {
    RawHead raw;
    UNROLL for (u32 turn = 0; turn < HEAD_TURNS; turn++)
      raw.own[turn] = own_element(turn) < HEAD_WIDTH ? load(own_element(turn)) : 0.f;
    UNROLL for (u32 turn = 0; turn < HEAD_TURNS; turn++) {
      if constexpr (ROTARY_PAIRS % 32 == 0) raw.other[turn] = raw.own[rotary_partner(32 * turn) / 32];
      else raw.other[turn] = own_element(turn) < HEAD_WIDTH ? load(rotary_partner(own_element(turn))) : 0.f;
    }
    return raw;
  }
};

// The norm and rotation of one kind of head at one location.
struct HeadTransform {
  // An element becomes `own` times itself plus `other` times its partner.
  float own[HEAD_TURNS], other[HEAD_TURNS];

  // It reads only constants, so it can be made before the input is ready.
  static INLINE HeadTransform at(const Layer& layer, HeadKind kind, uint3 location) {
    const float scale = kind == QUERY ? layer.query_scale : 1.f, *norm = layer.norms[kind];
    HeadTransform transform;
    UNROLL for (u32 turn = 0; turn < HEAD_TURNS; turn++) {
      const u32 i = own_element(turn), partner = rotary_partner(i);
      float cosine = 1.f, sine = 0.f;
      if (kind != VALUE && i != partner) {
        const float* frequency = layer.frequencies + min(i, partner);
        const float axis = HAS_AXES ? frequency[ROTARY_PAIRS] : 0.f;
        const float angle = reduced((axis == 0.f ? location.x : axis == 1.f ? location.y : location.z) * *frequency);
        cosine = __cosf(angle) * layer.magnitude;
        sine = __sinf(angle) * (i < partner ? -layer.magnitude : layer.magnitude);
      }
      const bool weighted = norm && i < HEAD_WIDTH;
      transform.own[turn] = cosine * scale * (weighted ? norm[i] : 1.f);
      transform.other[turn] = sine * scale * (weighted ? norm[partner] : 1.f);
    }
    return transform;
  }

  // Calls `use(element, x)` for each element of the head, padding included.
  template <class Use> INLINE void for_each(const Layer& layer, HeadKind kind, const RawHead& raw, Use use) const {
    float squares = 0.f;
    UNROLL for (float x : raw.own) squares = fmaf(x, x, squares);
    const float factor = layer.norms[kind] ? norm_factor(warp_reduce(squares, Sum{}), HEAD_WIDTH, layer.epsilons[kind])
                                           : 1.f;
    UNROLL for (u32 turn = 0; turn < HEAD_TURNS; turn++)
      use(own_element(turn), fmaf(raw.own[turn], own[turn], raw.other[turn] * other[turn]) * factor);
  }

  // Likewise with `store(element, half)`. What does not fit a half is a fault.
  template <class Store>
  INLINE void apply(const Layer& layer, HeadKind kind, const Place& place, const RawHead& raw, Store store) const {
    bool all_fit = true;
    for_each(layer, kind, raw, [&](u32 element, float x) {
      // The cache must stay finite: a later owner of the page multiplies what it masks by zero.
      const bool fits = fabsf(x) <= LARGEST_HALF;
      all_fit &= fits;
      store(element, to_half(fits ? x : 0.f));
    });
    if (!all_fit) layer.slots[place.slot].fault = NOT_FINITE;
  }

 private:
  // The same angle within half a turn of zero, where the fast sine is accurate.
  static INLINE float reduced(float angle) {
    const float turns = rintf(angle * 0.159154943f);
    return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
  }
};
