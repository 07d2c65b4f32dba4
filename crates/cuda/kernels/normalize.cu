// Makes an operand of a value, one block a token. Shape: COLUMNS, WARPS.
#include "norm.cuh"

extern "C" __global__ void __launch_bounds__(WARPS * 32) normalize(const FloatInput input, u8* operand, u32 block) {
  let_next_kernel_start();
  const Normalizer<COLUMNS, WARPS> normalizer{input};
  await_input();
  normalizer.convert(normalizer.read(blockIdx.x), [&](u32 column, uint4 halves) {
    *reinterpret_cast<uint4*>(operand + operand_offset(blockIdx.x, column, COLUMNS, block)) = halves;
  });
}
