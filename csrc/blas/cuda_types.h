// Our types as cuBLAS and cuBLASLt name them.
#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_fp16.h>

#include <string>

#include "blas/blas.h"
#include "blas/cuda_library.h"

namespace halfops::gpu::blas {

inline Status Check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return {};
  return Status::Error(std::string("cuBLAS: ") + library.cublasGetStatusString(status));
}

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

// A kernel that cuBLASLt offers for a product.
using Candidate = cublasLtMatmulHeuristicResult_t;

// Zero, which is the default of each, if it cannot be read.
template <typename T>
T SettingOf(const Candidate& x, cublasLtMatmulAlgoConfigAttributes_t name) {
  T value = 0;
  size_t written = 0;
  library.cublasLtMatmulAlgoConfigGetAttribute(&x.algo, name, &value, sizeof(T), &written);
  return value;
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

}  // namespace halfops::gpu::blas
