// Takes the rows that the host has read. Reads of the bell queue up behind each other, so there are
// only a few blocks.
#include "errand.cuh"
#include "sink.cuh"
#include "step.cuh"

// For each token the reply has `quads` runs of four floats. The last float says whether the others
// could be read.
extern "C" __global__ void __launch_bounds__(1024)
ngrams_take(const Sink sink, const Desk desk, const Place* places, Slot* slots, u32 width, u32 quads) {
  let_next_kernel_start();
  await_input();
  const bool answered = __syncthreads_or(threadIdx.x == 0 && desk.await_reply());
  const u32 threads = gridDim.x * blockDim.x;
  for (u32 index = blockIdx.x * blockDim.x + threadIdx.x; index < sink.tokens * quads; index += threads) {
    const float4 four = answered ? __ldcv(reinterpret_cast<const float4*>(desk.reply) + index) : float4{};
    const float x[] = {four.x, four.y, four.z, four.w};
    const u32 token = index / quads, quad = index % quads;
    UNROLL for (u32 i = 0; i < 4; i++)
      if (4 * quad + i < width) sink.put(token, 4 * quad + i, x[i]);
    if (quad + 1 == quads && four.w == 0.f && !places[token].idle()) slots[places[token].slot].fault = UNREADABLE;
  }
}
