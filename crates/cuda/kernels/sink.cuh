// Where a kernel's results go. Shape: SINK.
#pragma once
#include "value.cuh"

enum SinkMode { STORE, ADD, OPERAND };

struct Sink {
  u8* data;
  u32 stride, tokens, block, unused;

  INLINE u8* address(u32 token, u32 column) const {
    if (SINK == OPERAND) return data + operand_offset(token, column, stride, block);
    return data + (u64(token) * stride + column) * sizeof(float);
  }

  // From an element to that of the eighth token on, within a block.
  INLINE u32 group_bytes() const { return SINK == OPERAND ? PANEL_GROUP_BYTES : 8 * stride * sizeof(float); }

  // Without a branch, so that the work on many elements can overlap.
  static INLINE void put_if(bool wanted, u8* element, float x) {
#define PUT(how, value) asm volatile("{.reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted " how " [%1], %2;}" \
                                     ::"r"(u32(wanted)), "l"(element), value : "memory")
    if (SINK == OPERAND) PUT("st.global.b16", "h"(u16(operand_pair(x, 0.f))));
    else if (SINK == STORE) PUT("st.global.f32", "f"(x));
    // Each element has one writer, so this has no order to depend on. It only saves the round trip.
    else PUT("red.global.add.f32", "f"(x));
#undef PUT
  }

  INLINE void put(u32 token, u32 column, float x) const { put_if(true, address(token, column), x); }

  // `column` is even.
  INLINE void put_pair(u32 token, u32 column, float low, float high) const {
    if (SINK == OPERAND) *reinterpret_cast<u32*>(address(token, column)) = operand_pair(low, high);
    else put(token, column, low), put(token, column + 1, high);
  }
};
