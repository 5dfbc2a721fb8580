// Puts a test's code between XLA and our handlers.
#pragma once

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "settings.h"
#include "xla/ffi/api/c_api.h"

namespace halfops {

using Interceptor = XLA_FFI_Error*(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame);

// A handler that calls `kIntercept(handler, frame)`.
template <Interceptor* kIntercept>
XLA_FFI_Handler* Wrap(XLA_FFI_Handler* handler) {
  // A handler is a bare function pointer, so each needs a wrapper function of its own.
  constexpr size_t kMaxHandlers = 32;
  static std::vector<XLA_FFI_Handler*> handlers;
  const auto wrappers = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array<XLA_FFI_Handler*, kMaxHandlers>{[](XLA_FFI_CallFrame* frame) {
      const bool asks_for_metadata = frame->args.size + frame->rets.size == 0;
      return asks_for_metadata ? handlers[kIndex](frame) : kIntercept(handlers[kIndex], frame);
    }...};
  }(std::make_index_sequence<kMaxHandlers>());
  handlers.push_back(handler);
  return wrappers.at(handlers.size() - 1);
}

// Calls a handler with other buffers in place of the frame's.
inline XLA_FFI_Error* CallWith(XLA_FFI_Handler* handler, const XLA_FFI_CallFrame* frame,
                               std::vector<void*> operands, std::vector<void*> results) {
  XLA_FFI_CallFrame changed = *frame;
  changed.args.args = operands.data();
  changed.rets.rets = results.data();
  return handler(&changed);
}

// In bytes. Buffers of bytes are scratch, which is never a slice of anything.
inline size_t MisalignmentOf(const XLA_FFI_Buffer& buffer, size_t element_bytes) {
  return buffer.dtype == XLA_FFI_DataType_U8 ? 0 : halfops_misalignment * element_bytes;
}

// Null if `fault` is.
inline XLA_FFI_Error* ErrorOf(const XLA_FFI_CallFrame* frame, const char* fault) {
  if (fault == nullptr) return nullptr;
  XLA_FFI_Error_Create_Args arguments{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, fault,
                                      XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&arguments);
}

}  // namespace halfops
