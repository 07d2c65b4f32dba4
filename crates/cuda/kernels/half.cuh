// Pairs of 16-bit floats in one word. NVRTC ships without the toolkit's header for them.
#pragma once
#include "common.cuh"

constexpr float LARGEST_HALF = 65504.f;

INLINE u32 pack_halves(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
INLINE u16 to_half(float x) { return pack_halves(x, 0.f); }
INLINE float to_float(u16 half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

INLINE u32 subtract_halves(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// One half of a pair, twice. It costs nothing: the instruction that uses it does the selecting.
INLINE u32 repeat_half(u32 pair, bool high) {
  if (high) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
  return pair;
}
