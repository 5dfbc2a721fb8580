// Either pass as one stream. Blocks take tiles of the flattened array, so accesses are 16 bytes
// wide whatever the row length; only the bias, which the caches hold, has to follow the rows.
#include <algorithm>
#include <cstdint>

#include "gelu/divisor.h"
#include "gelu/gelu.h"
#include "gelu/pass.h"
#include "gpu/packed.h"
#include "gpu/vendor.h"

namespace halfops::gelu {
namespace {

// A thread takes one chunk. That needs so few registers that a multiprocessor fills with threads,
// which hides latency better than several chunks each.
constexpr int kThreads = 256;
constexpr int kResidentBlocks = 6;
template <typename P>
constexpr int kTile = kThreads * P::kWidth;

// A longer row may push its bias out of the cache before the next row needs it, so that many rows
// advance together.
constexpr int64_t kLongestCachedRow = 1 << 19;
constexpr int64_t kMostRowsTogether = 64;

// Runs of one length that tile the array: its rows, or its entries, whose rows share a bias.
struct Runs {
  Divisor length;
  uint32_t starts;  // Bit i is set if a run starts i elements after another.

  static Runs Of(int64_t length) {
    uint32_t starts = 0;
    for (int64_t i = 0; i < 32; i += length) starts |= 1U << i;
    return {Divisor::Of(length), starts};
  }

  // Likewise, but counted from the element at `offset` in a run, whose own bit is clear.
  HALFOPS_DEVICE uint32_t StartsAfter(int64_t offset) const {
    return length.value - offset < 32 ? starts << (length.value - offset) : 0;
  }
};

template <typename P>
struct FlatArguments {
  P pass;
  int64_t size;
  int64_t chunked;  // The elements before this one are accessed as chunks.
  Runs rows;
  Runs entries;
  Divisor rows_together;
  Divisor tiles_per_row;
  bool batched;
  bool bias_aligned;  // Each chunk's bias is a chunk too.
};

// The bias of kCount neighbours, the first of which is element `at`.
template <int kCount, typename P>
HALFOPS_DEVICE gpu::Chunk LoadBias(const FlatArguments<P>& args, int64_t at) {
  using T = P::Element;
  // Adding -0 changes nothing, not even the sign of a zero.
  constexpr uint32_t kNone = sizeof(T) == 4 ? 0x80000000U : 0x80008000U;
  if (args.pass.arrays.bias == nullptr) return {{kNone, kNone, kNone, kNone}};

  const int64_t n = args.rows.length.value;
  const int64_t column = args.rows.length.Divide(at).remainder;
  const T* from = args.pass.arrays.bias + column;
  uint32_t entry_starts = 0;
  if (args.batched) {
    const auto [entry, offset] = args.entries.length.Divide(at);
    from += entry * n;
    entry_starts = args.entries.StartsAfter(offset);
  }
  if (kCount > 1 && args.bias_aligned) {
    return gpu::LoadChunk(reinterpret_cast<const gpu::Chunk*>(from));
  }
  // A new row goes back to the start of the bias; a new entry's bias is the next in memory.
  const uint32_t returns = args.rows.StartsAfter(column) & ~entry_starts;
  T elements[P::kWidth] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if ((returns >> i & 1) != 0) from -= n;
    elements[i] = from[i];
  }
  return gpu::Pack(elements);
}

template <typename P>
HALFOPS_DEVICE int64_t TileIndex(const FlatArguments<P>& args) {
  if (args.rows_together.value == 1) return gpu::BlockIndex();
  const auto [rest, row] = args.rows_together.Divide(gpu::BlockIndex());
  const auto [band, tile] = args.tiles_per_row.Divide(rest);
  return (band * args.rows_together.value + row) * args.tiles_per_row.value + tile;
}

template <typename P>
HALFOPS_KERNEL(kThreads, kResidentBlocks)
void GeluFlat(FlatArguments<P> args) {
  const int64_t start = TileIndex(args) * kTile<P>;
  if (const int64_t at = start + int64_t{gpu::ThreadIndex()} * P::kWidth; at < args.chunked) {
    const Loaded<gpu::Chunk> loaded = args.pass.LoadChunk(at);
    float unused[P::kWidth] = {};
    args.pass.StoreChunk(at, loaded, LoadBias<P::kWidth>(args, at), unused);
  }

  // The array's last few elements, or all of a misaligned one.
  if (start + kTile<P> <= args.chunked) return;
  const int64_t end = std::min(start + kTile<P>, args.size);
#pragma unroll 1
  for (int64_t at = std::max(start, args.chunked) + gpu::ThreadIndex(); at < end; at += kThreads) {
    const float bias = gpu::Unpack<typename P::Element>(LoadBias<1>(args, at), 0);
    args.pass.StoreElement(at, args.pass.LoadElement(at), bias, true);
  }
}

}  // namespace

Status LaunchFlat(const Problem& problem, gpu::Stream stream) {
  const auto launch = [&]<typename P>(P pass) {
    const int64_t size = problem.batch * problem.rows * problem.n;
    const int64_t tiles_per_row = CeilDiv(problem.n, kTile<P>);
    const bool long_bias = pass.arrays.bias != nullptr && problem.n > kLongestCachedRow;
    const int64_t together = long_bias ? std::min(problem.rows, kMostRowsTogether) : 1;
    const int64_t band = together > 1 ? together * tiles_per_row : 1;
    const FlatArguments<P> arguments{
        .pass = pass,
        .size = size,
        .chunked = AreChunkAligned(problem.arrays) ? size - size % P::kWidth : 0,
        .rows = Runs::Of(problem.n),
        .entries = Runs::Of(problem.rows * problem.n),
        .rows_together = Divisor::Of(together),
        .tiles_per_row = Divisor::Of(tiles_per_row),
        .batched = problem.batch > 1,
        .bias_aligned = IsBiasChunkAligned(problem),
    };
    const gpu::Grid grid{RoundUp(CeilDiv(size, kTile<P>), band), kThreads};
    return gpu::Launch(GeluFlat<P>, grid, stream, arguments);
  };
  return problem.arrays.cotangent != nullptr ? WithPass<true>(problem, launch)
                                             : WithPass<false>(problem, launch);
}

}  // namespace halfops::gelu
