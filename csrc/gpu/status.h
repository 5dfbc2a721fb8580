// The outcome of a launcher. Handlers turn a failure into an XLA error that names the op.
#pragma once

#include <string>
#include <utility>

namespace halfops {

class [[nodiscard]] Status {
 public:
  Status() = default;
  static Status Error(std::string message) { return Status(std::move(message)); }

  bool ok() const { return message_.empty(); }
  const std::string& message() const { return message_; }

 private:
  explicit Status(std::string message) : message_(std::move(message)) {}

  std::string message_;
};

}  // namespace halfops

#define HALFOPS_RETURN_IF_ERROR(...)                                \
  do {                                                              \
    if (::halfops::Status outcome = (__VA_ARGS__); !outcome.ok()) { \
      return outcome;                                               \
    }                                                               \
  } while (false)
