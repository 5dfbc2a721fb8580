// Stands for device memory: full of garbage, and no longer than asked. AddressSanitizer sees any
// access past its end; other builds see writes there.
#pragma once

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

namespace halfops::host {

class Memory {
 public:
  // The data start `offset` bytes past a multiple of 256.
  Memory(size_t bytes, size_t offset) : start_(kFenceBytes + offset), end_(start_ + bytes) {
    void* storage = nullptr;
    if (posix_memalign(&storage, 256, end_ + kFenceBytes) != 0) throw std::bad_alloc();
    storage_.reset(static_cast<uint8_t*>(storage));
    std::memset(storage, kFence, end_ + kFenceBytes);
    // Huge keys and NaNs at times, other huge numbers at others.
    static constexpr uint8_t kGarbage[] = {0xff, 0x7b, 0xd7};
    static size_t turn = 0;
    std::memset(data(), kGarbage[turn++ % std::size(kGarbage)], bytes);
    if constexpr (HALFOPS_SANITIZE_ADDRESS) __asan_poison_memory_region(storage, start_);
  }

  uint8_t* data() const { return storage_.get() + start_; }
  size_t size() const { return end_ - start_; }

  bool Overrun() const {
    const auto broken = [](const uint8_t* fence) {
      return std::any_of(fence, fence + kFenceBytes, [](uint8_t byte) { return byte != kFence; });
    };
    return broken(data() - kFenceBytes) || broken(data() + size());
  }

 private:
  static constexpr size_t kFenceBytes = HALFOPS_SANITIZE_ADDRESS ? 0 : 1024;
  static constexpr uint8_t kFence = 0x7e;

  size_t start_;
  size_t end_;
  std::unique_ptr<uint8_t, decltype(&std::free)> storage_{nullptr, std::free};
};

}  // namespace halfops::host
