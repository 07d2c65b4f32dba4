// What an indexer's kernels share. Shape: BLOCK, KEPT, and the padded INDEX_WIDTH.
#pragma once
#include "step.cuh"

constexpr u32 PAGE_BLOCKS = PAGE_TOKENS / BLOCK;

struct IndexPage {
  u16 keys[PAGE_BLOCKS][INDEX_WIDTH];
  // What a block's key is made from, once its last position comes.
  u16 raw_keys[PAGE_TOKENS][INDEX_WIDTH];
  uint4 first_coordinates[PAGE_BLOCKS];
};

INLINE u32 whole_blocks(const Place& place) { return u32(place.position + 1) / BLOCK; }

// How many of its positions a token does not see.
INLINE u32 dropped_positions(const Place& place) {
  return KEPT > 0 ? (max(whole_blocks(place), KEPT) - KEPT) * BLOCK : 0;
}

// The blocks that each token sees. A prompt's token has a bit for each block, its unfinished one
// included. A generated token that drops any has a list of those that it keeps, in order.
struct Picks {
  u32* words;
  u32 stride, unused;

  INLINE u32* of(u32 token) const { return words + u64(token) * stride; }
};
