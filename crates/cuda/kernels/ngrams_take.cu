// Takes the rows that the host has read, one block a token.
#include "errand.cuh"
#include "sink.cuh"
#include "step.cuh"

// For each token the reply has `words` words: its floats, and last whether they could be read.
extern "C" __global__ void ngrams_take(const Sink sink, const Desk desk, const Place* places, Slot* slots, u32 width, u32 words) {
  let_next_kernel_start();
  const Place place = places[blockIdx.x];
  await_input();
  const bool answered = __syncthreads_or(threadIdx.x == 0 && desk.await_reply());
  const u32* reply = desk.reply + u64(blockIdx.x) * words;
  for (u32 quad = threadIdx.x; quad < words / 4; quad += blockDim.x) {
    const float4 four = answered ? __ldcv(reinterpret_cast<const float4*>(reply) + quad) : float4{};
    const float x[] = {four.x, four.y, four.z, four.w};
    UNROLL for (u32 i = 0; i < 4; i++)
      if (4 * quad + i < width) sink.put(blockIdx.x, 4 * quad + i, x[i]);
    if (4 * quad + 4 == words && four.w == 0.f && !place.idle()) slots[place.slot].fault = UNREADABLE;
  }
}
