// The swizzle of operands in shared memory, for NVIDIA's tensor cores.
#pragma once

#include <algorithm>
#include <cstdint>

#include "device/chunks.h"
#include "gpu/mma.h"

namespace halfops {

// A thread's chunk among rows of kRowChunks chunks. They have TMA's swizzle for rows of that width,
// which spreads the same chunk of eight neighbouring rows over all banks.
template <int kRowChunks>
class SwizzledChunk {
 public:
  // The offset is hidden, or the compiler would work it out again at each use.
  HALFOPS_DEVICE SwizzledChunk(int row, int chunk)
      : offset_(gpu::Opaque((row * kRowChunks + (chunk ^ Swizzle(row))) * kChunkBytes)) {}

  // Of the chunk that lies so far from this one. Neither distance may share a bit with its
  // position.
  HALFOPS_DEVICE uint32_t Offset(uint32_t down, uint32_t right = 0) const {
    return (offset_ ^ (right ^ Swizzle(down)) * kChunkBytes) + down * kRowChunks * kChunkBytes;
  }

 private:
  static constexpr uint32_t Swizzle(uint32_t row) {
    constexpr int kSpread = std::min(kRowChunks, 8);
    return row * kSpread / 8 % kSpread;
  }

  uint32_t offset_;
};

}  // namespace halfops
