// Tensor cores and asynchronous copies, which kernels may use where HALFOPS_HAS_MMA is 1.
#pragma once

#include "gpu/vendor.h"

#ifdef HALFOPS_ROCM
#define HALFOPS_HAS_MMA 0
#else
#define HALFOPS_HAS_MMA 1
#endif

#ifdef __CUDACC__
namespace halfops::gpu {

HALFOPS_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// SharedMemory(), kept in a register. The compiler would otherwise fetch it, slowly, at each use.
HALFOPS_DEVICE char* PinnedSharedMemory() {
  return static_cast<char*>(__cvta_shared_to_generic(Shuffle(SharedAddress(SharedMemory()), 0)));
}

// Hides from the compiler where a pointer leads. It then cannot work the pointer out again at each
// use, and an array of the thread's own stays in local memory and takes no registers.
template <typename T>
HALFOPS_DEVICE T* Opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// Likewise for a number.
HALFOPS_DEVICE uint32_t Opaque(uint32_t x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Loads from global memory that no thread of this kernel writes, also through an opaque pointer.
template <typename T>
HALFOPS_DEVICE T LoadConstant(const T* from) {
  return __ldg(from);
}

// Asks L2 to fetch a run of whole chunks. GPUs before Hopper ignore it.
HALFOPS_DEVICE void Prefetch([[maybe_unused]] const void* from, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// cp.async: starts to copy 8 or 16 aligned bytes from global to shared memory, which AwaitCopies in
// the same thread completes. Only copies of 16 bytes can bypass L1.
template <int kBytes, bool kCached>
HALFOPS_DEVICE void StartCopy(void* to, const void* from) {
  if constexpr (kBytes == 16 && !kCached) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(SharedAddress(to)), "l"(from)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(SharedAddress(to)), "l"(from),
                 "n"(kBytes)
                 : "memory");
  }
}
HALFOPS_DEVICE void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Starts to copy an aligned chunk, or to write zeros without reading `from`. L2 fetches the
// 64, 128 or 256 aligned bytes around it.
template <int kPrefetchedBytes = 128>
HALFOPS_DEVICE void StartCopyOrZero(void* to, const void* from, bool copies) {
  asm volatile(
      "{.reg .pred zeros; setp.eq.b32 zeros, %2, 0;"
      " cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, zeros;}" ::"r"(SharedAddress(to)),
      "l"(from), "r"(int{copies}), "n"(kPrefetchedBytes)
      : "memory");
}
// Closes a group of this thread's copies, and waits for all but the last kPending groups.
HALFOPS_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
HALFOPS_DEVICE void AwaitCommitted() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// One predicated instruction, where the compiler would branch around the address arithmetic.
HALFOPS_DEVICE void StoreSharedIf(bool condition, uint32_t* to, uint32_t x) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.b32 [%1], %2;}" ::"r"(int{condition}),
      "r"(SharedAddress(to)), "r"(x));
}
HALFOPS_DEVICE void StoreSharedIf(bool condition, uint16_t* to, uint16_t x) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.b16 [%1], %2;}" ::"r"(int{condition}),
      "r"(SharedAddress(to)), "h"(x));
}

// ldmatrix: loads four 8 x 8 matrices of halves from shared memory. Lane 8 i + r names row r of
// matrix i. Word i of lane 4 r + p gets elements 2 p and 2 p + 1 of row r of matrix i, or of its
// transpose.
template <bool kTranspose>
HALFOPS_DEVICE Chunk LoadMatrices(const void* row) {
  Chunk x;
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                 : "r"(SharedAddress(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                 : "r"(SharedAddress(row)));
  }
  return x;
}

// mma.sync: d[16 x 8] += a[16 x 16] b'[16 x 8], all spread over the lanes as LoadMatrices spreads
// them. The words of `a` are its top left, bottom left, top right and bottom right; b is left and
// right; the accumulator `d` is two floats of the top, then two of the bottom.
#define HALFOPS_DEFINE_MMA(Type, name)                                                             \
  HALFOPS_DEVICE void MultiplyAdd(Type /*tag*/, const Chunk& a, uint32_t b_left, uint32_t b_right, \
                                  float (&d)[4]) {                                                 \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                                     \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_left),             \
          "r"(b_right));                                                                           \
  }
HALFOPS_DEFINE_MMA(Half, "f16")
HALFOPS_DEFINE_MMA(BFloat16, "bf16")
#undef HALFOPS_DEFINE_MMA

// a * b + c in each half of a word, rounded once. It keeps subnormals.
#define HALFOPS_DEFINE_FMA(Type, name)                                                 \
  HALFOPS_DEVICE uint32_t FmaPairs(Type /*tag*/, uint32_t a, uint32_t b, uint32_t c) { \
    uint32_t d;                                                                        \
    asm("fma.rn." name "x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));       \
    return d;                                                                          \
  }
HALFOPS_DEFINE_FMA(Half, "f16")
HALFOPS_DEFINE_FMA(BFloat16, "bf16")
#undef HALFOPS_DEFINE_FMA

// An instruction that takes 16 bits can then read either half in place, with no shift.
HALFOPS_DEVICE uint16_t HalfOfWord(uint32_t word, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[half];
}

#if __CUDA_ARCH__ >= 890
#define HALFOPS_CONVERTS_FP8
// Two float8_e4m3fn to two float16.
HALFOPS_DEVICE uint32_t ConvertFp8Pair(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#endif

// Rounds the bits of a float to the nearest TF32. The tensor cores would truncate them.
HALFOPS_DEVICE uint32_t RoundToTf32(uint32_t bits) {
  uint32_t rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(FloatFromBits(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(FloatFromBits(bits)));
#endif
  return rounded;
}

// The same product in TF32. A word holds one float in place of two halves, so k is 8.
HALFOPS_DEVICE void MultiplyAdd(float /*tag*/, const Chunk& a, uint32_t b_left, uint32_t b_right,
                                float (&d)[4]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(RoundToTf32(a.word[0])), "r"(RoundToTf32(a.word[1])), "r"(RoundToTf32(a.word[2])),
        "r"(RoundToTf32(a.word[3])), "r"(RoundToTf32(b_left)), "r"(RoundToTf32(b_right)));
}

}  // namespace halfops::gpu
#endif
