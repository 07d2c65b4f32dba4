// Turns the bytes of a patch into levels, one block a patch. A block has three threads for each pixel
// that it takes at once, so each thread keeps to one colour.
#include "sink.cuh"

extern "C" __global__ void pixels(const Sink sink, const u8* bytes, const float2* scales_and_shifts, u32 width) {
  let_next_kernel_start();
  const auto [scale, shift] = scales_and_shifts[threadIdx.x % 3];
  for (u32 column = threadIdx.x; column < width; column += blockDim.x)
    sink.put(blockIdx.x, column, fmaf(bytes[u64(blockIdx.x) * width + column], scale, shift));
}
