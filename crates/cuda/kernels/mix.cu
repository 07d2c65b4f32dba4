// Adds two scaled and perhaps normalized values. The grid is tokens by runs. Shape: RUN, WARPS.
#include "sink.cuh"

constexpr u32 THREADS = 32 * WARPS, TURNS = divide_up(RUN, THREADS);

struct Term {
  const float* input;
  const float* weight;  // Null without a norm.
  float epsilon, scale;
};

struct Terms {
  Term term[2];
};

extern "C" __global__ void __launch_bounds__(THREADS) mix(const Sink sink, const Terms terms) {
  let_next_kernel_start();
  auto element = [](u32 turn) { return turn * THREADS + threadIdx.x; };
  float weights[2][TURNS], values[2][TURNS], sums[TURNS] = {};
  UNROLL for (u32 i = 0; i < 2; i++)
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) weights[i][turn] = terms.term[i].weight && element(turn) < RUN ? terms.term[i].weight[element(turn)] : 1.f;
  await_input();

  __shared__ float squares[2][WARPS];
  UNROLL for (u32 i = 0; i < 2; i++) {
    const float* run = terms.term[i].input + u64(blockIdx.x) * sink.stride + blockIdx.y * RUN;
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) values[i][turn] = element(turn) < RUN ? __ldcg(run + element(turn)) : 0.f;
  }
  UNROLL for (u32 i = 0; i < 2; i++) {
    float sum = 0.f;
    UNROLL for (float x : values[i]) sum = fmaf(x, x, sum);
    squares[i][threadIdx.x / 32] = warp_reduce(sum, Sum{});
  }
  __syncthreads();
  UNROLL for (u32 i = 0; i < 2; i++) {
    float sum = 0.f;
    UNROLL for (float part : squares[i]) sum += part;
    const float factor = terms.term[i].scale * (terms.term[i].weight ? norm_factor(sum, RUN, terms.term[i].epsilon) : 1.f);
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) sums[turn] = fmaf(values[i][turn] * weights[i][turn], factor, sums[turn]);
  }
  UNROLL for (u32 turn = 0; turn < TURNS; turn++)
    if (element(turn) < RUN) sink.put(blockIdx.x, blockIdx.y * RUN + element(turn), sums[turn]);
}
