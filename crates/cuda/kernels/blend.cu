// The gated mean of residual streams. The grid is tokens by runs of columns. Shape: STREAMS.
#include "activation.cuh"
#include "sink.cuh"
#include "source.cuh"

extern "C" __global__ void blend(const Sink sink, const Source streams, const float* gates, u32 width) {
  let_next_kernel_start();
  await_input();
  const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  gates += u64(blockIdx.x) * streams.stride;
  float2 pairs[STREAMS];
  UNROLL for (u32 i = 0; i < STREAMS; i++)
    pairs[i] = {streams.get(blockIdx.x, i * width + column), __ldcg(gates + i * width + column)};
  float sum = 0.f;
  UNROLL for (float2 pair : pairs) sum += damped(pair.x, pair.y);
  sink.put(blockIdx.x, column, sum * (1.f / STREAMS));
}
