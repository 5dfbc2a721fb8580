// The custom calls. Brackets mark what is there only if its `has_` or `wants_` attribute is true.
//
//   gelu:           x, [bias], [gate] -> y
//   gelu_backward:  x, [bias], [gate], cotangent -> [dx], [dbias], [dgate], [scratch]
//
// All have the dtype of x, except that dbias may have any, and its scratch is float32.
#include <cstddef>
#include <initializer_list>
#include <optional>

#include "gelu/gelu.h"
#include "gpu/vendor.h"
#include "handler.h"

namespace halfops::gelu {
namespace {

constexpr const char* kOp = "fast_gelu";

ffi::Error Mismatch() {
  return InvalidArgument(kOp,
                         "the custom call's buffers do not match its attributes and an x of "
                         "float16, bfloat16 or float32 [batch, rows, n]");
}

template <bool kBackward>
ffi::Error Execute(gpu::Stream stream, ffi::AnyBuffer x, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, bool approximate, bool has_bias, bool has_gate,
                   bool wants_x, bool wants_bias, bool wants_gate) {
  const std::optional<DType> dtype = ToDType(x.element_type());
  const auto sizes = x.dimensions();
  if (!dtype || sizes.size() != 3 || (wants_bias && !has_bias) || (wants_gate && !has_gate) ||
      operands.size() != size_t{has_bias} + size_t{has_gate} + size_t{kBackward} ||
      results.size() != size_t{wants_x} + (2 * size_t{wants_bias}) + size_t{wants_gate}) {
    return Mismatch();
  }
  auto operand = [&, i = 0]() mutable { return *operands.get<ffi::AnyBuffer>(i++); };
  auto result = [&, i = 0]() mutable { return **results.get<ffi::AnyBuffer>(i++); };
  bool all_fit = true;
  const auto data = [&](ffi::AnyBuffer buffer, DType type, std::initializer_list<int64_t> shape) {
    all_fit = all_fit && ToDType(buffer.element_type()) == type && HasShape(buffer, shape);
    return buffer.untyped_data();
  };
  Problem p{*dtype, approximate, sizes[0], sizes[1], sizes[2], {}};
  const auto like_x = [&](auto buffer) { return data(buffer, p.dtype, {p.batch, p.rows, p.n}); };

  p.arrays.x = x.untyped_data();
  if (has_bias) p.arrays.bias = data(operand(), p.dtype, {p.batch, p.n});
  if (has_gate) p.arrays.gate = like_x(operand());
  if (kBackward) p.arrays.cotangent = like_x(operand());
  if (wants_x) p.arrays.result = like_x(result());
  BiasGradient gradient{};
  if (wants_bias) {
    const ffi::AnyBuffer sums = result();
    gradient.dtype = ToDType(sums.element_type()).value_or(DType::kFloat32);
    gradient.sums = data(sums, gradient.dtype, {p.batch, p.n});
  }
  if (wants_gate) p.arrays.gate_gradient = like_x(result());
  if (wants_bias) {
    const ffi::AnyBuffer scratch = result();
    gradient.scratch_size = static_cast<int64_t>(scratch.element_count());
    gradient.scratch = static_cast<float*>(data(scratch, DType::kFloat32, {gradient.scratch_size}));
  }
  if (!all_fit) return Mismatch();
  return ToError(kOp, Launch(p, wants_bias ? &gradient : nullptr, stream));
}

// The forward pass writes its value where the backward pass writes the gradient of x.
constexpr auto kForward = [](auto... given) {
  return Execute<false>(given..., true, false, false);
};

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<gpu::Stream>>()
      .Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<bool>("approximate")
      .Attr<bool>("has_bias")
      .Attr<bool>("has_gate");
}

HALFOPS_CUSTOM_CALL(jax_halfops_gelu_v1, kForward, Binding());
HALFOPS_CUSTOM_CALL(
    jax_halfops_gelu_backward_v1, Execute<true>,
    Binding().Attr<bool>("wants_x").Attr<bool>("wants_bias").Attr<bool>("wants_gate"));

}  // namespace
}  // namespace halfops::gelu
