// Reorders a value's elements, one block a token.
#include "sink.cuh"

extern "C" __global__ void permute(const Sink sink, const float* input, const u32* order, u32 stride, u32 width) {
  let_next_kernel_start();
  await_input();
  for (u32 column = threadIdx.x; column < width; column += blockDim.x)
    sink.put(blockIdx.x, column, __ldcg(input + u64(blockIdx.x) * stride + order[column]));
}
