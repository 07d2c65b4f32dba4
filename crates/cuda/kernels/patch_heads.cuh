// The heads of a tower's patches, as cores.
#pragma once
#include "cores.cuh"
#include "heads.cuh"

constexpr u32 KEY_CORES = 2 * divide_up(HEAD_WIDTH, 16), VALUE_CORES = divide_up(HEAD_WIDTH, 8);
// Of eight patches: their queries, and their keys followed by their values.
constexpr u32 ASKING_BYTES = KEY_CORES * CORE_BYTES, ANSWERING_BYTES = ASKING_BYTES + VALUE_CORES * CORE_BYTES;

// Each head has `groups` groups of patches, one after another. Those past the image hold zeros.
struct PatchHeads {
  u8 *queries, *keys_and_values;
  u32 groups, unused;

  INLINE u8* at(HeadKind kind, u32 head, u32 patch) const {
    const u64 group = head * groups + patch / 8;
    if (kind == QUERY) return queries + group * ASKING_BYTES;
    return keys_and_values + group * ANSWERING_BYTES + (kind == VALUE ? ASKING_BYTES : 0);
  }
};
