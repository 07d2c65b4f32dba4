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

#define NAMES_8 "%0,%1,%2,%3"
#define NAMES_16 NAMES_8 ",%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_96 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_128 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 1)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 2)
#define SUMS_48(i) SUMS_32(i), SUMS_16(i + 4)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 4)
#define SUMS_96(i) SUMS_64(i), SUMS_32(i + 8)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 8)
#define WGMMA(N, operands, ...)                                                                       \
  if constexpr (GROUPS == N / 8)                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" NAMES_##N "}, " operands ";" \
                 : SUMS_##N(0) : __VA_ARGS__);
#define FROM_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(TRANSPOSED))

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
    issue<false>(sums, a, describe(panel, stride) + column / 8);
  }

  // Rows that outlive a product must come this way, because ptxas 13.0
  // reuses the registers of a fragment that was loaded outside the loop that multiplies it.
  template <int GROUPS>
  static INLINE void multiply(float (&sums)[GROUPS][4], SharedRows rows, u32 panel, u32 stride, u32 column) {
    const u64 a = describe(rows.panel, rows.stride) + column / 8, b = describe(panel, stride) + column / 8;
    static_assert(GROUPS == 2 || GROUPS == 4 || GROUPS == 8);
    WGMMA(16, "%8, %9, 1, 1, 1, 0, 0", "l"(a), "l"(b))
    WGMMA(32, "%16, %17, 1, 1, 1, 0, 0", "l"(a), "l"(b))
    WGMMA(64, "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b))
  }

  static INLINE void multiply_transposed(float (&sums)[8][4], const Fragment& a, u32 panel, u32 stride) {
    issue<true>(sums, a, describe(panel, stride));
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

  template <bool TRANSPOSED, int GROUPS>
  static INLINE void issue(float (&sums)[GROUPS][4], const Fragment& a, u64 descriptor) {
    WGMMA(8, "{%4,%5,%6,%7}, %8, 1, 1, 1, %9", FROM_REGISTERS)
    WGMMA(16, "{%8,%9,%10,%11}, %12, 1, 1, 1, %13", FROM_REGISTERS)
    WGMMA(32, "{%16,%17,%18,%19}, %20, 1, 1, 1, %21", FROM_REGISTERS)
    WGMMA(48, "{%24,%25,%26,%27}, %28, 1, 1, 1, %29", FROM_REGISTERS)
    WGMMA(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37", FROM_REGISTERS)
    WGMMA(96, "{%48,%49,%50,%51}, %52, 1, 1, 1, %53", FROM_REGISTERS)
    WGMMA(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69", FROM_REGISTERS)
  }
};

#else

using GroupUnit = WarpUnit;

#endif
