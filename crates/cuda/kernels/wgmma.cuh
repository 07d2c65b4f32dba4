// Hopper's product of 64 rows and 16 columns, in widths N from 8 to 256. Inline assembly
// numbers its operands, so the widths have to be spelled out.
#pragma once
#include "common.cuh"

// Every sum of a lane but its first.
#define SUMS_8(F) F(1) F(2) F(3)
#define SUMS_16(F) SUMS_8(F) F(4) F(5) F(6) F(7)
#define SUMS_24(F) SUMS_16(F) F(8) F(9) F(10) F(11)
#define SUMS_32(F) SUMS_24(F) F(12) F(13) F(14) F(15)
#define SUMS_40(F) SUMS_32(F) F(16) F(17) F(18) F(19)
#define SUMS_48(F) SUMS_40(F) F(20) F(21) F(22) F(23)
#define SUMS_56(F) SUMS_48(F) F(24) F(25) F(26) F(27)
#define SUMS_64(F) SUMS_56(F) F(28) F(29) F(30) F(31)
#define SUMS_72(F) SUMS_64(F) F(32) F(33) F(34) F(35)
#define SUMS_80(F) SUMS_72(F) F(36) F(37) F(38) F(39)
#define SUMS_88(F) SUMS_80(F) F(40) F(41) F(42) F(43)
#define SUMS_96(F) SUMS_88(F) F(44) F(45) F(46) F(47)
#define SUMS_104(F) SUMS_96(F) F(48) F(49) F(50) F(51)
#define SUMS_112(F) SUMS_104(F) F(52) F(53) F(54) F(55)
#define SUMS_120(F) SUMS_112(F) F(56) F(57) F(58) F(59)
#define SUMS_128(F) SUMS_120(F) F(60) F(61) F(62) F(63)
#define SUMS_144(F) SUMS_128(F) F(64) F(65) F(66) F(67) F(68) F(69) F(70) F(71)
#define SUMS_160(F) SUMS_144(F) F(72) F(73) F(74) F(75) F(76) F(77) F(78) F(79)
#define SUMS_176(F) SUMS_160(F) F(80) F(81) F(82) F(83) F(84) F(85) F(86) F(87)
#define SUMS_192(F) SUMS_176(F) F(88) F(89) F(90) F(91) F(92) F(93) F(94) F(95)
#define SUMS_208(F) SUMS_192(F) F(96) F(97) F(98) F(99) F(100) F(101) F(102) F(103)
#define SUMS_224(F) SUMS_208(F) F(104) F(105) F(106) F(107) F(108) F(109) F(110) F(111)
#define SUMS_240(F) SUMS_224(F) F(112) F(113) F(114) F(115) F(116) F(117) F(118) F(119)
#define SUMS_256(F) SUMS_240(F) F(120) F(121) F(122) F(123) F(124) F(125) F(126) F(127)
#define SUM_NAME(i) ", %" #i
#define SUM_OPERAND(i) , "+f"(sums[i / 4][i % 4])
#define WGMMA(N, operands, ...)                                                                                  \
  if constexpr (8 * GROUPS == N)                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {%0" SUMS_##N(SUM_NAME) "}, " operands ";" \
                 : "+f"(sums[0][0]) SUMS_##N(SUM_OPERAND) : __VA_ARGS__);

// `b` describes a panel.
template <bool TRANSPOSED, int GROUPS> INLINE void wgmma(float (&sums)[GROUPS][4], const u32 (&a)[4], u64 b) {
  static_assert(GROUPS <= 16 || GROUPS % 4 == 0);
#define WIDTH(N, A0, A1, A2, A3, B, T)                                         \
  WGMMA(N, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", 1, 1, 1, %" #T, \
        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSED)))
  WIDTH(8, 4, 5, 6, 7, 8, 9) WIDTH(16, 8, 9, 10, 11, 12, 13)
  WIDTH(24, 12, 13, 14, 15, 16, 17) WIDTH(32, 16, 17, 18, 19, 20, 21)
  WIDTH(40, 20, 21, 22, 23, 24, 25) WIDTH(48, 24, 25, 26, 27, 28, 29)
  WIDTH(56, 28, 29, 30, 31, 32, 33) WIDTH(64, 32, 33, 34, 35, 36, 37)
  WIDTH(72, 36, 37, 38, 39, 40, 41) WIDTH(80, 40, 41, 42, 43, 44, 45)
  WIDTH(88, 44, 45, 46, 47, 48, 49) WIDTH(96, 48, 49, 50, 51, 52, 53)
  WIDTH(104, 52, 53, 54, 55, 56, 57) WIDTH(112, 56, 57, 58, 59, 60, 61)
  WIDTH(120, 60, 61, 62, 63, 64, 65) WIDTH(128, 64, 65, 66, 67, 68, 69)
  WIDTH(160, 80, 81, 82, 83, 84, 85) WIDTH(192, 96, 97, 98, 99, 100, 101)
  WIDTH(224, 112, 113, 114, 115, 116, 117) WIDTH(256, 128, 129, 130, 131, 132, 133)
#undef WIDTH
}

// `a` does too.
template <int GROUPS> INLINE void wgmma(float (&sums)[GROUPS][4], u64 a, u64 b) {
  static_assert(GROUPS == 2 || GROUPS == 4 || GROUPS == 8);
  WGMMA(16, "%8, %9, 1, 1, 1, 0, 0", "l"(a), "l"(b))
  WGMMA(32, "%16, %17, 1, 1, 1, 0, 0", "l"(a), "l"(b))
  WGMMA(64, "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b))
}
