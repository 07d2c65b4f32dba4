// Adds the weighted rows of a table that stand for each patch's place, one block a patch.
#include "patch.cuh"
#include "sink.cuh"
#include "table.cuh"

extern "C" __global__ void locate(const Sink sink, const Patch* patches, const Rows table) {
  let_next_kernel_start();
  await_input();
  const Patch& patch = patches[blockIdx.x];
  NO_UNROLL for (u32 i = 0; i < 4; i++) {
    table.for_each_element(patch.rows[i], patch.weights[i], [&](u32 column, float x) {
      sink.put(blockIdx.x, column, x);
    });
    // Each row has other threads, and the order of the sum must be fixed.
    __syncthreads();
  }
}
