// The backward pass with the gradients of many biases, each shared by few elements. A block streams
// several whole entries, keeps their gradients in shared memory, and adds each column there.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "gelu/divisor.h"
#include "gelu/flat_pass.h"
#include "gelu/gelu.h"
#include "gelu/pass.h"
#include "gelu/sums.h"
#include "gpu/vendor.h"

namespace halfops::gelu {
namespace {

constexpr int kThreads = 256;
constexpr int kResidentBlocks = 6;
constexpr int kUsualTile = 4096;  // Smaller tiles leave threads idle; larger ones cost occupancy.

// A gap after every 32 floats spreads entries whose size is a power of two over the memory banks.
constexpr uint32_t Padded(uint32_t index) { return index + index / 32 * 4; }

template <typename P>
struct EntryArguments {
  FlatPass<P> flat;
  int64_t sum_count;
  int tile;  // In elements: whole entries.
  int sums_per_tile;
  int rows;
  int team;  // The lanes that add one column, a power of two.
  SmallDivisor n;
  Sums sums;
};

template <typename P>
HALFOPS_KERNEL(kThreads, kResidentBlocks)
void GeluEntries(EntryArguments<P> args) {
  const FlatPass<P>& flat = args.flat;
  auto* table = static_cast<float*>(gpu::SharedMemory());
  // A chunk that two tiles share is computed by both, and both store the same bits.
  const int64_t begin = int64_t{gpu::BlockIndex()} * args.tile;
  const auto lead = static_cast<int>(begin % P::kWidth);
  const int64_t start = begin - lead;
  const auto size = static_cast<int>(std::min<int64_t>(flat.size - start, lead + args.tile));
  const auto chunked = static_cast<int>(std::clamp<int64_t>(flat.chunked - start, 0, size));
#pragma unroll 1
  for (int i = gpu::ThreadIndex() * P::kWidth; i < chunked; i += kThreads * P::kWidth) {
    float results[P::kWidth] = {};
    flat.RunChunk(start + i, results);
    StoreFloats(table + Padded(i), results);
  }
#pragma unroll 1
  for (int i = chunked + gpu::ThreadIndex(); i < size; i += kThreads) {
    table[Padded(i)] = flat.RunElement(start + i);
  }
  gpu::SyncBlock();

  const int64_t first = int64_t{gpu::BlockIndex()} * args.sums_per_tile;
  const auto count =
      static_cast<int>(std::min<int64_t>(args.sum_count - first, args.sums_per_tile));
  const int shift = gpu::TrailingZeros(args.team);
  const int member = gpu::ThreadIndex() & (args.team - 1);
#pragma unroll 1
  for (int round = 0; round < count; round += kThreads >> shift) {
    const int index = round + (gpu::ThreadIndex() >> shift);
    const auto [entry, column] = args.n.Divide(index);
    float sum = 0;
    for (int row = member; index < count && row < args.rows; row += args.team) {
      sum += table[Padded(lead + (entry * args.rows + row) * args.n.value + column)];
    }
    for (int mask = args.team / 2; mask > 0; mask /= 2) sum += gpu::ShuffleXor(sum, mask);
    if (member == 0 && index < count) args.sums.Store(first + index, sum);
  }
}

}  // namespace

Status LaunchEntries(const Problem& problem, const BiasGradient& gradient, gpu::Stream stream) {
  return WithPass<true>(problem, [&]<typename P>(P pass) {
    const auto rows = static_cast<int>(problem.rows);
    const auto n = static_cast<int>(problem.n);
    const int most_lead = rows * n % P::kWidth == 0 ? 0 : P::kWidth - 1;
    const int entries = std::max(1, (kUsualTile - most_lead) / (rows * n));
    const int team = std::clamp(kThreads / (entries * n), 1, gpu::kLanes);
    const EntryArguments<P> arguments{
        .flat = FlatPass<P>::Of(pass, problem),
        .sum_count = problem.batch * n,
        .tile = entries * rows * n,
        .sums_per_tile = entries * n,
        .rows = rows,
        .team = static_cast<int>(std::bit_floor(static_cast<unsigned>(team))),
        .n = SmallDivisor::Of(n),
        .sums = {gradient.sums, gradient.dtype},
    };
    const gpu::Grid grid{CeilDiv(problem.batch, entries), kThreads,
                         sizeof(float) * Padded(RoundUp(most_lead + arguments.tile, P::kWidth))};
    return gpu::Launch(GeluEntries<P>, grid, stream, arguments);
  });
}

}  // namespace halfops::gelu
