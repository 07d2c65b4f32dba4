// One pass over each run of a value, for any of three jobs in this order. Blocks take the tokens in
// turn, and the grid's second axis is the runs. Shape: RUNS, CENTERED, BIASED, and for the jobs:
//
// SPREADS: adds a sublayer's result to each run, which is a residual stream.
// WEIGHS: leaves each stream's terms of the logits by which the next result will be spread.
// NORMALIZES: writes the normalized run to the sink.
#include "activation.cuh"
#include "run.cuh"

// For each token and stream, a term from each stream.
using Terms = float[RUNS][RUNS];

struct Spreading {
  const float* result;
  const Terms* terms;
};

struct Weighing {
  const float* weights;
  Terms* terms;
  float epsilon;
  u32 unused;
};

struct Normalizing {
  const float *weight, *bias;
  float epsilon;
  u32 unused;
};

constexpr u32 padded(u32 width) { return divide_up(width, PANEL_COLUMNS) * PANEL_COLUMNS; }

extern "C" __global__ void __launch_bounds__(WARPS * 32)
runs(const Sink sink, float* rows, const Spreading spreading, const Weighing weighing, const Normalizing normalizing) {
  constexpr u32 LOGITS = WEIGHS ? RUNS : 0;
  const u32 first = blockIdx.y * RUN;
  const Run weight = NORMALIZES ? Run::load(normalizing.weight + first) : Run{};
  const Run bias = BIASED ? Run::load(normalizing.bias + first) : Run{};
  Run logit_weights[LOGITS + !LOGITS];
  UNROLL for (u32 to = 0; to < LOGITS; to++) logit_weights[to] = Run::load(weighing.weights + to * RUNS * RUN + first);
  await_input();
  // Any sooner, these blocks would crowd some of the next kernel's onto one processor.
  let_next_kernel_start();

  NO_UNROLL for (u32 token = blockIdx.x; token < sink.tokens; token += gridDim.x) {
    float* own = rows + u64(token) * padded(RUNS * RUN) + first;
    Run run = Run::load(own);
    if constexpr (SPREADS) {
      const Run result = Run::load(spreading.result + u64(token) * padded(RUN));
      float logit = 0.f;
      UNROLL for (const float& term : spreading.terms[token][blockIdx.y]) logit += __ldcg(&term);
      const float share = damped(2.f, logit);
      run = Run::of([&](u32 i) { return fmaf(share, result.x[i], run.x[i]); });
      run.store(own);
    }
    if constexpr (CENTERED) {
      float total[1] = {};
      UNROLL for (float x : run.x) total[0] += x;
      sum_over_block(total);
      run = Run::of([&](u32 i) { return fmaf(total[0], -1.f / RUN, run.x[i]); });
    }
    if constexpr (!WEIGHS && !NORMALIZES) continue;

    float sums[1 + LOGITS] = {run.dot(run)};
    UNROLL for (u32 to = 0; to < LOGITS; to++) sums[1 + to] = run.dot(logit_weights[to]);
    sum_over_block(sums);
    UNROLL for (u32 to = 0; to < LOGITS; to++)
      if (threadIdx.x == 0)
        weighing.terms[token][to][blockIdx.y] = sums[1 + to] * norm_factor(sums[0], RUN, weighing.epsilon);
    if constexpr (NORMALIZES) {
      const float factor = norm_factor(sums[0], RUN, normalizing.epsilon);
      Run::of([&](u32 i) { return fmaf(run.x[i] * factor, weight.x[i], bias.x[i]); }).store(sink, token, first);
    }
  }
}
