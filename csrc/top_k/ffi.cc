// jax_halfops_top_k_v2(operand[..., n], lengths[..., 1]?) {largest, sorted}
//     -> values[..., k], indices[..., k], scratch[..., bytes]
// jax_halfops_top_k_v1 lacks `sorted`, and always sorts.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>

#include "gpu/vendor.h"
#include "handler.h"
#include "top_k/top_k.h"

namespace halfops::top_k {
namespace {

constexpr const char* kOp = "top_k";

int64_t LastDimension(ffi::AnyBuffer::Dimensions dimensions) {
  return dimensions.size() == 0 ? 0 : dimensions.back();
}

struct Kind {
  ffi::DataType type;
  bool is_signed, is_float;
  uint32_t least, greatest;  // As bits.
};

constexpr Kind kKinds[] = {
    {ffi::F16, true, true, 0xfc00, 0x7c00},         {ffi::BF16, true, true, 0xff80, 0x7f80},
    {ffi::F32, true, true, 0xff800000, 0x7f800000}, {ffi::S16, true, false, 0x8000, 0x7fff},
    {ffi::S32, true, false, 0x80000000, INT32_MAX}, {ffi::U16, false, false, 0, UINT16_MAX},
    {ffi::U32, false, false, 0, UINT32_MAX},
};

ffi::Error Execute(gpu::Stream stream, ffi::AnyBuffer operand, ffi::RemainingArgs optional,
                   ffi::Result<ffi::AnyBuffer> values, ffi::ResultBuffer<ffi::S32> indices,
                   ffi::ResultBuffer<ffi::U8> scratch, bool largest, bool sorted) {
  const Kind* kind = std::ranges::find(kKinds, operand.element_type(), &Kind::type);
  if (kind == std::end(kKinds) || values->element_type() != operand.element_type()) {
    return InvalidArgument(kOp, "the operand and values must share a real type of 16 or 32 bits");
  }
  if (values->element_count() == 0) return ffi::Error::Success();

  const int64_t n = LastDimension(operand.dimensions());
  const int64_t k = LastDimension(values->dimensions());
  if (k < 1 || k > n || n > INT32_MAX) return InvalidArgument(kOp, "k <= n < 2**31 must hold");
  const size_t rows = operand.element_count() / n;
  const int64_t scratch_bytes = LastDimension(scratch->dimensions());
  if (values->element_count() != rows * k || indices->element_count() != rows * k ||
      scratch->element_count() != rows * scratch_bytes) {
    return InvalidArgument(kOp, "the results must have the operand's rows");
  }
  if (scratch_bytes != 0 &&
      (scratch_bytes | reinterpret_cast<intptr_t>(scratch->typed_data())) % 16 != 0) {
    return InvalidArgument(kOp, "scratch rows must be 16-byte aligned");
  }

  const int32_t* lengths = nullptr;
  if (!optional.empty()) {
    const auto buffer = optional.get<ffi::Buffer<ffi::S32>>(0);
    if (optional.size() > 1 || !buffer.has_value() || buffer->element_count() != rows) {
      return InvalidArgument(kOp, "lengths must be one int32 for each row");
    }
    lengths = buffer->typed_data();
  }

  const auto element_bytes = static_cast<int>(ffi::ByteWidth(operand.element_type()));
  const select::Rows view = {
      .input = operand.untyped_data(),
      .lengths = lengths,
      .rows = static_cast<int64_t>(rows),
      .n = static_cast<uint32_t>(n),
      .element_bytes = element_bytes,
      .ordering = select::Ordering::Of(element_bytes, kind->is_signed, kind->is_float, largest),
      .filler = largest ? kind->least : kind->greatest,
      .sorted = sorted,
  };
  auto* bytes = static_cast<std::byte*>(scratch->untyped_data());
  const Problem problem = {
      view,         static_cast<uint32_t>(k), values->untyped_data(), indices->typed_data(), bytes,
      scratch_bytes};
  return ToError(kOp, TopK(problem, stream));
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<gpu::Stream>>()
      .Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .Ret<ffi::AnyBuffer>()
      .Ret<ffi::Buffer<ffi::S32>>()
      .Ret<ffi::Buffer<ffi::U8>>()
      .Attr<bool>("largest");
}

constexpr auto kExecuteSorted = [](auto... arguments) { return Execute(arguments..., true); };

HALFOPS_CUSTOM_CALL(jax_halfops_top_k_v1, kExecuteSorted, Binding());
HALFOPS_CUSTOM_CALL(jax_halfops_top_k_v2, Execute, Binding().Attr<bool>("sorted"));

}  // namespace
}  // namespace halfops::top_k
