// The gated mean of residual streams. The grid is tokens by runs of columns. Shape: STREAMS.
#include "activation.cuh"
#include "sink.cuh"

extern "C" __global__ void blend(const Sink sink, const float* streams, const float* gates, u32 stride, u32 width) {
  let_next_kernel_start();
  await_input();
  const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  const u64 first = u64(blockIdx.x) * stride + column;
  float2 pairs[STREAMS];
  UNROLL for (u32 i = 0; i < STREAMS; i++) pairs[i] = {__ldcg(streams + first + i * width), __ldcg(gates + first + i * width)};
  float sum = 0.f;
  UNROLL for (float2 pair : pairs) sum += damped(pair.x, pair.y);
  sink.put(blockIdx.x, column, sum * (1.f / STREAMS));
}
