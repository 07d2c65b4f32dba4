// A gated activation on its own, for gate and up weights that cannot share tiles. Shape: GATE.
#include "activation.cuh"
#include "value.cuh"

extern "C" __global__ void gate(const Sink sink, const float* rows, u32 stride, u32 width) {
  let_next_kernel_start();
  await_input();
  const float* row = rows + u64(blockIdx.x) * stride;
  for (u32 column = threadIdx.x; column < width; column += blockDim.x)
    sink.put(blockIdx.x, column, GATE::apply(__ldcg(row + column), __ldcg(row + width + column)));
}
