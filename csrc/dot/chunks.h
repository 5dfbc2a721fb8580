// 16-byte accesses to rows of halves that start at any even address.
#pragma once

#include <cstdint>

#include "gpu/vendor.h"

namespace halfops::dot {

using gpu::Chunk;
inline constexpr int kChunkBytes = sizeof(Chunk);
inline constexpr int kChunkHalves = kChunkBytes / 2;

template <typename T>
HALFOPS_DEVICE const T* At(uintptr_t address) {
  return reinterpret_cast<const T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// The bytes by which `pointer` is past a chunk boundary.
HALFOPS_DEVICE int PhaseOf(const void* pointer) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(pointer) % kChunkBytes);
}

// The bits of a word's first `count` halves, where `count` may be any number.
HALFOPS_DEVICE uint32_t MaskOfFirst(int count) {
  if (count > 1) return ~0U;
  return count > 0 ? 0xffffU : 0;
}

// The chunk that starts `phase` bytes into `low` and runs on into `high`. Selects, since an index
// would move the words to local memory.
HALFOPS_DEVICE Chunk Straddle(const Chunk& low, const Chunk& high, int phase) {
  uint32_t words[8] = {low.word[0],  low.word[1],  low.word[2],  low.word[3],
                       high.word[0], high.word[1], high.word[2], high.word[3]};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (phase & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (phase & 4) != 0 ? words[i + 1] : words[i];
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    chunk.word[i] = gpu::FunnelShiftRight(words[i], words[i + 1], (phase & 2) * 8);
  }
  return chunk;
}

}  // namespace halfops::dot
