// A run of floats, held in the registers of a block. Shape: RUN, WARPS.
#pragma once
#include "sink.cuh"

struct Run {
  // A thread has WIDTH neighbouring elements for each turn. Those past the end are zero.
  static constexpr u32 WIDTH = RUN % 4 == 0 ? 4 : 1, TURNS = divide_up(RUN, 32 * WARPS * WIDTH), COUNT = TURNS * WIDTH;
  float x[COUNT] = {};

  static INLINE u32 element(u32 i) { return (i / WIDTH * WARPS * 32 + threadIdx.x) * WIDTH + i % WIDTH; }

  static INLINE Run load(const float* from) {
    Run run;
    UNROLL for (u32 i = 0; i < COUNT; i += WIDTH) {
      if (element(i) >= RUN) continue;
      if constexpr (WIDTH == 1) {
        run.x[i] = __ldcg(from + element(i));
      } else {
        const float4 four = __ldcg(reinterpret_cast<const float4*>(from + element(i)));
        run.x[i] = four.x, run.x[i + 1] = four.y, run.x[i + 2] = four.z, run.x[i + 3] = four.w;
      }
    }
    return run;
  }

  INLINE void store(float* to) const {
    UNROLL for (u32 i = 0; i < COUNT; i += WIDTH) {
      if (element(i) >= RUN) continue;
      if constexpr (WIDTH == 1) to[element(i)] = x[i];
      else *reinterpret_cast<float4*>(to + element(i)) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    }
  }

  INLINE void store(const Sink& sink, u32 token, u32 first_column) const {
    if constexpr (SINK == STORE)
      return store(reinterpret_cast<float*>(sink.data) + u64(token) * sink.stride + first_column);
    UNROLL for (u32 i = 0; i < COUNT; i += WIDTH) {
      const u32 column = first_column + element(i);
      if (element(i) >= RUN) continue;
      if constexpr (WIDTH == 1) sink.put(token, column, x[i]);
      else *reinterpret_cast<uint2*>(sink.data + operand_offset(token, column, sink.stride, sink.block)) =
          {operand_pair(x[i], x[i + 1]), operand_pair(x[i + 2], x[i + 3])};
    }
  }

  // The run whose elements are `make(i)`.
  template <class Make> static INLINE Run of(Make make) {
    Run run;
    UNROLL for (u32 i = 0; i < COUNT; i++) run.x[i] = element(i) < RUN ? make(i) : 0.f;
    return run;
  }

  // This thread's share of the product.
  INLINE float dot(const Run& other) const {
    float sum = 0.f;
    UNROLL for (u32 i = 0; i < COUNT; i++) sum = fmaf(x[i], other.x[i], sum);
    return sum;
  }
};

// Replaces each of `sums` with its total over the block.
template <u32 COUNT> INLINE void sum_over_block(float (&sums)[COUNT]) {
  __shared__ float partials[COUNT][WARPS];
  UNROLL for (float& sum : sums) sum = warp_reduce(sum, Sum{});
  __syncthreads();
  UNROLL for (u32 i = 0; i < COUNT; i++) partials[i][threadIdx.x / 32] = sums[i];
  __syncthreads();
  UNROLL for (u32 i = 0; i < COUNT; i++) {
    sums[i] = 0.f;
    UNROLL for (float partial : partials[i]) sums[i] += partial;
  }
}
