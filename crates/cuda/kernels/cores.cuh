// Products with rows of any multiple of 8 halves, which panels would pad to 64.
//
// Such rows are stored as cores of 8 rows by 8 halves, one after another for each group of 8 rows.
#pragma once
#include "tensor.cuh"

constexpr u32 CORE_BYTES = 128;

// Rows in shared memory, whose groups are `stride` bytes apart.
struct Cores {
  u32 address, stride;

  INLINE Cores from(u32 row, u32 column) const {
    return {address + row / 8 * stride + column / 8 * CORE_BYTES, stride};
  }
};

// Both go between a `GroupUnit`'s `begin` and `finish`:
// `multiply_cores` multiplies 16 columns of the unit's rows of `a` by those of each row of `b`, and
// adds that to the sums if ADDS. `multiply_cores_transposed` adds the products of `a` with the first
// 16 rows of `b`, for each of its columns.
#if CAPABILITY == 90

// The strides are between cores along the sum, and across it.
INLINE u64 describe_cores(u32 address, u32 along, u32 across) {
  return u64(across / 16) << 32 | (along / 16 << 16) + address % (1 << 18) / 16;
}

template <bool ADDS, int GROUPS> INLINE void multiply_cores(float (&sums)[GROUPS][4], Cores a, Cores b) {
  const u64 left = describe_cores(a.address, CORE_BYTES, a.stride);
  const u64 right = describe_cores(b.address, CORE_BYTES, b.stride);
  static_assert(GROUPS == 8 || GROUPS == 16);
  WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int(ADDS)))
  WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int(ADDS)))
}

template <int GROUPS> INLINE void multiply_cores_transposed(float (&sums)[GROUPS][4], const Fragment& a, Cores b) {
  wgmma<true>(sums, a, describe_cores(b.address, b.stride, CORE_BYTES));
}

#else

template <bool ADDS, int GROUPS> INLINE void multiply_cores(float (&sums)[GROUPS][4], Cores a, Cores b) {
  const u32 lane = lane_index(), row = lane % 8 * 16;
  Fragment left, right;
  load_matrices(left, a.from(lane / 8 % 2 * 8, lane / 16 * 8).address + row);
  UNROLL for (int group = 0; group < GROUPS; group += 2) {
    load_matrices(right, b.from((group + lane / 16) * 8, lane / 8 % 2 * 8).address + row);
    UNROLL for (int i = 0; i < 8 && !ADDS; i++) sums[group + i / 4][i % 4] = 0.f;
    mma(sums[group], left, right[0], right[1]);
    mma(sums[group + 1], left, right[2], right[3]);
  }
}

template <int GROUPS> INLINE void multiply_cores_transposed(float (&sums)[GROUPS][4], const Fragment& a, Cores b) {
  const u32 lane = lane_index();
  UNROLL for (int group = 0; group < GROUPS; group += 2) {
    Fragment right;
    const u32 column = min(group + lane / 16, GROUPS - 1) * 8;
    load_matrices<true>(right, b.from(lane / 8 % 2 * 8, column).address + lane % 8 * 16);
    mma(sums[group], a, right[0], right[1]);
    if (group + 1 < GROUPS) mma(sums[group + 1], a, right[2], right[3]);
  }
}

#endif
