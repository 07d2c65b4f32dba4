// Scales, shifts and clamps each element, one block a token.
#include "sink.cuh"

extern "C" __global__ void adjust(const Sink sink, const float* input, const float4* settings, u32 width) {
  let_next_kernel_start();
  await_input();
  for (u32 column = threadIdx.x; column < width; column += blockDim.x) {
    const auto [scale, shift, low, high] = settings[column];
    const float x = fmaf(__ldcg(input + u64(blockIdx.x) * sink.stride + column), scale, shift);
    // Comparisons let a NaN through, where a minimum would swallow it.
    sink.put(blockIdx.x, column, x < low ? low : x > high ? high : x);
  }
}
