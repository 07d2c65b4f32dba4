// A step and the slots, as the device sees them. The program crate's `staging` describes these structs.
#pragma once
#include "common.cuh"

enum Fault : u32 { NO_FAULT, NOT_FINITE, BAD_INDEX, NOTHING_ALLOWED, UNREADABLE };

struct alignas(16) Place {
  u32 token;
  int position;
  u32 pages[2], slot, output, stand_in, fed;
  int last_start;
  u32 leads, drafted, ahead, coordinates[3], lag;

  INLINE bool idle() const { return position < 0; }

  // What the token is turned by, on each axis.
  INLINE uint3 location() const {
    const u32 plain = max(u32(position), lag) - lag;
    return coordinates[0] == NONE ? uint3{plain, plain, plain} : uint3{coordinates[0], coordinates[1], coordinates[2]};
  }
};

// How many places of its row come before one that is not idle, or `most` if that is less.
INLINE u32 earlier_in_row(const Place* place, u32 most) {
  u32 count = 0;
  while (count < most && !(place - count)->leads) count++;
  return count;
}

struct Row {
  u32 first_place, places, first_output, outputs;
};

struct Output {
  u32 place, drafts, target, unused;
};

struct Adjustment {
  u32 token, after;
  float bias;
};

struct Slot {
  u64 seed;
  u32 live, fault, position, last, budget, alternatives;
  float temperature, top_p, min_p;
  u32 top_k;
  float repetition_penalty, frequency_penalty, presence_penalty;
  u32 counted, adjustment_count, length;
  u32 end_tokens[MAX_END_TOKENS];
  Adjustment adjustments[MAX_ADJUSTMENTS];
};
static_assert(sizeof(Slot) == SLOT_BYTES);

// Each slot's latest tokens, in a ring whose `reach` is a power of two.
struct Histories {
  u32* rings;
  u32 reach, unused;

  INLINE u32& at(u32 slot, u32 index) const { return rings[u64(slot) * reach + (index & reach - 1)]; }
};

// Where a draft head's hidden state for a position is kept. A slot has room for those of one row.
INLINE u64 kept_state(u32 slot, u32 position) { return u64(slot) * (MAX_DRAFTS + 1) + position % (MAX_DRAFTS + 1); }

struct RowLog {
  u32 fault, tokens;
};

struct Scored {
  u32 token;
  float logprob;
};

struct TokenLog {
  Scored chosen;
  u32 alternative_count, unused;
  Scored alternatives[MAX_ALTERNATIVES];
};
static_assert(sizeof(TokenLog) == TOKEN_LOG_BYTES);
