// csrc/gpu/mma.h for the CPU; that file documents each function. As on real GPUs, only the layer
// with 32 lanes has them.
#pragma once

#include <array>
#include <cmath>
#include <type_traits>

#include "gpu/vendor.h"

#define HALFOPS_HAS_MMA (HALFOPS_LANES == 32)

#if HALFOPS_HAS_MMA
namespace halfops::gpu {

inline char* PinnedSharedMemory() { return static_cast<char*>(SharedMemory()); }

template <typename T>
T* Opaque(T* pointer) {
  return pointer;
}
inline uint32_t Opaque(uint32_t x) { return x; }

// Reads both ends, so that AddressSanitizer checks them.
inline void Prefetch(const void* from, uint32_t bytes, host::Site site = {}) {
  if (bytes == 0 || (reinterpret_cast<uintptr_t>(from) | bytes) % sizeof(Chunk) != 0) {
    host::Fail("Prefetch takes whole chunks", site);
  }
  const auto* run = static_cast<const volatile char*>(from);
  [[maybe_unused]] const int ends = run[0] + run[bytes - 1];
}

// On a GPU a copy may land at any time up to its wait. Here its destination turns to NaNs at once,
// and gets the data only at the wait, so a kernel that counts on either extreme goes wrong.
template <int kBytes, bool kCached>
void StartCopy(void* to, const void* from, host::Site site = {}) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % kBytes != 0) {
    host::Fail("StartCopy takes aligned addresses", site);
  }
  host::Copy copy{static_cast<uint32_t*>(to), kBytes / 4, {}};
  for (int i = 0; i < copy.words; ++i) {
    copy.data.word[i] = static_cast<const uint32_t*>(from)[i];
    copy.to[i] = UINT32_MAX;
  }
  host::QueueCopy(copy);
}

template <typename T>
T LoadConstant(const T* from) {
  return *from;
}

template <int kPrefetchedBytes = 128>
void StartCopyOrZero(void* to, const void* from, bool copies, host::Site site = {}) {
  constexpr Chunk kZeros{};
  StartCopy<sizeof(Chunk), false>(to, copies ? from : &kZeros, site);
}
inline void CommitCopies() { host::CommitCopies(); }
template <int kPending>
void AwaitCommitted() {
  for (host::Copy copy{}; host::TakeCopy(kPending, copy);) {
    for (int i = 0; i < copy.words; ++i) copy.to[i] = copy.data.word[i];
  }
}
inline void AwaitCopies() {
  CommitCopies();
  AwaitCommitted<0>();
}

template <typename T>
void StoreSharedIf(bool condition, T* to, T x) {
  if (condition) *to = x;
}

inline uint16_t HalfOfWord(uint32_t word, int half) { return word >> half * 16; }

inline uint16_t HalfOf(const Chunk& chunk, int index) {
  return chunk.word[index / 2] >> index % 2 * 16;
}

template <bool kTranspose>
Chunk LoadMatrices(const void* row, host::Site site = {}) {
  const auto rows = host::Gather(LoadChunk(static_cast<const Chunk*>(row), site), site);
  const int lane = ThreadIndex() % kLanes;
  Chunk result{};
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int half = 0; half < 2; ++half) {
      const int r = lane / 4;
      const int c = lane % 4 * 2 + half;
      const uint32_t x = HalfOf(rows[8 * matrix + (kTranspose ? c : r)], kTranspose ? r : c);
      result.word[matrix] |= x << 16 * half;
    }
  }
  return result;
}

// The two halves of a word, or its float rounded to TF32 and a zero.
template <typename T>
std::array<float, 2> FactorsOf(uint32_t word) {
  if constexpr (std::is_same_v<T, float>) {
    const bool is_finite = (word & 0x7f800000) != 0x7f800000;
    return {FloatFromBits(is_finite ? (word + 0x1000) & ~0x1fffU : word), 0};
  } else {
    return {ToFloat(T{static_cast<uint16_t>(word)}), ToFloat(T{static_cast<uint16_t>(word >> 16)})};
  }
}

// Its callers only multiply or only add, so that the float is rounded just once.
template <typename T>
uint32_t FmaPairs(T tag, uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int i) {
    return std::fma(FactorsOf<T>(a)[i], FactorsOf<T>(b)[i], FactorsOf<T>(c)[i]);
  };
  return RoundPair(tag, half(0), half(1));
}

// Like a tensor core, it truncates, so a long sum of one sign falls short here too.
template <typename T>
void MultiplyAdd(T /*tag*/, const Chunk& a, uint32_t b_left, uint32_t b_right, float (&d)[4],
                 host::Site site = {}) {
  struct Words {
    Chunk a, b;
  };
  const auto lanes = host::Gather(Words{a, {{b_left, b_right}}}, site);
  const int lane = ThreadIndex() % kLanes;
  for (int i = 0; i < 4; ++i) {
    const int column = lane % 4 * 2 + i % 2;
    double exact = d[i];
    for (int word = 0; word < 8; ++word) {
      const auto x = FactorsOf<T>(lanes[lane / 4 * 4 + word % 4].a.word[word / 4 * 2 + i / 2]);
      const auto y = FactorsOf<T>(lanes[column * 4 + word % 4].b.word[word / 4]);
      exact += double{x[0]} * y[0] + double{x[1]} * y[1];
    }
    d[i] = static_cast<float>(exact);
    if (std::isfinite(d[i]) && std::abs(d[i]) > std::abs(exact)) d[i] = std::nextafter(d[i], 0.0F);
  }
}

}  // namespace halfops::gpu
#endif
