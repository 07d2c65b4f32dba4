// A part of the vector that the step brings for each token, one block a token.
#include "sink.cuh"
#include "step.cuh"

// `parts` is null in a drafter, which gets no vectors.
extern "C" __global__ void stand_in(const Sink sink, const Place* places, const float* parts, u32 stride, u32 width) {
  let_next_kernel_start();
  const u32 vector = parts ? places[blockIdx.x].stand_in : NONE;
  await_input();
  if (SINK == ADD && vector == NONE) return;
  for (u32 column = threadIdx.x; column < width; column += blockDim.x)
    sink.put(blockIdx.x, column, vector == NONE ? 0.f : parts[u64(vector) * stride + column]);
}
