// One product by cuBLAS, for blas.cc. BLAS is column-major, so it is asked for d' = op(b)' op(a)'.
#pragma once

#include <cublas_v2.h>

#include "gpu/blas.h"
#include "gpu/blas_choice.h"
#include "gpu/blas_cuda_types.h"
#include "gpu/blas_lt.h"

namespace halfops::gpu::blas {

inline Status Create(Handle& handle) {
  cublasHandle_t cublas = nullptr;
  HALFOPS_RETURN_IF_ERROR(Check(cublasCreate(&cublas)));
  handle = new Context{cublas, {}};
  return {};
}

inline Status CallGemmEx(cublasHandle_t handle, const Gemm& g, std::span<std::byte> workspace,
                         Stream stream) {
  // By default, a product that is split along k may add its parts in the output's type.
  const cublasMath_t math = g.arithmetic == Arithmetic::kFloat16
                                ? CUBLAS_DEFAULT_MATH
                                : CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
  HALFOPS_RETURN_IF_ERROR(Check(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_HOST)));
  HALFOPS_RETURN_IF_ERROR(Check(cublasSetMathMode(handle, math)));
  HALFOPS_RETURN_IF_ERROR(Check(cublasSetStream(handle, stream)));  // This resets the workspace.
  HALFOPS_RETURN_IF_ERROR(Check(cublasSetWorkspace(handle, workspace.data(), workspace.size())));
  const Scalar alpha(g.alpha, g.arithmetic);
  const Scalar zero(0, g.arithmetic);
  return Check(cublasGemmStridedBatchedEx_64(
      handle, OperationOf(g.b), OperationOf(g.a), g.n, g.m, g.k, alpha.data(),    //
      g.b.data, TypeOf(g.input), g.b.row_stride, g.b.batch_stride,                //
      g.a.data, TypeOf(g.input), g.a.row_stride, g.a.batch_stride,                //
      zero.data(), g.d.data, TypeOf(g.output), g.d.row_stride, g.d.batch_stride,  //
      g.batch, TypeOf(g.arithmetic), CUBLAS_GEMM_DEFAULT));
}

// Gemm-ex adds only to d itself, offers no choice of kernel, and may not have a zero batch stride.
inline Status Call(Handle handle, const Gemm& g, std::span<std::byte> workspace, Stream stream) {
  Device device{};
  HALFOPS_RETURN_IF_ERROR(CurrentDevice(device));
  const bool plain = g.c.data == nullptr && g.a.batch_stride != 0 && g.b.batch_stride != 0;
  return plain && !CanRank(g, device) ? CallGemmEx(handle->cublas, g, workspace, stream)
                                      : CallLt(handle, g, device, workspace, stream);
}

}  // namespace halfops::gpu::blas
