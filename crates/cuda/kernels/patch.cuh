// What a tower knows of a patch. `encoder.rs` has the same struct.
#pragma once
#include "common.cuh"

struct alignas(16) Patch {
  u32 rows[4];
  float weights[4];
  uint3 coordinates;
  u32 picture_width;
};
