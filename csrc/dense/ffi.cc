// The custom calls of dense: a product with a bias, and one with a GELU as well.
#include "dense/guard.h"
#include "dot/binding.h"

#if HALFOPS_HAS_EPILOGUES
namespace halfops::dense {
namespace {

using namespace halfops::dot;

constexpr const char* kDense = "dense";

Status DescribeBias(ffi::RemainingArgs rest, const Buffer& d, gpu::Gemm& gemm) {
  HALFOPS_RETURN_IF_ERROR(DescribeC(rest, d, 1, true, gemm));
  if (rest.empty() || rest.get<Buffer>(0)->element_count() != static_cast<size_t>(gemm.n)) {
    return Status::Error("the bias must be one row");
  }
  gemm.c = {gemm.c.data};
  gemm.epilogue = gpu::Epilogue::kBias;
  return {};
}

Status BiasDot(gpu::Stream stream, Buffer a, Buffer b, ffi::RemainingArgs c, ffi::Result<Buffer> d,
               bool transpose_a, bool transpose_b, Workspace workspace, int32_t arithmetic,
               float alpha) {
  gpu::Gemm gemm{};
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, transpose_a, transpose_b, alpha, gemm));
  HALFOPS_RETURN_IF_ERROR(DescribeBias(c, *d, gemm));
  return RunBlas(gemm, arithmetic, workspace, stream);
}

Status GeluDot(gpu::Stream stream, Buffer a, Buffer b, ffi::RemainingArgs c, ffi::Result<Buffer> d,
               Workspace workspace) {
  gpu::Gemm gemm{};
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, false, false, 1, gemm));
  HALFOPS_RETURN_IF_ERROR(DescribeBias(c, *d, gemm));
  if (gemm.output == DType::kFloat32) return Status::Error("the fused GELU takes half types");
  return MultiplyWithGelu(gemm, BytesOf(workspace), stream);
}

HALFOPS_CUSTOM_CALL(jax_halfops_bias_dot_v1, kHandle<BiasDot>, BindBlas(), kPrepare);
HALFOPS_CUSTOM_CALL(jax_halfops_gelu_dot_v1, (kHandle<GeluDot, kDense>),
                    BindOperands().Ret<ffi::BufferR1<ffi::U8>>(), kPrepare);

}  // namespace
}  // namespace halfops::dense
#endif
