// Where a kernel's results go. Shape: SINK.
#pragma once
#include "value.cuh"

enum SinkMode { STORE, ADD, OPERAND };

struct Sink {
  u8* data;
  u32 stride, tokens, block, unused;

  INLINE void put(u32 token, u32 column, float x) const {
    float* element = reinterpret_cast<float*>(data) + u64(token) * stride + column;
    if (SINK == OPERAND) *reinterpret_cast<u16*>(data + operand_offset(token, column, stride, block)) = operand_pair(x, 0.f);
    else if (SINK == STORE) *element = x;
    // Each element has one writer, so this has no order to depend on. It only saves the round trip.
    else asm volatile("red.global.add.f32 [%0], %1;" ::"l"(element), "f"(x) : "memory");
  }

  // `column` is even.
  INLINE void put_pair(u32 token, u32 column, float low, float high) const {
    if (SINK == OPERAND) *reinterpret_cast<u32*>(data + operand_offset(token, column, stride, block)) = operand_pair(low, high);
    else put(token, column, low), put(token, column + 1, high);
  }
};
