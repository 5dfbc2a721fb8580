// Lets BLAS's fast kernels write a result whose width is misaligned, with no copy of it. Let s pad
// n to a multiple of the period. Row r is then aligned from column r * s on, and so is every row a
// whole period further down. Those rows make product r of a batch, which skips as many rows of the
// transposed b.
#include "dot/launch.h"

namespace halfops::dot {

Status Stagger(gpu::Gemm& gemm, int64_t period) {
  if (gemm.batch != 1 || gemm.a.transposed || !gemm.b.transposed || period < 1 ||
      gemm.m % period != 0 || gemm.n / period < period) {
    return Status::Error("this product cannot be staggered");
  }
  const int64_t step = RoundUp(gemm.n, period) - gemm.n;
  gemm.a = {gemm.a.data, period * gemm.k, gemm.k};
  gemm.b.batch_stride = step * gemm.k;
  gemm.d = {gemm.d.data, period * gemm.n, gemm.n + step};
  gemm.batch = period;
  gemm.m /= period;
  gemm.n = (gemm.n - (period - 1) * step) / period * period;
  return {};
}

}  // namespace halfops::dot
