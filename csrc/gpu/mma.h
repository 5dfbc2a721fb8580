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

// Starts a copy from global to shared memory, which AwaitCopies in the same thread completes.
HALFOPS_DEVICE void StartCopy(Chunk* to, const Chunk* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(SharedAddress(to)), "l"(from)
               : "memory");
}
HALFOPS_DEVICE void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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

// Loads four 8 x 8 matrices of halves from shared memory. Lane 8 i + r names row r of matrix i.
// Word i of lane 4 r + p gets elements 2 p and 2 p + 1 of row r of matrix i, or of its transpose.
HALFOPS_DEVICE Chunk LoadMatrices(const Chunk* row, bool transpose) {
  Chunk x;
  if (transpose) {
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

// sum[16 x 8] += a[16 x 16] b'[16 x 8], all spread over the lanes as LoadMatrices spreads them.
// The words of `a` are its top left, bottom left, top right and bottom right; b is left and right;
// `sum` is two floats of the top, then two of the bottom.
#define HALFOPS_DEFINE_MMA(Type, name)                                                             \
  HALFOPS_DEVICE void MultiplyAdd(Type /*tag*/, const Chunk& a, uint32_t b_left, uint32_t b_right, \
                                  float (&sum)[4]) {                                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                                     \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                   \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_left),             \
          "r"(b_right));                                                                           \
  }
HALFOPS_DEFINE_MMA(Half, "f16")
HALFOPS_DEFINE_MMA(BFloat16, "bf16")
#undef HALFOPS_DEFINE_MMA

}  // namespace halfops::gpu
#endif
