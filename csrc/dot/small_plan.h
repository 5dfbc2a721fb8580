// How the small-matrix kernel divides a product among blocks and lays out their shared memory.
#pragma once

#include <cstdint>

#include "gpu/blas.h"

namespace halfops::dot {

inline constexpr int kFragment = 16;  // The side of the square that a warp loads at once.
inline constexpr int kMostThreads = 512;

// Divides by multiplying, which is exact while dividend * divisor < 2^31.
struct Divisor {
  int value;
  uint32_t reciprocal;  // 2^31 / value, rounded up.
};

// A block's part of a or b. Its stored rows lie in shared memory, each from a chunk boundary.
struct Operand {
  const uint16_t* data;
  int64_t size;  // Of the whole buffer, in elements.
  int64_t batch_stride;
  uint32_t row_bytes;
  bool k_major;    // Whether rows step through k, as in b or a transposed a.
  bool aligned;    // Whether every row starts on a chunk boundary in global memory too.
  Divisor chunks;  // The most chunks that a row touches in global memory.
  int pitch;       // In chunks. It is odd, so that eight rows fall in different banks.
  int start;       // In chunks from the start of shared memory.
};

// A block's part of d lies flat at the start of shared memory, at the phase that it has in global
// memory, except that byte i moves to i ^ (i >> shift & mask). Chunks stay whole.
struct Swizzle {
  int shift, mask;
};

// A block takes `group` whole products, or `panel` rows of one.
struct SmallPlan {
  Operand a, b;
  gpu::Matrices c;
  void* d;
  int64_t batch, m;
  int n, k;
  float alpha, beta;
  bool wide;  // Whether c and d are float32.

  int group, panel;
  uint32_t panels;  // In each product.
  int fragments;    // Along each side of a warp's tile: 1 or 2.
  Divisor tiles_across, tiles_per_product;

  Swizzle swizzle;
  gpu::Grid grid;
};

SmallPlan PlanSmall(const gpu::Gemm& gemm, const gpu::Device& device);

}  // namespace halfops::dot
