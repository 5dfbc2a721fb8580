// csrc/gpu/mma.h for the CPU; that file documents each function. As on real GPUs, only the layer
// with 32 lanes has them.
#pragma once

#include "gpu/vendor.h"

#define HALFOPS_HAS_MMA (HALFOPS_LANES == 32)

#if HALFOPS_HAS_MMA
namespace halfops::gpu {

inline void StartCopy(Chunk* to, const Chunk* from, host::Site site = {}) {
  host::RequireAligned(to, site);
  *to = LoadChunk(from, site);
}
inline void AwaitCopies() {}

template <typename T>
void StoreSharedIf(bool condition, T* to, T x) {
  if (condition) *to = x;
}

inline uint16_t HalfOf(const Chunk& chunk, int index) {
  return chunk.word[index / 2] >> index % 2 * 16;
}

inline Chunk LoadMatrices(const Chunk* row, bool transpose, host::Site site = {}) {
  const auto rows = host::Gather(LoadChunk(row, site), site);
  const int lane = ThreadIndex() % kLanes;
  Chunk result{};
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int half = 0; half < 2; ++half) {
      const int r = lane / 4;
      const int c = lane % 4 * 2 + half;
      const uint32_t x = HalfOf(rows[8 * matrix + (transpose ? c : r)], transpose ? r : c);
      result.word[matrix] |= x << 16 * half;
    }
  }
  return result;
}

template <typename T>
void MultiplyAdd(T /*tag*/, const Chunk& a, uint32_t b_left, uint32_t b_right, float (&sum)[4],
                 host::Site site = {}) {
  struct Factors {
    Chunk a, b;
  };
  const auto lanes = host::Gather(Factors{a, {{b_left, b_right}}}, site);
  const int lane = ThreadIndex() % kLanes;
  for (int i = 0; i < 4; ++i) {
    const int column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      const int holder = k % 8 / 2;
      const T x{HalfOf(lanes[lane / 4 * 4 + holder].a, (k / 8 * 2 + i / 2) * 2 + k % 2)};
      const T y{HalfOf(lanes[column * 4 + holder].b, k / 8 * 2 + k % 2)};
      sum[i] += ToFloat(x) * ToFloat(y);
    }
  }
}

}  // namespace halfops::gpu
#endif
