// The custom calls of batched_dot and dense. Every operand is [batch, rows, columns], and a batch
// of one is shared.
#include <algorithm>
#include <array>
#include <cstddef>

#include "dot/launch.h"
#include "gpu/blas.h"
#include "gpu/mma.h"
#include "handler.h"

namespace halfops {
namespace {

constexpr const char* kOp = "batched_dot";

using Buffer = ffi::AnyBuffer;
using Workspace = ffi::ResultBufferR1<ffi::U8>;
using Shape = std::array<int64_t, 3>;

// All zeros, which no product accepts, for another rank.
Shape ShapeOf(const Buffer& x) {
  const auto sizes = x.dimensions();
  return sizes.size() == 3 ? Shape{sizes[0], sizes[1], sizes[2]} : Shape{};
}

gpu::Matrices MatricesOf(const Buffer& x, int64_t batch, bool transposed) {
  const auto [count, rows, columns] = ShapeOf(x);
  return {x.untyped_data(), columns, count == batch ? rows * columns : 0, transposed};
}

// Fills in all but the scalars.
Status Describe(const Buffer& a, const Buffer& b, const Buffer& d, bool transpose_a,
                bool transpose_b, gpu::Gemm& gemm) {
  const auto [batch, m, n] = ShapeOf(d);
  auto [a_batch, a_m, a_k] = ShapeOf(a);
  auto [b_batch, b_k, b_n] = ShapeOf(b);
  if (transpose_a) std::swap(a_m, a_k);
  if (transpose_b) std::swap(b_k, b_n);
  if (std::min({batch, m, n, a_k}) == 0 || a_m != m || a_k != b_k || b_n != n ||
      (a_batch != batch && a_batch != 1) || (b_batch != batch && b_batch != 1)) {
    return Status::Error("the shapes of a, b and the result do not make a product");
  }
  const std::optional<DType> input = ToDType(a.element_type());
  const std::optional<DType> output = ToDType(d.element_type());
  if (!input || !output || b.element_type() != a.element_type() ||
      (output != input && output != DType::kFloat32)) {
    return Status::Error("a and b must share a float type, and the result have it or float32");
  }
  gemm = {.batch = batch,
          .m = m,
          .n = n,
          .k = a_k,
          .a = MatricesOf(a, batch, transpose_a),
          .b = MatricesOf(b, batch, transpose_b),
          .c = {},
          .d = MatricesOf(d, batch, false),
          .input = *input,
          .output = *output,
          .alpha = 1,
          .beta = 0};
  return {};
}

// `rest` holds c or nothing. If `broadcasts`, c may have one matrix, one row, or both.
Status DescribeC(ffi::RemainingArgs rest, const Buffer& d, float beta, bool broadcasts,
                 gpu::Gemm& gemm) {
  if (rest.empty()) return {};
  const auto c = rest.get<Buffer>(0);
  if (rest.size() > 1 || !c) return Status::Error("only c may follow a and b");
  const auto [batch, rows, columns] = ShapeOf(*c);
  const auto fits = [&](int64_t size, int64_t full) {
    return size == full || (broadcasts && size == 1);
  };
  if (c->element_type() != d.element_type() || !fits(batch, gemm.batch) || !fits(rows, gemm.m) ||
      columns != gemm.n) {
    return Status::Error("c does not match the result");
  }
  gemm.c = MatricesOf(*c, gemm.batch, false);
  if (rows != gemm.m) gemm.c.row_stride = 0;
  gemm.beta = beta;
  return {};
}

std::span<std::byte> BytesOf(Workspace workspace) {
  return {static_cast<std::byte*>(workspace->untyped_data()), workspace->size_bytes()};
}

Status RunBlas(gpu::Gemm gemm, int32_t arithmetic, Workspace workspace, gpu::Stream stream) {
  using enum gpu::Arithmetic;
  gemm.arithmetic = static_cast<gpu::Arithmetic>(arithmetic);
  if (arithmetic != static_cast<int>(kFloat32) &&
      (arithmetic != static_cast<int>(kTensorFloat32) || gemm.input != DType::kFloat32) &&
      (arithmetic != static_cast<int>(kFloat16) || gemm.output != DType::kFloat16)) {
    return Status::Error("the arithmetic does not suit the element types");
  }
  return gpu::blas::Multiply(gemm, BytesOf(workspace), stream);
}

Status BlasDot(gpu::Stream stream, Buffer a, Buffer b, ffi::RemainingArgs c, ffi::Result<Buffer> d,
               bool transpose_a, bool transpose_b, Workspace workspace, int32_t arithmetic,
               float alpha, float beta) {
  gpu::Gemm gemm{};
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, transpose_a, transpose_b, gemm));
  HALFOPS_RETURN_IF_ERROR(DescribeC(c, *d, beta, false, gemm));
  gemm.alpha = alpha;
  return RunBlas(gemm, arithmetic, workspace, stream);
}

#if HALFOPS_HAS_EPILOGUES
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
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, transpose_a, transpose_b, gemm));
  HALFOPS_RETURN_IF_ERROR(DescribeBias(c, *d, gemm));
  gemm.alpha = alpha;
  return RunBlas(gemm, arithmetic, workspace, stream);
}

Status GeluDot(gpu::Stream stream, Buffer a, Buffer b, ffi::RemainingArgs c, ffi::Result<Buffer> d,
               Workspace workspace) {
  gpu::Gemm gemm{};
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, false, false, gemm));
  HALFOPS_RETURN_IF_ERROR(DescribeBias(c, *d, gemm));
  if (gemm.output == DType::kFloat32) return Status::Error("the fused GELU takes half types");
  return dot::MultiplyWithGelu(gemm, BytesOf(workspace), stream);
}
#endif

Status StaggeredDot(gpu::Stream stream, Buffer a, Buffer b, ffi::RemainingArgs c,
                    ffi::Result<Buffer> d, bool transpose_a, bool transpose_b, Workspace workspace,
                    int32_t arithmetic, float alpha, int64_t period) {
  gpu::Gemm gemm{};
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, transpose_a, transpose_b, gemm));
  if (!c.empty()) return Status::Error("a staggered product takes no c");
  gemm.alpha = alpha;
  HALFOPS_RETURN_IF_ERROR(dot::Stagger(gemm, period));
  return RunBlas(gemm, arithmetic, workspace, stream);
}

// A product by one of our own kernels.
template <auto kMultiply>
Status KernelDot(gpu::Stream stream, Buffer a, Buffer b, ffi::RemainingArgs c,
                 ffi::Result<Buffer> d, bool transpose_a, bool transpose_b, float alpha,
                 float beta) {
  gpu::Gemm gemm{};
  HALFOPS_RETURN_IF_ERROR(Describe(a, b, *d, transpose_a, transpose_b, gemm));
  HALFOPS_RETURN_IF_ERROR(DescribeC(c, *d, beta, true, gemm));
  if (gemm.input == DType::kFloat32) return Status::Error("this kernel takes half types");
  gemm.alpha = alpha;
  return kMultiply(gemm, stream);
}

Status Resize(gpu::Stream stream, Buffer from, ffi::Result<Buffer> to) {
  const auto [batch, rows, columns] = ShapeOf(from);
  const auto [to_batch, to_rows, to_columns] = ShapeOf(*to);
  const std::optional<DType> dtype = ToDType(from.element_type());
  if (!dtype || to->element_type() != from.element_type() || batch == 0 || to_batch != batch) {
    return Status::Error("resizing takes two batches of float matrices, alike but for their sides");
  }
  const int halves = SizeOf(*dtype) / 2;
  return dot::Resize({static_cast<const uint16_t*>(from.untyped_data()),
                      static_cast<uint16_t*>(to->untyped_data()),
                      batch,
                      {rows, columns * halves},
                      {to_rows, to_columns * halves}},
                     stream);
}

// Gives a function that returns a Status the signature of a handler.
template <auto kFunction>
constexpr auto kHandle = [](auto... arguments) { return ToError(kOp, kFunction(arguments...)); };

auto BindOperands() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<gpu::Stream>>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .RemainingArgs()
      .Ret<Buffer>();
}

auto BindProduct() { return BindOperands().Attr<bool>("transpose_a").Attr<bool>("transpose_b"); }

auto BindKernel() { return BindProduct().Attr<float>("alpha").Attr<float>("beta"); }

auto BindBlas() {
  return BindProduct()
      .Ret<ffi::BufferR1<ffi::U8>>()
      .Attr<int32_t>("arithmetic")
      .Attr<float>("alpha");
}

ffi::Error Prepare(ffi::RemainingArgs /*operands*/, ffi::RemainingRets /*results*/,
                   ffi::Dictionary /*attributes*/) {
  return ToError(kOp, gpu::blas::Prepare());
}

XLA_FFI_DEFINE_HANDLER(
    kPrepare, Prepare,
    ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBlasDot, kHandle<BlasDot>, BindBlas().Attr<float>("beta"),
                       {ffi::Traits::kCmdBufferCompatible});
#if HALFOPS_HAS_EPILOGUES
XLA_FFI_DEFINE_HANDLER(kBiasDot, kHandle<BiasDot>, BindBlas(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kGeluDot, kHandle<GeluDot>, BindOperands().Ret<ffi::BufferR1<ffi::U8>>(),
                       {ffi::Traits::kCmdBufferCompatible});
#endif
XLA_FFI_DEFINE_HANDLER(kStaggeredDot, kHandle<StaggeredDot>, BindBlas().Attr<int64_t>("period"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kVectorDot, kHandle<KernelDot<dot::MultiplyVector>>, BindKernel(),
                       {ffi::Traits::kCmdBufferCompatible});
#if HALFOPS_HAS_MMA
XLA_FFI_DEFINE_HANDLER(kSmallDot, kHandle<KernelDot<dot::MultiplySmall>>, BindKernel(),
                       {ffi::Traits::kCmdBufferCompatible});
#endif
XLA_FFI_DEFINE_HANDLER(
    kResize, kHandle<Resize>,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<gpu::Stream>>().Arg<Buffer>().Ret<Buffer>(),
    {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Handler> DotHandlers() {
  std::vector<Handler> handlers = {{"jax_halfops_dot_v1", kBlasDot, kPrepare},
                                   {"jax_halfops_staggered_dot_v1", kStaggeredDot, kPrepare},
                                   {"jax_halfops_vector_dot_v1", kVectorDot},
                                   {"jax_halfops_resize_v1", kResize}};
#if HALFOPS_HAS_EPILOGUES
  handlers.push_back({"jax_halfops_bias_dot_v1", kBiasDot, kPrepare});
  handlers.push_back({"jax_halfops_gelu_dot_v1", kGeluDot, kPrepare});
#endif
#if HALFOPS_HAS_MMA
  handlers.push_back({"jax_halfops_small_dot_v1", kSmallDot});
#endif
  return handlers;
}

}  // namespace halfops
