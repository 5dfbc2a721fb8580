// The custom calls of batched_dot.
#include "dot/binding.h"
#include "dot/launch.h"
#include "gpu/mma.h"

namespace halfops::dot {
namespace {

Status BlasDot(gpu::Stream stream, Buffer a, Buffer b, ffi::RemainingArgs c, ffi::Result<Buffer> d,
               bool transpose_a, bool transpose_b, Workspace workspace, int32_t arithmetic,
               float alpha, float beta) {
  gpu::Gemm gemm{};
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, transpose_a, transpose_b, alpha, gemm));
  HALFOPS_RETURN_IF_ERROR(DescribeC(c, *d, beta, false, gemm));
  return RunBlas(gemm, arithmetic, workspace, stream);
}

Status StaggeredDot(gpu::Stream stream, Buffer a, Buffer b, ffi::RemainingArgs c,
                    ffi::Result<Buffer> d, bool transpose_a, bool transpose_b, Workspace workspace,
                    int32_t arithmetic, float alpha, int64_t period) {
  gpu::Gemm gemm{};
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, transpose_a, transpose_b, alpha, gemm));
  if (!c.empty()) return Status::Error("a staggered product takes no c");
  HALFOPS_RETURN_IF_ERROR(Stagger(gemm, period));
  return RunBlas(gemm, arithmetic, workspace, stream);
}

// A product by one of our own kernels.
template <auto kMultiply>
Status KernelDot(gpu::Stream stream, Buffer a, Buffer b, ffi::RemainingArgs c,
                 ffi::Result<Buffer> d, bool transpose_a, bool transpose_b, float alpha,
                 float beta) {
  gpu::Gemm gemm{};
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, transpose_a, transpose_b, alpha, gemm));
  HALFOPS_RETURN_IF_ERROR(DescribeC(c, *d, beta, true, gemm));
  if (gemm.input == DType::kFloat32) return Status::Error("this kernel takes half types");
  return kMultiply(gemm, stream);
}

Status ResizeBuffer(gpu::Stream stream, Buffer from, ffi::Result<Buffer> to) {
  const auto [batch, rows, columns] = ShapeOf(from);
  const auto [to_batch, to_rows, to_columns] = ShapeOf(*to);
  const std::optional<DType> dtype = ToDType(from.element_type());
  if (!dtype || to->element_type() != from.element_type() || batch == 0 || to_batch != batch) {
    return Status::Error("resizing takes two batches of float matrices, alike but for their sides");
  }
  const int halves = SizeOf(*dtype) / 2;
  return Resize({static_cast<const uint16_t*>(from.untyped_data()),
                 static_cast<uint16_t*>(to->untyped_data()),
                 batch,
                 {rows, columns * halves},
                 {to_rows, to_columns * halves}},
                stream);
}

auto BindKernel() { return BindProduct().Attr<float>("alpha").Attr<float>("beta"); }

HALFOPS_CUSTOM_CALL(jax_halfops_dot_v1, kHandle<BlasDot>, BindBlas().Attr<float>("beta"), kPrepare);
HALFOPS_CUSTOM_CALL(jax_halfops_staggered_dot_v1, kHandle<StaggeredDot>,
                    BindBlas().Attr<int64_t>("period"), kPrepare);
HALFOPS_CUSTOM_CALL(jax_halfops_vector_dot_v1, kHandle<KernelDot<MultiplyVector>>, BindKernel());
#if HALFOPS_HAS_MMA
HALFOPS_CUSTOM_CALL(jax_halfops_small_dot_v1, kHandle<KernelDot<MultiplySmall>>, BindKernel());
#endif
HALFOPS_CUSTOM_CALL(
    jax_halfops_resize_v1, kHandle<ResizeBuffer>,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<gpu::Stream>>().Arg<Buffer>().Ret<Buffer>());

}  // namespace
}  // namespace halfops::dot
