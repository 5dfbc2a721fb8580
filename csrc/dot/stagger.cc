// Lets BLAS's fast kernels use a matrix whose width is misaligned, with no copy of it. Let s pad
// the width to a multiple of the period. Row r is then aligned from column r * s on, and so is
// every row a whole period further down. Those rows make product r of a batch, which skips as many
// stored rows of b.
#include "dot/launch.h"

namespace halfops::dot {

Status Stagger(gpu::Gemm& gemm, int64_t period) {
  int64_t& width = gemm.b.transposed ? gemm.n : gemm.k;
  if (gemm.batch != 1 || gemm.a.transposed || period < 1 || gemm.m % period != 0) {
    return Status::Error("this product cannot be staggered");
  }
  const int64_t step = RoundUp(width, period) - width;
  gemm.a = {gemm.a.data, period * gemm.k, gemm.k};
  gemm.d = {gemm.d.data, period * gemm.n, gemm.n};
  (gemm.b.transposed ? gemm.d : gemm.a).batch_stride += step;
  gemm.b.batch_stride = step * gemm.b.row_stride;
  gemm.batch = period;
  gemm.m /= period;
  width = (width - (period - 1) * step) / period * period;
  return width > 0 ? Status() : Status::Error("this product is too narrow to be staggered");
}

}  // namespace halfops::dot
