// From a row of floats to an operand, through an optional RMS norm.
#pragma once
#include "value.cuh"

// Rows and weights are padded with zeros to a multiple of 64 columns.
struct FloatInput {
  const float* rows;
  const float* weight;  // Null without a norm.
  float epsilon;
  u32 width;
};

// A block of WARPS warps that converts rows of COLUMNS padded columns. Squares are summed in runs
// of 256 columns and then run by run, so the bits do not depend on the number of warps.
template <u32 COLUMNS, u32 WARPS> struct Normalizer {
  static constexpr u32 RUNS = divide_up(COLUMNS, 256), TURNS = divide_up(RUNS, WARPS);
  struct Eight {
    float x[8];
  };
  const FloatInput& input;
  Eight weights[TURNS];

  // It reads only constants, so it can be made before the input is ready.
  INLINE explicit Normalizer(const FloatInput& input) : input(input) {
    if (input.weight) load(weights, input.weight);
  }

  // Calls `store(column, halves)` for each eight columns of a token. Two calls in a row need a
  // synchronisation between them.
  template <class Store> INLINE void convert(u32 token, Store store) const {
    Eight values[TURNS];
    load(values, input.rows + u64(token) * COLUMNS);
    if (input.weight) normalize(values);
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
      const float* x = values[turn].x;
      if (column(turn) < COLUMNS)
        store(column(turn), uint4{operand_pair(x[0], x[1]), operand_pair(x[2], x[3]), operand_pair(x[4], x[5]), operand_pair(x[6], x[7])});
    }
  }

 private:
  static INLINE u32 column(u32 turn) { return (turn * WARPS * 32 + threadIdx.x) * 8; }

  static INLINE void load(Eight (&values)[TURNS], const float* row) {
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
      const float4* from = reinterpret_cast<const float4*>(row + column(turn));
      float4 a = {}, b = {};
      if (column(turn) < COLUMNS) a = __ldcg(from), b = __ldcg(from + 1);
      values[turn] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }
  }

  INLINE void normalize(Eight (&values)[TURNS]) const {
    __shared__ __align__(16) float squares[TURNS * WARPS];
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
      float sum = 0.f;
      UNROLL for (float x : values[turn].x) sum = fmaf(x, x, sum);
      sum = warp_reduce(sum, Sum{});
      if (lane_index() == 0) squares[turn * WARPS + threadIdx.x / 32] = sum;
    }
    __syncthreads();
    float sum = 0.f;
    UNROLL for (u32 run = 0; run < RUNS; run++) sum += squares[run];
    // Adding `sum - sum` keeps an overflow from passing as a row of zeros.
    const float factor = rsqrtf(__fdividef(sum, input.width) + input.epsilon) + (sum - sum);
    UNROLL for (u32 turn = 0; turn < TURNS; turn++)
      UNROLL for (int i = 0; i < 8; i++) values[turn].x[i] = values[turn].x[i] * factor * weights[turn].x[i];
  }
};
