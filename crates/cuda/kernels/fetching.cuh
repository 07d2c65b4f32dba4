// The host's latest word on where a layer's streamed experts are. `streamed.rs` has the host's side.
// Shape: HEADER_WORDS, PARTS, SHIFT_BYTES.
#pragma once
#include "common.cuh"

struct Fetching {
  struct Errand {
    u32 copy_count;
    // Whether its reply never came, so that the host counts on copies that were not made.
    u32 was_lost;
  }* errand;
  // For each expert, how far its slot is from the first, in SHIFT_BYTES.
  u32* shifts;
  // Each has an address on the host, a distance from the first slot as above, and its bytes / 16.
  uint4* copies;
};
