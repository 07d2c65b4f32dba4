// Gated activations.
#pragma once
#include "common.cuh"

struct Ungated {
  static constexpr bool GATED = false;
};

struct Silu {
  static constexpr bool GATED = true;
  static INLINE float apply(float gate, float up) { return __fdividef(gate, 1.f + __expf(-gate)) * up; }
};
