// Normalizes and gates a prompt's DeltaNet output, one block a token and a warp a head at a time.
#include "delta.cuh"
#include "sink.cuh"

extern "C" __global__ void delta_finish(const Layer layer, const Sink sink, const Chunks chunks) {
  constexpr u32 TURNS = PADDED_VALUE / 32;
  let_next_kernel_start();
  await_input();
  const u32 token = blockIdx.x;
  for (u32 head = warp_index(); head < VALUE_HEADS; head += blockDim.x / 32) {
    float recalled[TURNS], gates[TURNS], squares = 0.f;
    UNROLL for (u32 turn = 0, element = lane_index(); turn < TURNS; turn++, element += 32) {
      // The chunks' queries have length one, which keeps them clear of the smallest halves.
      recalled[turn] = __ldcg(chunks.vector(token, head) + element) * rsqrtf(KEY_WIDTH);
      gates[turn] = layer.read(token, element < VALUE_WIDTH ? GATES_AT + head * VALUE_WIDTH + element : NONE);
      squares = fmaf(recalled[turn], recalled[turn], squares);
    }
    const float factor = norm_factor(warp_reduce(squares, Sum{}), VALUE_WIDTH, layer.epsilon);
    UNROLL for (u32 turn = 0, element = lane_index(); turn < TURNS; turn++, element += 32)
      if (element < VALUE_WIDTH) sink.put(token, head * VALUE_WIDTH + element, gated(gates[turn], recalled[turn] * factor * layer.norm[element]));
  }
}
