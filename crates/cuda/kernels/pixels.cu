// Turns the bytes of a patch into levels, one block a patch. A block has a multiple of three
// threads, so each keeps to one colour. Shape: SIDE.
#include "patch.cuh"
#include "sink.cuh"

constexpr u32 LINE_BYTES = 3 * SIDE;

extern "C" __global__ void
pixels(const Sink sink, const Patch* patches, const u8* picture, const float2* scales_and_shifts) {
  let_next_kernel_start();
  const auto [scale, shift] = scales_and_shifts[threadIdx.x % 3];
  const Patch& patch = patches[blockIdx.x];
  const u64 stride = 3ull * patch.picture_width;
  const u8* corner = picture + patch.coordinates.y * SIDE * stride + patch.coordinates.z * LINE_BYTES;
  for (u32 column = threadIdx.x; column < SIDE * LINE_BYTES; column += blockDim.x)
    sink.put(blockIdx.x, column, fmaf(corner[column / LINE_BYTES * stride + column % LINE_BYTES], scale, shift));
}
