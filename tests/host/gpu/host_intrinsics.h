// The intrinsics for the CPU. csrc/gpu/cuda_intrinsics.h and vendor.h document each function.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels call fmaf, not std::fmaf.

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "block.h"
#include "gpu/types.h"

#define HALFOPS_DEVICE inline
#ifdef __clang__  // For clang-tidy, which takes no template parameter in the attribute.
#define HALFOPS_KERNEL(threads, blocks)
#else
// Opens the kernel with a no-op instruction for each warp it allows, which host::Launch counts.
#define HALFOPS_KERNEL(threads, blocks) \
  __attribute__((patchable_function_entry((threads) / ::halfops::host::kLanes)))
#endif

namespace halfops::gpu {

// Threads and blocks.

inline int ThreadIndex() { return host::ThreadIndex(); }
inline int ThreadCount() { return host::ThreadCount(); }
inline uint32_t BlockIndex() { return host::BlockIndex(); }
inline void SyncBlock(host::Site site = {}) { host::SyncBlock(site); }
inline void* SharedMemory() { return host::SharedMemory(); }

inline uint32_t AtomicAdd(uint32_t* to, uint32_t x) {
  return std::atomic_ref(*to).fetch_add(x, std::memory_order_relaxed);
}

// Lanes.

using LaneMask = std::conditional_t<host::kLanes == 32, uint32_t, uint64_t>;

inline void SyncLanes(host::Site site = {}) { host::SyncLanes(site); }
inline LaneMask Ballot(bool vote, host::Site site = {}) {
  const auto votes = host::Gather(vote, site);
  LaneMask mask = 0;
  for (int lane = 0; lane < host::kLanes; ++lane) mask |= LaneMask{votes[lane]} << lane;
  return mask;
}
inline uint32_t LaneSum(uint32_t x, host::Site site = {}) {
  const auto all = host::Gather(x, site);
  return std::accumulate(all.begin(), all.end(), uint32_t{0});
}
template <typename T>
T LaneMax(T x, host::Site site = {}) {
  return std::ranges::max(host::Gather(x, site));
}

template <typename T>
T Shuffle(T x, int lane, host::Site site = {}) {
  static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8));
  return host::Gather(x, site)[lane & (host::kLanes - 1)];
}
template <typename T>
T ShuffleXor(T x, int mask, host::Site site = {}) {
  if (mask < 0 || mask >= host::kLanes) host::Fail("ShuffleXor leaves the warp", site);
  return Shuffle(x, ThreadIndex() ^ mask, site);
}
template <typename T>
T ShuffleUp(T x, int distance, host::Site site = {}) {
  const int lane = ThreadIndex() % host::kLanes;
  return Shuffle(x, lane < distance ? lane : lane - distance, site);
}

// Bits.

inline int PopCount(uint32_t x) { return std::popcount(x); }
inline int PopCount(uint64_t x) { return std::popcount(x); }
inline int LeadingZeros(uint32_t x) { return std::countl_zero(x); }
inline int TrailingZeros(uint32_t x) { return std::countr_zero(x); }

inline uint32_t FunnelShiftRight(uint32_t low, uint32_t high, int bits, host::Site site = {}) {
  if (bits < 0 || bits > 31) host::Fail("FunnelShiftRight takes 0 to 31 bits", site);
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> bits);
}
inline uint32_t SelectBits(uint32_t mask, uint32_t set, uint32_t clear) {
  return (set & mask) | (clear & ~mask);
}
inline uint32_t PermuteBytes(uint32_t low, uint32_t high, uint32_t selector, host::Site site = {}) {
  if ((selector & 0x8888) != 0) host::Fail("PermuteBytes takes nibbles from 0 to 7", site);
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t byte = selector >> (4 * i) & 7;
    result |= ((byte < 4 ? low : high) >> (byte % 4 * 8) & 0xff) << (8 * i);
  }
  return result;
}

template <typename T>
T Lesser(T a, T b, T greater) {
  return a - greater + b;
}

inline uint32_t MaxU16x2(uint32_t a, uint32_t b) {
  return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xffff, b & 0xffff);
}
inline uint32_t SignMask16x2(uint32_t x) { return (x >> 15 & 0x10001) * 0xffff; }

// Floating point.

inline float ToFloat(Half x) { return std::bit_cast<_Float16>(x); }

inline uint32_t RoundPair(Half /*tag*/, float low, float high) {
  const auto round = [](float x) -> uint32_t {
    return std::bit_cast<uint16_t>(static_cast<_Float16>(x));
  };
  return round(high) << 16 | round(low);
}
inline uint32_t RoundPair(BFloat16 /*tag*/, float low, float high) {
  return uint32_t{RoundBits(FloatBits(high)).bits} << 16 | RoundBits(FloatBits(low)).bits;
}

inline float FlushSubnormal(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
}
inline float FastExp2(float x) { return FlushSubnormal(std::exp2(FlushSubnormal(x))); }
inline float FastReciprocal(float x) { return FlushSubnormal(1 / FlushSubnormal(x)); }

// Global memory.

inline Chunk LoadChunk(const void* from, host::Site site = {}) {
  host::RequireAligned(from, site);
  return *static_cast<const Chunk*>(from);
}
inline Chunk LoadChunkOnce(const Chunk* from, host::Site site = {}) {
  return LoadChunk(from, site);
}

}  // namespace halfops::gpu
