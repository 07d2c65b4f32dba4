// Sends the host each token with those before it, in one block.
#include "errand.cuh"
#include "trail.cuh"

// The request is the number of tokens and then, for each, itself and MEMORY earlier ones. An idle
// place has NONE.
extern "C" __global__ void __launch_bounds__(1024)
ngrams_ask(const Desk desk, const Trails<u32> trails, const Place* places, u32 tokens, u32 boundary) {
  let_next_kernel_start();
  await_input();
  if (threadIdx.x == 0) desk.request[0] = tokens;
  for (u32 index = threadIdx.x; index < tokens * (MEMORY + 1); index += blockDim.x) {
    const Place* place = places + index / (MEMORY + 1);
    const int back = index % (MEMORY + 1);
    u32& token = desk.request[1 + index];
    if (place->idle()) token = NONE;
    else if (back > place->position) token = boundary;
    else if (earlier_in_row(place, back) == back) token = place[-back].token;
    else token = __ldcg(trails.at(place->slot, place->position - back));
  }
  __syncthreads();
  if (threadIdx.x == 0) desk.ring();
  for (u32 token = threadIdx.x; token < tokens; token += blockDim.x) {
    const Place* place = places + token;
    if (place->idle()) continue;
    for (u32 index = place->leads - min(place->leads, trails.LENGTH); index < place->leads; index++)
      *trails.at(place->slot, place->position + index) = place[index].token;
  }
}
