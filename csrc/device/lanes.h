// A thread's place among the warps of its block, and sums across them.
#pragma once

#include <cstdint>

#include "gpu/vendor.h"

namespace halfops {

inline constexpr int kMaxWarps = 32;

HALFOPS_DEVICE int Lane() { return gpu::ThreadIndex() & (gpu::kLanes - 1); }
HALFOPS_DEVICE int Warps() { return static_cast<uint32_t>(gpu::ThreadCount()) / gpu::kLanes; }
// Through a shuffle, from which the compiler learns that branches on it keep the warp together.
HALFOPS_DEVICE int WarpIndex() { return gpu::Shuffle(gpu::ThreadIndex() / gpu::kLanes, 0); }

// The sum over every kStride-th of a run of neighbouring lanes. Both are powers of two.
template <int kStride>
HALFOPS_DEVICE float SumOfLanes(float sum, int lanes) {
#pragma unroll
  for (int distance = kStride; distance < gpu::kLanes; distance *= 2) {
    const float other = gpu::ShuffleXor(sum, distance);
    if (distance < lanes) sum += other;
  }
  return sum;
}

template <typename T>
HALFOPS_DEVICE T InclusiveLaneSum(T x) {
  const int lane = gpu::ThreadIndex() % gpu::kLanes;
#pragma unroll
  for (int distance = 1; distance < gpu::kLanes; distance *= 2) {
    const T below = gpu::ShuffleUp(x, distance);
    if (lane >= distance) x += below;
  }
  return x;
}

struct Prefix {
  uint32_t before;
  uint32_t total;
};

// Sums one number from each of the first `warps` warps. The whole block calls it; `slots` must not
// be written again before another barrier.
HALFOPS_DEVICE Prefix WarpPrefix(uint32_t x, int warps, uint32_t* slots) {
  const int lane = gpu::ThreadIndex() % gpu::kLanes;
  const int warp = gpu::ThreadIndex() / gpu::kLanes;
  if (lane == 0) slots[warp] = x;
  gpu::SyncBlock();
  const uint32_t theirs = lane < warps ? slots[lane] : 0;
  return {gpu::LaneSum(lane < warp ? theirs : 0), gpu::LaneSum(theirs)};
}

// The sum over this and all earlier threads, on the same terms.
HALFOPS_DEVICE uint32_t InclusiveBlockSum(uint32_t x, int warps, uint32_t* slots) {
  const uint32_t through = InclusiveLaneSum(x);
  return WarpPrefix(gpu::Shuffle(through, gpu::kLanes - 1), warps, slots).before + through;
}

}  // namespace halfops
