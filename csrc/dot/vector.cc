// Describes a product with one row or one column as a matrix times a vector.
#include "dot/vector.h"

#include <algorithm>

#include "dot/launch.h"

namespace halfops::dot {

Status MultiplyVector(const gpu::Gemm& gemm, gpu::Stream stream) {
  if (std::min(gemm.m, gemm.n) != 1) return Status::Error("neither operand is a vector");
  if (std::max({gemm.m, gemm.n, gemm.k}) > INT32_MAX) {
    return Status::Error("a matrix has 2^31 or more rows or columns; split it");
  }
  gpu::Device device{};
  HALFOPS_RETURN_IF_ERROR(gpu::CurrentDevice(device));
  const gpu::Matrices& matrix = gemm.m == 1 ? gemm.b : gemm.a;
  const gpu::Matrices& vector = gemm.m == 1 ? gemm.a : gemm.b;
  const int64_t outputs = gemm.m * gemm.n;
  const bool along_rows = matrix.transposed == (gemm.m == 1) || outputs == 1;
  const auto begin = reinterpret_cast<uintptr_t>(matrix.data);
  const uintptr_t starts =
      begin | (along_rows ? reinterpret_cast<uintptr_t>(vector.data) | 2 * gemm.k : 2 * outputs);
  const VectorProduct p{
      .matrix = begin,
      .matrix_end = begin + 2 * ((gemm.batch - 1) * matrix.batch_stride + outputs * gemm.k),
      .vector = static_cast<const uint16_t*>(vector.data),
      .c = gemm.c.data,
      .d = gemm.d.data,
      .batch = gemm.batch,
      .matrix_stride = matrix.batch_stride,
      .vector_stride = vector.batch_stride,
      .c_stride = gemm.c.batch_stride,
      .outputs = static_cast<uint32_t>(outputs),
      .k = static_cast<uint32_t>(gemm.k),
      .c_step = static_cast<uint32_t>(gemm.m == 1 ? 1 : gemm.c.row_stride),
      .alpha = gemm.alpha,
      .beta = gemm.beta,
      .input = gemm.input,
      .wide = gemm.output == DType::kFloat32,
      .aligned = starts % sizeof(gpu::Chunk) == 0};
  return along_rows ? SumRows(p, device, stream) : SumColumns(p, device, stream);
}

}  // namespace halfops::dot
