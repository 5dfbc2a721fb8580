// One product by cuBLAS, for blas.cc. BLAS is column-major, so it is asked for d' = op(b)' op(a)'.
#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <string>

#include "gpu/blas.h"
#include "gpu/blas_choice.h"

namespace halfops::gpu::blas {

using Handle = cublasHandle_t;

inline Status Check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return {};
  return Status::Error(std::string("cuBLAS: ") + cublasGetStatusString(status));
}

inline Status Create(Handle& handle) { return Check(cublasCreate(&handle)); }

inline cudaDataType TypeOf(DType dtype) {
  if (dtype == DType::kFloat32) return CUDA_R_32F;
  return dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

inline cublasComputeType_t TypeOf(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kFloat16) return CUBLAS_COMPUTE_16F;
  return arithmetic == Arithmetic::kFloat32 ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32F_FAST_TF32;
}

inline cublasOperation_t OperationOf(const Matrices& x) {
  return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// Alpha or beta. cuBLAS reads each as a half when it sums in half, and otherwise as a float.
class Scalar {
 public:
  Scalar(float value, Arithmetic arithmetic)
      : single_(value), half_(__float2half(value)), is_half_(arithmetic == Arithmetic::kFloat16) {}

  cudaDataType type() const { return is_half_ ? CUDA_R_16F : CUDA_R_32F; }
  const void* data() const { return is_half_ ? static_cast<const void*>(&half_) : &single_; }

 private:
  float single_;
  __half half_;
  bool is_half_;
};

inline Status CallGemmEx(Handle handle, const Gemm& g, std::span<std::byte> workspace,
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

template <typename T>
Status Set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name, T value) {
  return Check(cublasLtMatrixLayoutSetAttribute(layout, name, &value, sizeof(T)));
}
template <typename T>
Status Set(cublasLtMatmulDesc_t matmul, cublasLtMatmulDescAttributes_t name, T value) {
  return Check(
      cublasLtMatmulDescSetAttribute(matmul, name, static_cast<const void*>(&value), sizeof(T)));
}
template <typename T>
Status Set(cublasLtMatmulPreference_t wish, cublasLtMatmulPreferenceAttributes_t name, T value) {
  return Check(cublasLtMatmulPreferenceSetAttribute(wish, name, &value, sizeof(T)));
}

// The largest power of two, up to 256, that divides the address of every row.
inline uint32_t AlignmentOf(const Matrices& x, DType dtype) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(x.data) | 256 |
                        static_cast<uint64_t>((x.row_stride | x.batch_stride) * SizeOf(dtype));
  return static_cast<uint32_t>(bits & -bits);
}

inline Status CallLt(Handle handle, const Gemm& g, const Device& device,
                     std::span<std::byte> workspace, Stream stream) {
  const bool adds_c = g.c.data != nullptr && g.epilogue == Epilogue::kNone;
  const Scalar alpha(g.alpha, g.arithmetic);
  const Scalar beta(adds_c ? g.beta : 0, g.arithmetic);
  const Matrices& c = adds_c ? g.c : g.d;

  cublasLtMatmulDescOpaque_t matmul;
  HALFOPS_RETURN_IF_ERROR(
      Check(cublasLtMatmulDescInit(&matmul, TypeOf(g.arithmetic), alpha.type())));
  HALFOPS_RETURN_IF_ERROR(Set(&matmul, CUBLASLT_MATMUL_DESC_TRANSA, OperationOf(g.b)));
  HALFOPS_RETURN_IF_ERROR(Set(&matmul, CUBLASLT_MATMUL_DESC_TRANSB, OperationOf(g.a)));
  if (g.epilogue != Epilogue::kNone) {
    const cublasLtEpilogue_t epilogue =
        g.epilogue == Epilogue::kBias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_GELU_BIAS;
    HALFOPS_RETURN_IF_ERROR(Set(&matmul, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue));
    HALFOPS_RETURN_IF_ERROR(Set(&matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.c.data));
  }

  cublasLtMatmulPreferenceOpaque_t wish;
  HALFOPS_RETURN_IF_ERROR(Check(cublasLtMatmulPreferenceInit(&wish)));
  HALFOPS_RETURN_IF_ERROR(
      Set(&wish, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace.size()}));
  HALFOPS_RETURN_IF_ERROR(Set(&wish, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                              uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));

  // cuBLASLt's A, B, C and D.
  const struct {
    const Matrices& x;
    DType dtype;
    int64_t rows, columns;
    cublasLtMatmulPreferenceAttributes_t alignment;
  } operands[] = {{g.b, g.input, g.k, g.n, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES},
                  {g.a, g.input, g.m, g.k, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES},
                  {c, g.output, g.m, g.n, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES},
                  {g.d, g.output, g.m, g.n, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}};
  cublasLtMatrixLayoutOpaque_t layouts[4];
  for (int i = 0; const auto& [x, dtype, rows, columns, alignment] : operands) {
    cublasLtMatrixLayout_t layout = &layouts[i++];
    HALFOPS_RETURN_IF_ERROR(
        Check(cublasLtMatrixLayoutInit(layout, TypeOf(dtype), x.transposed ? rows : columns,
                                       x.transposed ? columns : rows, x.row_stride)));
    HALFOPS_RETURN_IF_ERROR(
        Set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(g.batch)));
    HALFOPS_RETURN_IF_ERROR(
        Set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, x.batch_stride));
    HALFOPS_RETURN_IF_ERROR(Set(&wish, alignment, AlignmentOf(x, dtype)));
  }

  auto* lt = reinterpret_cast<cublasLtHandle_t>(handle);  // A cuBLAS handle is also an Lt handle.
  Candidate candidates[kMostCandidates];
  int found = 0;
  HALFOPS_RETURN_IF_ERROR(Check(cublasLtMatmulAlgoGetHeuristic(
      lt, &matmul, &layouts[0], &layouts[1], &layouts[2], &layouts[3], &wish,
      CandidatesWanted(g, device), candidates, &found)));
  const std::span usable(candidates,
                         std::remove_if(candidates, candidates + found, [](const Candidate& x) {
                           return x.state != CUBLAS_STATUS_SUCCESS;
                         }));
  if (usable.empty()) return Check(CUBLAS_STATUS_NOT_SUPPORTED);
  const Candidate& best = Choose(g, device, usable);
  return Check(cublasLtMatmul(lt, &matmul, alpha.data(), g.b.data, &layouts[0], g.a.data,
                              &layouts[1], beta.data(), c.data, &layouts[2], g.d.data, &layouts[3],
                              &best.algo, workspace.data(), workspace.size(), stream));
}

// Gemm-ex adds only to d itself, offers no choice of kernel, and may not have a zero batch stride.
inline Status Call(Handle handle, const Gemm& g, std::span<std::byte> workspace, Stream stream) {
  Device device{};
  HALFOPS_RETURN_IF_ERROR(CurrentDevice(device));
  const bool plain = g.c.data == nullptr && g.a.batch_stride != 0 && g.b.batch_stride != 0;
  return plain && !CanRank(g, device) ? CallGemmEx(handle, g, workspace, stream)
                                      : CallLt(handle, g, device, workspace, stream);
}

}  // namespace halfops::gpu::blas
