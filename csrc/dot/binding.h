// How the custom calls of batched_dot and dense take a product. Every operand is
// [batch, rows, columns], and a batch of one is shared.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "blas/blas.h"
#include "handler.h"

namespace halfops::dot {

inline constexpr const char* kOp = "batched_dot";

using Buffer = ffi::AnyBuffer;
using Workspace = ffi::ResultBufferR1<ffi::U8>;
using Shape = std::array<int64_t, 3>;

// All zeros, which no product accepts, for another rank.
inline Shape ShapeOf(const Buffer& x) {
  const auto sizes = x.dimensions();
  return sizes.size() == 3 ? Shape{sizes[0], sizes[1], sizes[2]} : Shape{};
}

inline gpu::Matrices MatricesOf(const Buffer& x, int64_t batch, bool transposed) {
  const auto [count, rows, columns] = ShapeOf(x);
  return {x.untyped_data(), columns, count == batch ? rows * columns : 0, transposed};
}

// A product with no c.
inline Status Describe(const Buffer& a, const Buffer& b, const Buffer& d, bool transpose_a,
                       bool transpose_b, float alpha, gpu::Gemm& gemm) {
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
          .alpha = alpha,
          .beta = 0};
  return {};
}

// `rest` holds c or nothing. If `broadcasts`, c may have one matrix, one row, or both.
inline Status DescribeC(ffi::RemainingArgs rest, const Buffer& d, float beta, bool broadcasts,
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

inline std::span<std::byte> BytesOf(Workspace workspace) {
  return {static_cast<std::byte*>(workspace->untyped_data()), workspace->size_bytes()};
}

inline Status RunBlas(gpu::Gemm gemm, int32_t arithmetic, Workspace workspace, gpu::Stream stream) {
  using enum gpu::Arithmetic;
  gemm.arithmetic = static_cast<gpu::Arithmetic>(arithmetic);
  if (arithmetic != static_cast<int>(kFloat32) &&
      (arithmetic != static_cast<int>(kTensorFloat32) || gemm.input != DType::kFloat32) &&
      (arithmetic != static_cast<int>(kFloat16) || gemm.output != DType::kFloat16)) {
    return Status::Error("the arithmetic does not suit the element types");
  }
  return gpu::blas::Multiply(gemm, BytesOf(workspace), stream);
}

// Gives a function that returns a Status the signature of a handler.
template <auto kFunction, const char* const& kName = kOp>
constexpr auto kHandle = [](auto... arguments) { return ToError(kName, kFunction(arguments...)); };

inline auto BindOperands() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<gpu::Stream>>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .RemainingArgs()
      .Ret<Buffer>();
}

inline auto BindProduct() {
  return BindOperands().Attr<bool>("transpose_a").Attr<bool>("transpose_b");
}

inline auto BindBlas() {
  return BindProduct()
      .Ret<ffi::BufferR1<ffi::U8>>()
      .Attr<int32_t>("arithmetic")
      .Attr<float>("alpha");
}

inline ffi::Error Prepare(ffi::RemainingArgs /*operands*/, ffi::RemainingRets /*results*/,
                          ffi::Dictionary /*attributes*/) {
  return ToError(kOp, gpu::blas::Prepare());
}

XLA_FFI_DEFINE_HANDLER(
    kPrepare, Prepare,
    ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});

}  // namespace halfops::dot
