// A value that a kernel reads in either form. Shape: FROM_OPERAND.
#pragma once
#include "value.cuh"

struct Source {
  const u8* data;
  u32 stride, block;

  INLINE float get(u32 token, u32 column) const {
    return FROM_OPERAND ? widened(__ldcg(at<u16>(token, column))) : __ldcg(at<float>(token, column));
  }

  // `column` is even.
  INLINE float2 get_pair(u32 token, u32 column) const {
    if (!FROM_OPERAND) return __ldcg(at<float2>(token, column));
    const u32 pair = __ldcg(at<u32>(token, column));
    return {widened(pair), widened(pair >> 16)};
  }

 private:
  static INLINE float widened(u16 half) { return to_float(half) * (1.f / OPERAND_SCALE); }

  template <class T> INLINE const T* at(u32 token, u32 column) const {
    const u64 offset = FROM_OPERAND ? operand_offset(token, column, stride, block)
                                    : (u64(token) * stride + column) * sizeof(float);
    return reinterpret_cast<const T*>(data + offset);
  }
};
