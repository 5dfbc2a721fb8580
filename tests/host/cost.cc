// Runs csrc/blas/cost.h, which needs no BLAS, for a device with 132 multiprocessors.
#include "blas/cost.h"

using halfops::gpu::blas::Tiling;

extern "C" [[gnu::visibility("default")]] int halfops_cheapest(int m, int n, int k, int generation,
                                                               const Tiling* tilings, int count) {
  halfops::gpu::Gemm g = {};
  g.batch = 1;
  g.m = m;
  g.n = g.b.row_stride = g.d.row_stride = n;
  g.k = g.a.row_stride = k;
  return static_cast<int>(
      halfops::gpu::blas::Cheapest(g, {132, 0, generation}, {tilings, static_cast<size_t>(count)}));
}
