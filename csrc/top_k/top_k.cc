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

bool OutgrowsCache(const Problem& problem, const gpu::Device& device) {
  constexpr int64_t kCacheShare = 256 << 10;  // About the L2 that each multiprocessor has.
  return problem.rows * problem.n * problem.element_bytes > device.multiprocessors * kCacheShare;
}

bool IsShort(const Problem& problem, const gpu::Device& device) {
  if (problem.k > kShortRowMaxK || Span(problem) > kShortRowMaxSpan) return false;
  // A network's work for each element grows with k, while a warp's selection costs the same for
  // any row of up to kWarpKeys. This is where they cross.
  const uint32_t kept = std::bit_ceil(problem.k);
  const bool half = problem.element_bytes == 2;
  if (problem.n <= (half ? 18000 : 8000) / (kept + 8)) return true;
  // The smallest networks keep up with memory, unless a few long rows leave most of the GPU idle.
  const bool spread = 4 * problem.rows >= device.multiprocessors || problem.n * kept <= kBlockKeys;
  return problem.k <= (half ? 4 : 2) && spread;
}

// More lanes to a row make wider loads and fill the GPU, but each doubling adds a merge.
int ShortRowLanes(const Problem& problem, const gpu::Device& device) {
  const uint32_t pieces = CeilDiv(problem.n, kPiece);
  const int64_t resident = int64_t{device.multiprocessors} * kResidentThreads;
  const int most = problem.k <= kBlockNetworkMaxK ? kMaxThreads : gpu::kLanes;
  int lanes = pieces >= 8 ? 2 : 1;
  for (; lanes < most; lanes *= 2) {
    const bool in_warp = lanes < gpu::kLanes;
    const bool idle = problem.rows * lanes < resident / (in_warp ? 8 : 2);
    const uint32_t worth_sharing = idle ? (in_warp ? 2 : 4) : (in_warp ? 24 : 64);
    if (pieces < worth_sharing * lanes) break;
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
  const bool half = problem.element_bytes == 2;
  // Such a problem is over so soon that latency counts, not instructions.
  const bool brief = held <= kBlockKeys / 2 &&
                     problem.rows * held <= int64_t{device.multiprocessors} * kBlockKeys / 2;

  // Maxima cost a second selection, which must pay for itself in the keys that it saves.
  const uint32_t worthwhile =
      half ? std::max(2048U, 16 * problem.k) : std::max(3072U, 12 * problem.k);
  if (brief || held <= std::min(kBlockKeys, worthwhile)) {
    // Two words to a thread share each round's overhead, but take longer.
    const int words = half && held > kWarpKeys && !brief ? 2 : 1;
    return {{span, 0, 0}, false, BlockThreads(problem, held, words), words};
  }

  const Pyramid pyramid = BlockPyramid(problem, span);
  const uint32_t keys = std::max(pyramid.Count(pyramid.top, span), problem.k << pyramid.shift);
  const Descent descent = {pyramid, false, BlockThreads(problem, keys, 1), 1};

  // With enough rows, each block streams its own, which saves a launch and the trip to scratch.
  // More threads keep fewer rows in flight, so that the winning groups are still in the L2 cache;
  // fewer leave room for other blocks to stream while this one selects.
  const auto streamers =
      static_cast<int>(std::min(256U, std::bit_floor((span + kOverhang) / (half ? 128 : 64))));
  const Descent streaming = {pyramid, true, std::max(descent.threads, streamers), 1};
  const bool fits = pyramid.top == 1 && DescentSharedBytes(problem, streaming) <=
                                            static_cast<size_t>(device.shared_bytes);
  const bool busy = 2 * problem.rows >= int64_t{3} * device.multiprocessors;
  return fits && busy ? streaming : descent;
}

Status RunDescent(const Problem& problem, const gpu::Device& device, gpu::Stream stream) {
  const Descent descent = PlanDescent(problem, device);
  if (!descent.streams) {
    HALFOPS_RETURN_IF_ERROR(CheckScratch(problem, PyramidBytes(problem, descent.pyramid)));
    HALFOPS_RETURN_IF_ERROR(
        LaunchMaxima(problem, descent.pyramid, OutgrowsCache(problem, device), stream));
  }
  return LaunchDescent(problem, descent, stream);
}

// When selection would drop few elements, its launches cost more than sorting them. That takes
// more scratch than a row is sure to have.
bool SortsWholeRows(const Problem& problem, const gpu::Device& device) {
  const int64_t dropped = problem.rows * (problem.n - problem.k);
  const int sides = problem.k < problem.n ? 2 : 1;
  return dropped <= int64_t{512} * device.multiprocessors * problem.element_bytes &&
         sides * MergeSort::SideBytes(problem.n) <= problem.scratch_bytes;
}

Status RunLargeK(const Problem& problem, const gpu::Device& device, gpu::Stream stream) {
  if (SortsWholeRows(problem, device)) return LaunchMergeSort(problem, {problem.n, 0, 0}, stream);

  // Groups of about sqrt(n / k) balance the two selections. Rows in the cache are cheap to reread.
  const int shift = std::min<int>(std::bit_width(problem.n / problem.k) / 2, Pyramid::kMaxShift);
  const bool grouped = shift >= Pyramid::kMinShift && OutgrowsCache(problem, device);
  const Pyramid pyramid(Span(problem), shift, grouped ? 1 : 0);
  const uint32_t keys =
      grouped ? std::max(pyramid.Count(1, pyramid.span), problem.k << shift) : pyramid.span;
  const auto parts = static_cast<int>(
      std::min<int64_t>({CeilDiv(keys, RadixSelect::kTile), RadixSelect::kMaxParts,
                         CeilDiv(int64_t{8} * device.multiprocessors, problem.rows)}));

  const int64_t winners = PyramidBytes(problem, pyramid);
  const int64_t spare = winners + RoundUp(int64_t{4} * problem.k, 16);
  const int64_t state = spare + MergeSort::SideBytes(problem.k);
  HALFOPS_RETURN_IF_ERROR(CheckScratch(problem, state + RadixSelect::StateBytes(parts)));

  HALFOPS_RETURN_IF_ERROR(LaunchMaxima(problem, pyramid, true, stream));
  for (int level = pyramid.top; level >= 0; --level) {
    // Until the sort, its spare room holds the winning groups.
    const RadixSelect select = {pyramid, level, parts, spare, level == 0 ? winners : spare, state};
    HALFOPS_RETURN_IF_ERROR(LaunchRadixSelect(problem, select, stream));
  }
  return LaunchMergeSort(problem, {problem.k, winners, spare}, stream);
}

}  // namespace

Status TopK(const Problem& problem, gpu::Stream stream) {
  gpu::Device device = {};
  HALFOPS_RETURN_IF_ERROR(gpu::CurrentDevice(device));
  if (IsShort(problem, device))
    return LaunchShortRows(problem, ShortRowLanes(problem, device), stream);
  if (problem.k <= kBlockMaxK) return RunDescent(problem, device, stream);
  return RunLargeK(problem, device, stream);
}

}  // namespace halfops::top_k
