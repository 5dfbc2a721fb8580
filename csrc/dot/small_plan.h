// How the small-matrix kernel divides a product among blocks and lays out their shared memory. The
// kernel is short of integer instructions, so all that can be is worked out here.
#pragma once

#include <cstdint>

#include "blas/blas.h"
#include "device/divisor.h"

namespace halfops::dot {

inline constexpr int kFragment = 16;  // The side of the square that a warp loads at once.
inline constexpr int kMostThreads = 512;

// A block's part of a or b, which is some of its stored rows. "Outer" is m for a, and n for b.
// Offsets and strides count bytes.
struct Operand {
  uintptr_t begin, end;             // Of the whole buffer.
  uintptr_t safe_begin, safe_span;  // A block whose first row is here loads nothing outside it.
  uint64_t group_stride, pass_stride;
  uint32_t panel_stride, row_stride;

  // Rows that start within a chunk are copied in halves of chunks if that suffices. Else they are
  // shifted: copied as the chunks that they touch, after which they slide into place.
  bool half_chunks, shifted;
  bool k_major;         // Whether rows step through k, as in b or a transposed a.
  bool shared;          // Whether every product has the same matrix.
  bool cached;          // Whether whole chunks are copied through L1.
  Divisor<int> pieces;  // The copies that one row takes.
  int rows_per_pass;    // That the block's threads cover.
  int segment_bits;     // 2 to this power of lanes share the sliding of a row.

  // In shared memory.
  int start, pitch, pass_pitch;
  int product_stride, outer_stride, k_stride;
};

// A band of d lies flat at the start of shared memory, at the phase that it has in global
// memory, except that byte i moves to i ^ (i >> shift & mask). Chunks stay whole.
struct Swizzle {
  int shift, mask;
};

// A block takes `group` whole products, or `panel` rows of one. It stages `band` rows at a time:
//   d:  | product: [ panel: band, band ] [ panel: band, band ] | product: ... |
struct SmallPlan {
  Operand a, b;
  gpu::Matrices c;
  char* d;
  uint64_t d_group_stride;
  uint32_t d_panel_stride;
  int d_row_stride;
  Swizzle swizzle;
  int n, k;
  float alpha, beta;
  bool wide;    // Whether c and d are float32.
  bool paired;  // Whether every pair of neighbouring halves in d is an aligned word.
  bool plain;   // Whether d is half, with no c, and is paired if it is swizzled.
  // Whether d is plain and one band, and each warp has at most one large tile. Without its loops,
  // the kernel then starts and ends sooner.
  bool single;

  int group, panel, band;
  int last_group, last_panel;  // Their sizes.
  uint32_t groups, panels;     // Their numbers.
  int fragments;               // Along each side of a warp's tile: 1 or 2.
  Divisor<int> tiles_across;
  Divisor<int> teams;  // Of warps. Each takes whole products, and its warps share their tiles.
  int team_warps;
  int product_bytes;  // Of d, when staged.

  // So many groups, from the first of them on, each fetch the one that is `lead` further on.
  uint32_t first_prefetcher, prefetchers, lead;
  gpu::Grid grid;
};

// What a block takes, and how its warps share that. SmallPlan describes each.
struct Division {
  int group, panel, band, threads, fragments;
};

// The blocks that a multiprocessor's shared memory holds. Each takes 1 KiB more than it asks for.
inline int ResidentBlocks(const SmallPlan& p, const gpu::Device& device) {
  return (device.shared_bytes + 1024) / (static_cast<int>(p.grid.shared_bytes) + 1024);
}

Division DivideSmall(const gpu::Gemm& gemm, const gpu::Device& device);
SmallPlan LayOut(const gpu::Gemm& g, Division division);
SmallPlan PlanSmall(const gpu::Gemm& gemm, const gpu::Device& device);

}  // namespace halfops::dot
