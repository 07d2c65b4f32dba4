// Reads each token's row of a table, one block a token.
#include "sink.cuh"
#include "step.cuh"
#include "table.cuh"

// `stand_ins` is null for a table that they do not replace.
extern "C" __global__ void
embed(const Sink sink, const Place* places, const Rows table, const float* stand_ins, u32 stand_in_width,
      float scale) {
  let_next_kernel_start();
  const Place place = places[blockIdx.x];
  auto put = [&](u32 column, float x) { sink.put(blockIdx.x, column, x); };
  // A drafter's table may lack the model's padding rows.
  if (!stand_ins || place.stand_in == NONE)
    return table.for_each_element(min(place.token, table.last_row), scale, put);
  for (u32 column = threadIdx.x; column < table.width; column += blockDim.x)
    put(column, stand_ins[u64(place.stand_in) * stand_in_width + column]);
}
