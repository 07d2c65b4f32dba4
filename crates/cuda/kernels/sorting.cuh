// Many tokens' choices of experts, and the order that puts each expert's tokens together.
#pragma once
#include "common.cuh"

struct alignas(16) Choice {
  u32 expert;
  float weight;
  // How many of the expert's tokens came before, and then its row among all the sorted ones.
  // Arrival decides both, which is harmless: no token's bits depend on its row.
  u32 arrival, row;
};

// The sorted rows come in blocks, and an expert's last block has rows to spare.
struct Sorted {
  u32 block_count, unused;

  // Each block's expert, and the end of that expert's rows. They follow the count.
  INLINE uint2* blocks() { return reinterpret_cast<uint2*>(this + 1); }
};
