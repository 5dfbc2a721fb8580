// Chooses the kernels for a shape. Every choice gives the same bits.
#include "top_k/top_k.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "gpu/status.h"
#include "gpu/types.h"
#include "gpu/vendor.h"
#include "top_k/launchers.h"

namespace halfops::top_k {
namespace {

constexpr uint32_t kWarpKeys = gpu::kLanes * kWordKeys;
constexpr int kResidentThreads = 1024;  // On a multiprocessor, at the kernels' 64 registers.

// The most positions that a row has: its elements, and those before it in its first 16 bytes.
uint32_t Span(const Problem& problem) {
  const uintptr_t stride = problem.rows > 1 ? uintptr_t{problem.n} * problem.element_bytes : 0;
  const bool aligned = (reinterpret_cast<uintptr_t>(problem.input) | stride) % 16 == 0;
  return problem.n + (aligned ? 0 : (16 / problem.element_bytes) - 1);
}

Status CheckScratch(const Problem& problem, int64_t bytes) {
  if (bytes <= problem.scratch_bytes) return {};
  return Status::Error("a row needs " + std::to_string(bytes) + " bytes of scratch, but has " +
                       std::to_string(problem.scratch_bytes));
}

int64_t PyramidBytes(const Problem& problem, Pyramid pyramid) {
  return int64_t{pyramid.ends[pyramid.top]} * problem.element_bytes;
}

// A network's work for each element grows with k, while a warp's selection costs the same for any
// row of up to kWarpKeys. This is where they cross.
bool IsShort(const Problem& problem) {
  if (problem.k > kShortRowMaxK) return false;
  return problem.n <= (problem.element_bytes == 2 ? 18000 : 7000) / (std::bit_ceil(problem.k) + 8);
}

// More lanes to a row make wider loads and fill the GPU, but each doubling adds a merge.
int ShortRowLanes(const Problem& problem, const gpu::Device& device) {
  const uint32_t pieces = CeilDiv(problem.n, kPiece);
  const int64_t resident = int64_t{device.multiprocessors} * kResidentThreads;
  int lanes = 1;
  while (lanes < gpu::kLanes && 2U * lanes <= pieces &&
         (pieces >= 24U * lanes || (lanes == 1 && pieces >= 8) ||
          problem.rows * lanes < resident / 8)) {
    lanes *= 2;
  }
  return lanes;
}

// The pyramid with the fewest levels that a block can descend, and then the fewest warps of keys.
Pyramid BlockPyramid(const Problem& problem, uint32_t span) {
  Pyramid best(span, 0, 0);
  uint32_t least = UINT32_MAX;
  for (int shift = Pyramid::kMinShift;
       shift <= Pyramid::kMaxShift && problem.k << shift <= kBlockKeys; ++shift) {
    Pyramid pyramid(span, shift, 1);
    while (pyramid.Count(pyramid.top, span) > kBlockKeys) pyramid = {span, shift, pyramid.top + 1};
    const uint32_t cost = (pyramid.top * kBlockKeys) +
                          CeilDiv(pyramid.Count(pyramid.top, span), kWarpKeys) +
                          (pyramid.top * CeilDiv(problem.k << shift, kWarpKeys));
    if (cost < least) {
      best = pyramid;
      least = cost;
    }
  }
  return best;
}

// Enough to hold `keys`, and to sort k.
int BlockThreads(const Problem& problem, uint32_t keys, int words) {
  const uint32_t sorting = CeilDiv(std::bit_ceil(problem.k), kSortedPerThread);
  return static_cast<int>(
      RoundUp(std::max(CeilDiv(keys, words * kWordKeys), sorting), gpu::kLanes));
}

Descent PlanDescent(const Problem& problem, const gpu::Device& device) {
  const uint32_t span = Span(problem);
  const uint32_t held = std::max(span, kOverhang + 1) - kOverhang;
  const bool few_rows = problem.rows <= device.multiprocessors;
  const bool half = problem.element_bytes == 2;

  // Maxima cost a second selection, which must pay for itself in keys or, for few rows, in latency.
  const uint32_t worthwhile = std::max(few_rows ? 16384U : 3072U, (half ? 16 : 12) * problem.k);
  if (held <= std::min(kBlockKeys, worthwhile)) {
    // Two words to a thread share each round's overhead, but take longer.
    const int words = half && held > kWarpKeys && !few_rows ? 2 : 1;
    return {{span, 0, 0}, false, BlockThreads(problem, held, words), words};
  }

  const Pyramid pyramid = BlockPyramid(problem, span);
  const uint32_t keys = std::max(pyramid.Count(pyramid.top, span), problem.k << pyramid.shift);
  const Descent descent = {pyramid, false, BlockThreads(problem, keys, 1), 1};

  // With enough rows, each block streams its own, which saves a launch and the trip to scratch.
  // Large blocks keep few rows in flight, so that the winning groups are still in the L2 cache;
  // two to a multiprocessor let one stream while the other selects.
  const uint32_t most =
      problem.rows <= device.multiprocessors ? kResidentThreads : kResidentThreads / 2;
  const auto streamers =
      static_cast<int>(std::min(most, std::bit_floor((span + kOverhang) / (half ? 128 : 64))));
  const Descent streaming = {pyramid, true, std::max(descent.threads, streamers), 1};
  const bool fits = pyramid.top == 1 && DescentSharedBytes(problem, streaming) <=
                                            static_cast<size_t>(device.shared_bytes);
  const bool busy = 4 * problem.rows >= 3 * device.multiprocessors;
  return fits && busy ? streaming : descent;
}

Status RunDescent(const Problem& problem, Descent descent, gpu::Stream stream) {
  if (!descent.streams) {
    HALFOPS_RETURN_IF_ERROR(CheckScratch(problem, PyramidBytes(problem, descent.pyramid)));
    HALFOPS_RETURN_IF_ERROR(LaunchMaxima(problem, descent.pyramid, stream));
  }
  return LaunchDescent(problem, descent, stream);
}

Status RunLargeK(const Problem& problem, const gpu::Device& device, gpu::Stream stream) {
  // Groups of about sqrt(n / k) balance the two selections.
  const int shift = std::min<int>(std::bit_width(problem.n / problem.k) / 2, Pyramid::kMaxShift);
  const Pyramid pyramid(Span(problem), shift, shift >= Pyramid::kMinShift ? 1 : 0);
  const uint32_t keys = pyramid.top == 0
                            ? pyramid.span
                            : std::max(pyramid.Count(1, pyramid.span), problem.k << shift);
  const auto parts = static_cast<int>(
      std::min<int64_t>({CeilDiv(keys, RadixSelect::kTile), RadixSelect::kMaxParts,
                         CeilDiv(int64_t{8} * device.multiprocessors, problem.rows)}));

  const int64_t list_bytes = RoundUp(int64_t{4} * problem.k, 16);
  MergeSort sort = {};
  sort.winners = PyramidBytes(problem, pyramid);
  sort.indices = sort.winners + list_bytes;
  sort.values = sort.indices + list_bytes;
  const int64_t state = sort.values + list_bytes;
  HALFOPS_RETURN_IF_ERROR(CheckScratch(problem, state + RadixSelect::StateBytes(parts)));

  HALFOPS_RETURN_IF_ERROR(LaunchMaxima(problem, pyramid, stream));
  for (int level = pyramid.top; level >= 0 && problem.k < problem.n; --level) {
    // Until the sort, the room for its indices holds the winning groups.
    const int64_t winners = level == 0 ? sort.winners : sort.indices;
    HALFOPS_RETURN_IF_ERROR(
        LaunchRadixSelect(problem, {pyramid, level, parts, sort.indices, winners, state}, stream));
  }
  return LaunchMergeSort(problem, sort, stream);
}

}  // namespace

Status TopK(const Problem& problem, gpu::Stream stream) {
  gpu::Device device = {};
  HALFOPS_RETURN_IF_ERROR(gpu::CurrentDevice(device));
  if (IsShort(problem)) return LaunchShortRows(problem, ShortRowLanes(problem, device), stream);
  if (problem.k <= kBlockMaxK) return RunDescent(problem, PlanDescent(problem, device), stream);
  return RunLargeK(problem, device, stream);
}

}  // namespace halfops::top_k
