// jax_halfops_sample_v1(logits[..., n], options[..., 6]) {draws}
//     -> tokens[..., 1], cutoffs[..., 1]
#include "handler.h"
#include "sample/sample.h"

namespace halfops::sample {
namespace {

constexpr const char* kOp = "sample";

ffi::Error Execute(gpu::Stream stream, ffi::AnyBuffer logits, ffi::Buffer<ffi::U32> options,
                   ffi::ResultBuffer<ffi::S32> tokens, ffi::ResultBuffer<ffi::S32> cutoffs,
                   bool draws) {
  const std::optional<DType> dtype = ToDType(logits.element_type());
  if (!dtype) return InvalidArgument(kOp, "takes float16, bfloat16 or float32");
  const int64_t n = logits.dimensions().size() == 0 ? 0 : logits.dimensions().back();
  if (n < 1 || n > kMaxVocabulary) return InvalidArgument(kOp, "takes from 1 to 2^23 tokens");
  const size_t rows = logits.element_count() / n;
  if (options.size_bytes() != rows * sizeof(Options) || tokens->element_count() != rows ||
      cutoffs->element_count() != rows) {
    return InvalidArgument(kOp, "the shapes do not agree");
  }
  const Sampling sampling{logits.untyped_data(),
                          static_cast<Options*>(options.untyped_data()),
                          tokens->typed_data(),
                          cutoffs->typed_data(),
                          static_cast<int64_t>(rows),
                          static_cast<int>(n),
                          draws};
  return ToError(kOp, Sample(*dtype, sampling, stream));
}

HALFOPS_CUSTOM_CALL(jax_halfops_sample_v1, Execute,
                    ffi::Ffi::Bind()
                        .Ctx<ffi::PlatformStream<gpu::Stream>>()
                        .Arg<ffi::AnyBuffer>()
                        .Arg<ffi::Buffer<ffi::U32>>()
                        .Ret<ffi::Buffer<ffi::S32>>()
                        .Ret<ffi::Buffer<ffi::S32>>()
                        .Attr<bool>("draws"));

}  // namespace
}  // namespace halfops::sample
