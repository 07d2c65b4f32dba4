// Joins runs of patches into tokens, one block a token. Shape: PATCHES, AVERAGES.
#include "sink.cuh"
#include "source.cuh"

extern "C" __global__ void pool(const Sink sink, const Source input, u32 width) {
  let_next_kernel_start();
  await_input();
  for (u32 column = threadIdx.x; column < width; column += blockDim.x) {
    float sum = 0.f;
    for (u32 patch = 0; patch < PATCHES; patch++) {
      const float x = input.get(blockIdx.x * PATCHES + patch, column);
      if (AVERAGES) sum += x;
      else sink.put(blockIdx.x, patch * width + column, x);
    }
    if (AVERAGES) sink.put(blockIdx.x, column, sum * (1.f / PATCHES));
  }
}
