// State that is only what a slot's latest positions left behind. Shape: MEMORY, which is how many
// earlier positions one reads.
#pragma once
#include "step.cuh"

// For each slot, a ring of vectors by position. It is long enough that rejected drafts overwrite
// nothing that is still needed.
template <class T> struct Trails {
  static constexpr u32 LENGTH = MEMORY + 1 + MAX_DRAFTS;
  u8* states;
  u32 slot_stride, width;

  INLINE T* at(u32 slot, u32 position) const {
    return reinterpret_cast<T*>(states + u64(slot) * slot_stride) + position % LENGTH * width;
  }
};
