// wgmma, Hopper's warpgroup product, on operands in boxes of 64 x 64 that follow each other.
// hopper.h describes the boxes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/hopper.h"

namespace halfops::gpu {

inline constexpr int kWgmmaK = 16;

// Describes an operand from `k` on. It is K-major if k runs along the rows of its boxes, and
// MN-major if k runs down them.
template <bool kKMajor>
HALFOPS_DEVICE uint64_t MatrixDescriptor(uint32_t boxes, int k) {
  constexpr uint64_t kSwizzled = uint64_t{1} << 62;
  constexpr uint64_t kToNextRows = uint64_t{kBoxAlignment / 16} << 32;
  constexpr uint32_t kToNextBox = kBoxWidth * kBoxRowBytes / 16 << 16;
  const uint32_t skipped = k * (kKMajor ? 2 : kBoxRowBytes) / 16;
  return kSwizzled | kToNextRows | ((kToNextBox | (boxes & 0x3ffff) / 16) + skipped);
}

// A thread's share of a warpgroup's 64 x 256 values. Warp w has the rows from 16 w on, and each
// four floats are the accumulator of MultiplyAdd for the next 8 columns.
using Accumulator = float[32][4];
using HalfAccumulator = float[16][4];  // The same for 64 x 128 values.

#define HALFOPS_REGISTERS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define HALFOPS_REGISTERS_32 HALFOPS_REGISTERS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define HALFOPS_REGISTERS_48 HALFOPS_REGISTERS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define HALFOPS_REGISTERS_64 HALFOPS_REGISTERS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define HALFOPS_REGISTERS_80 HALFOPS_REGISTERS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define HALFOPS_REGISTERS_96 HALFOPS_REGISTERS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define HALFOPS_REGISTERS_112 HALFOPS_REGISTERS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define HALFOPS_REGISTERS_128 HALFOPS_REGISTERS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define HALFOPS_REGISTERS_160 \
  HALFOPS_REGISTERS_128       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define HALFOPS_REGISTERS_192 \
  HALFOPS_REGISTERS_160       \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define HALFOPS_REGISTERS_224                                                                \
  HALFOPS_REGISTERS_192                                                                      \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111"
#define HALFOPS_REGISTERS_256                                                              \
  HALFOPS_REGISTERS_224                                                                    \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"
#define HALFOPS_4(i) \
  "+f"(d[(i) / 4][0]), "+f"(d[(i) / 4][1]), "+f"(d[(i) / 4][2]), "+f"(d[(i) / 4][3])
#define HALFOPS_16(i) HALFOPS_4(i), HALFOPS_4((i) + 4), HALFOPS_4((i) + 8), HALFOPS_4((i) + 12)
#define HALFOPS_64(i) \
  HALFOPS_16(i), HALFOPS_16((i) + 16), HALFOPS_16((i) + 32), HALFOPS_16((i) + 48)
#define HALFOPS_WGMMA_OF(Type, name, columns)                                    \
  if constexpr (std::is_same_v<T, Type> && kN == (columns))                      \
  asm volatile(                                                                  \
      "{.reg .pred adds; setp.ne.b32 adds, %130, 0;"                             \
      " wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." name "." name     \
      " {" HALFOPS_REGISTERS_##columns "}, %128, %129, adds, 1, 1, %131, %132;}" \
      : HALFOPS_64(0), HALFOPS_64(64)                                            \
      : "l"(a), "l"(b), "r"(int{adds}), "n"(int{!kAIsKMajor}), "n"(int{!kBIsKMajor}))
#define HALFOPS_WGMMA(columns)            \
  HALFOPS_WGMMA_OF(Half, "f16", columns); \
  HALFOPS_WGMMA_OF(BFloat16, "bf16", columns)

// Starts to add a[64 x 16] b'[16 x kN] to the first columns of `d`, or to replace them.
// A group of these lies between WgmmaFence and WgmmaCommit.
template <typename T, int kN, bool kAIsKMajor, bool kBIsKMajor>
HALFOPS_DEVICE void Wgmma(uint64_t a, uint64_t b, bool adds, Accumulator& d) {
  static_assert(kN % 32 == 0 && kN <= 256);
  HALFOPS_WGMMA(32);
  HALFOPS_WGMMA(64);
  HALFOPS_WGMMA(96);
  HALFOPS_WGMMA(128);
  HALFOPS_WGMMA(160);
  HALFOPS_WGMMA(192);
  HALFOPS_WGMMA(224);
  HALFOPS_WGMMA(256);
}

#define HALFOPS_HALF_WGMMA_OF(Type, name, columns)                           \
  if constexpr (std::is_same_v<T, Type> && kN == (columns))                  \
  asm volatile(                                                              \
      "{.reg .pred adds; setp.ne.b32 adds, %66, 0;"                          \
      " wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." name "." name \
      " {" HALFOPS_REGISTERS_##columns "}, %64, %65, adds, 1, 1, %67, %68;}" \
      : HALFOPS_64(0)                                                        \
      : "l"(a), "l"(b), "r"(int{adds}), "n"(int{!kAIsKMajor}), "n"(int{!kBIsKMajor}))
#define HALFOPS_HALF_WGMMA(columns)            \
  HALFOPS_HALF_WGMMA_OF(Half, "f16", columns); \
  HALFOPS_HALF_WGMMA_OF(BFloat16, "bf16", columns)

template <typename T, int kN, bool kAIsKMajor, bool kBIsKMajor>
HALFOPS_DEVICE void Wgmma(uint64_t a, uint64_t b, bool adds, HalfAccumulator& d) {
  static_assert(kN % 16 == 0 && kN <= 128);
  HALFOPS_HALF_WGMMA(16);
  HALFOPS_HALF_WGMMA(32);
  HALFOPS_HALF_WGMMA(48);
  HALFOPS_HALF_WGMMA(64);
  HALFOPS_HALF_WGMMA(80);
  HALFOPS_HALF_WGMMA(96);
  HALFOPS_HALF_WGMMA(112);
  HALFOPS_HALF_WGMMA(128);
}

#define HALFOPS_REGISTER_WGMMA_OF(Type, name, columns)                                      \
  if constexpr (std::is_same_v<T, Type> && kN == (columns))                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." name "." name        \
               " {" HALFOPS_REGISTERS_##columns "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;" \
               : HALFOPS_64(0)                                                              \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b))
#define HALFOPS_REGISTER_WGMMA(columns)            \
  HALFOPS_REGISTER_WGMMA_OF(Half, "f16", columns); \
  HALFOPS_REGISTER_WGMMA_OF(BFloat16, "bf16", columns)

// Here each warp has its 16 rows of `a` in registers, as MultiplyAdd takes them, and `b` is
// K-major. It always adds.
template <typename T, int kN>
HALFOPS_DEVICE void Wgmma(const Chunk& a, uint64_t b, HalfAccumulator& d) {
  static_assert(kN == 16 || (kN % 32 == 0 && kN <= 128));
  HALFOPS_REGISTER_WGMMA(16);
  HALFOPS_REGISTER_WGMMA(32);
  HALFOPS_REGISTER_WGMMA(64);
  HALFOPS_REGISTER_WGMMA(96);
  HALFOPS_REGISTER_WGMMA(128);
}

// Makes the compiler finish its own writes to an accumulator here. Were it to move one among the
// wgmma instructions, ptxas would serialise them.
HALFOPS_DEVICE void PinRegisters(Accumulator& d) {
  asm volatile("" : HALFOPS_64(0), HALFOPS_64(64)::"memory");
}
HALFOPS_DEVICE void PinRegisters(HalfAccumulator& d) { asm volatile("" : HALFOPS_64(0)::"memory"); }
HALFOPS_DEVICE void PinRegisters(Chunk& a) {
  asm volatile("" : "+r"(a.word[0]), "+r"(a.word[1]), "+r"(a.word[2]), "+r"(a.word[3])::"memory");
}
HALFOPS_DEVICE void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HALFOPS_DEVICE void WgmmaCommit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits for all but the last kPending groups. Accumulators that are read afterwards must be passed.
template <int kPending>
HALFOPS_DEVICE void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}
template <int kPending>
HALFOPS_DEVICE void WgmmaWait(Accumulator& d) {
  asm volatile("wgmma.wait_group.sync.aligned %128;"
               : HALFOPS_64(0), HALFOPS_64(64)
               : "n"(kPending)
               : "memory");
}
template <int kPending>
HALFOPS_DEVICE void WgmmaWait(HalfAccumulator (&both)[2]) {
  HalfAccumulator& d = both[0];
  asm volatile("wgmma.wait_group.sync.aligned %64;" : HALFOPS_64(0) : "n"(kPending) : "memory");
  PinRegisters(both[1]);
}

}  // namespace halfops::gpu
