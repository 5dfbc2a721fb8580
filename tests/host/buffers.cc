// XLA packs buffers side by side and reuses them, which hides overruns and results that nobody
// wrote. This wrapper runs a handler on copies, each in a Memory of its own.
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "memory.h"
#include "wrap.h"
#include "xla/ffi/api/ffi.h"

namespace halfops::host {
namespace {

class Copies {
 public:
  // The buffers that the handler gets in place of these.
  std::vector<void*> Substitute(void** buffers, int64_t count, bool results) {
    std::vector<void*> substitutes;
    for (int64_t i = 0; i < count; ++i) {
      auto& buffer = *substitutes_.emplace_back(
          std::make_unique<XLA_FFI_Buffer>(*static_cast<XLA_FFI_Buffer*>(buffers[i])));
      const xla::ffi::AnyBuffer view(&buffer);
      const size_t bytes = view.size_bytes();
      const size_t offset = MisalignmentOf(buffer, xla::ffi::ByteWidth(view.element_type()));
      // A result that aliases an operand shares its copy.
      Copy& copy = copies_.try_emplace({buffer.data, bytes}, Memory(bytes, offset)).first->second;
      copy.result |= results;
      if (!results && bytes > 0) std::memcpy(copy.memory.data(), buffer.data, bytes);
      buffer.data = copy.memory.data();
      substitutes.push_back(&buffer);
    }
    return substitutes;
  }

  // Copies the results back. Returns what the handler did wrong, or null.
  const char* Finish() const {
    for (const auto& [original, copy] : copies_) {
      const auto [data, bytes] = original;
      if (copy.memory.Overrun()) return "a kernel wrote outside its buffers";
      if (bytes == 0) continue;
      if (copy.result) std::memcpy(data, copy.memory.data(), bytes);
      if (std::memcmp(data, copy.memory.data(), bytes) != 0) return "a kernel wrote to an operand";
    }
    return nullptr;
  }

 private:
  struct Copy {
    explicit Copy(Memory memory) : memory(std::move(memory)) {}

    Memory memory;
    bool result = false;
  };

  std::map<std::pair<void*, size_t>, Copy> copies_;
  std::vector<std::unique_ptr<XLA_FFI_Buffer>> substitutes_;
};

XLA_FFI_Error* RunOnCopies(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Copies copies;
  const auto operands = copies.Substitute(frame->args.args, frame->args.size, false);
  const auto results = copies.Substitute(frame->rets.rets, frame->rets.size, true);
  XLA_FFI_Error* const error = CallWith(handler, frame, operands, results);
  return error != nullptr ? error : ErrorOf(frame, copies.Finish());
}

}  // namespace

extern "C" [[gnu::visibility("default")]] XLA_FFI_Handler* halfops_wrap(XLA_FFI_Handler* handler) {
  return Wrap<RunOnCopies>(handler);
}

}  // namespace halfops::host
