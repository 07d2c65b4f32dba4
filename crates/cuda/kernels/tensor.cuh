// The tensor cores: 16 rows of halves in a warp's registers, times a panel in shared memory.
//
// A lane with `row = lane / 4` and `pair = lane % 4` holds, of a 16 x 16 fragment, columns
// `2 * pair` and the next for rows `row` (word 0) and `row + 8` (word 1), and the same 8 columns
// further on (words 2 and 3). Of each 16 x 8 sums it holds those two columns of those two rows.
//
// A panel has rows of 64 halves, in groups of 8 rows that lie `stride` bytes apart. Within a
// group, 16-byte chunks are swizzled so that reading a column meets no bank conflict.
#pragma once
#include "common.cuh"

using Fragment = u32[4];

constexpr u32 PANEL_COLUMNS = 64, PANEL_ROW_BYTES = 128, PANEL_GROUP_BYTES = 1024;

// Where a half lies within its group of rows.
INLINE u32 swizzled(u32 row, u32 column) {
  return row % 8 * PANEL_ROW_BYTES + ((column % PANEL_COLUMNS * 2) ^ (row % 8 * 16));
}

// The same within several panels side by side, whose groups of rows are `stride` bytes apart.
INLINE u32 panel_offset_in(u32 stride, u32 row, u32 column) {
  return row / 8 * stride + column / PANEL_COLUMNS * PANEL_GROUP_BYTES + swizzled(row, column);
}

// Four 8 x 8 matrices, each from the row addresses that 8 lanes give.
template <bool TRANSPOSED = false> INLINE void load_matrices(Fragment& m, u32 address) {
#define LDMATRIX(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                                   : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory")
  if constexpr (TRANSPOSED) LDMATRIX(".trans");
  else LDMATRIX("");
}

INLINE void mma(float (&sums)[4], const Fragment& a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A unit's rows, 16 for each of its warps, while they are still in a panel.
struct SharedRows {
  u32 panel, stride;
};

// One warp on its own. Products go between `begin` and `finish`.
struct WarpUnit {
  static constexpr u32 SIZE = 1;

  static INLINE void begin() {}
  template <class... Sums> static INLINE void finish(Sums&...) {}

  // Adds the products of `a` with the 16 columns from `column` on, for each of the panel's rows.
  template <int GROUPS>
  static INLINE void multiply(float (&sums)[GROUPS][4], const Fragment& a, u32 panel, u32 stride, u32 column) {
    const u32 lane = lane_index(), second = GROUPS > 1 ? lane / 16 * stride : 0;
    UNROLL for (int group = 0; group < GROUPS; group += 2) {
      Fragment b;
      load_matrices(b, panel + group * stride + second + swizzled(lane, column + lane / 8 % 2 * 8));
      mma(sums[group], a, b[0], b[1]);
      if constexpr (GROUPS > 1) mma(sums[group + 1], a, b[2], b[3]);
    }
  }

  template <int GROUPS>
  static INLINE void multiply(float (&sums)[GROUPS][4], SharedRows rows, u32 panel, u32 stride, u32 column) {
    const u32 lane = lane_index();
    Fragment a;
    load_matrices(a, rows.panel + lane / 8 % 2 * rows.stride + swizzled(lane, column + lane / 16 * 8));
    multiply(sums, a, panel, stride, column);
  }

  // Adds the products of `a` with the panel's first 16 rows, for each of its columns.
  static INLINE void multiply_transposed(float (&sums)[8][4], const Fragment& a, u32 panel, u32 stride) {
    const u32 lane = lane_index();
    UNROLL for (int group = 0; group < 8; group += 2) {
      Fragment b;
      load_matrices<true>(b, panel + lane / 8 % 2 * stride + swizzled(lane, (group + lane / 16) * 8));
      mma(sums[group], a, b[0], b[1]);
      mma(sums[group + 1], a, b[2], b[3]);
    }
  }
};

#if CAPABILITY == 90

#include "wgmma.cuh"

// Four neighbouring warps that share each read of a panel. The bits are those of `WarpUnit`.
struct GroupUnit {
  static constexpr u32 SIZE = 4;

  static INLINE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

  template <class... Sums> static INLINE void finish(Sums&... sums) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    (pin(sums), ...);
  }

  template <int GROUPS>
  static INLINE void multiply(float (&sums)[GROUPS][4], const Fragment& a, u32 panel, u32 stride, u32 column) {
    wgmma<false>(sums, a, describe(panel, stride) + column / 8);
  }

  // Rows that outlive a product must come this way, because ptxas 13.0
  // reuses the registers of a fragment that was loaded outside the loop that multiplies it.
  template <int GROUPS>
  static INLINE void multiply(float (&sums)[GROUPS][4], SharedRows rows, u32 panel, u32 stride, u32 column) {
    wgmma(sums, describe(rows.panel, rows.stride) + column / 8, describe(panel, stride) + column / 8);
  }

  static INLINE void multiply_transposed(float (&sums)[8][4], const Fragment& a, u32 panel, u32 stride) {
    wgmma<true>(sums, a, describe(panel, stride));
  }

 private:
  // Keeps the compiler from reading sums before the wait.
  static INLINE void pin(float& sum) { asm volatile("" : "+f"(sum)); }
  template <class T, int N> static INLINE void pin(T (&sums)[N]) {
    UNROLL for (T& sum : sums) pin(sum);
  }

  static INLINE u64 describe(u32 panel, u32 stride) {
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
    return SWIZZLE_128_BYTES | u64(stride / 16) << 32 | panel % (1 << 18) / 16;
  }
};

#else

using GroupUnit = WarpUnit;

#endif
