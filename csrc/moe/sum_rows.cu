// A block sums one part of an expert's rows, in a strip of columns that has a chunk for each lane.
// Its warps take the rows in turn, and their sums are then added in a fixed order.
#include "gpu/mma.h"

#if HALFOPS_HAS_MMA
#include "moe/access.h"
#include "moe/sum_rows.h"
#include "ragged/groups.h"

namespace halfops::moe {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * gpu::kLanes;
constexpr int kStripColumns = gpu::kLanes * kChunkHalves;
static_assert(kStripColumns == kThreads);
constexpr int kLoadsInFlight = 8;  // Fewer leave memory idle; more cost occupancy.

using WarpSums = float[kWarps][kStripColumns];

struct Arguments {
  Product product;
  const float* shares;
  uint32_t parts, strips;
};

template <typename T, bool kAligned>
HALFOPS_KERNEL(kThreads, 3)
void SumRowsKernel(Arguments a) {
  const Problem& p = a.product.p;
  const uint32_t sum = gpu::BlockIndex() / a.strips;
  const auto left = static_cast<int>(gpu::BlockIndex() % a.strips) * kStripColumns;
  const auto group = static_cast<int>(sum / a.parts);
  const int listed = std::max(p.groups.sizes[group], 0);
  const int first = ragged::EndOfGroups(p, group);
  const int size = std::min(listed, p.m - first);
  const auto length = static_cast<int>(CeilDiv(static_cast<uint32_t>(size), a.parts));
  const int skipped = std::min(static_cast<int>(sum % a.parts) * length, size);
  const int end = first + std::min(skipped + length, size);

  const int column = left + Lane() * kChunkHalves;
  float sums[kChunkHalves] = {};
  for (int top = first + skipped + WarpIndex(); top < end && column < p.k;
       top += kWarps * kLoadsInFlight) {
    int sources[kLoadsInFlight];
    float shares[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = std::min(top + i * kWarps, end - 1);
      sources[i] = a.product.tokens == nullptr ? row : a.product.tokens[row];
      shares[i] = a.shares == nullptr ? 1 : a.shares[row];
    }
    Chunk x[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      x[i] = LoadHalves<kAligned>(static_cast<const T*>(p.rows.data) + int64_t{sources[i]} * p.k +
                                  column);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const bool exists = top + i * kWarps < end;
#pragma unroll
      for (int j = 0; j < kChunkHalves; ++j) {
        sums[j] = exists ? fmaf(shares[i], Unpack<T>(x[i], j), sums[j]) : sums[j];
      }
    }
  }

  auto& shared = *static_cast<WarpSums*>(gpu::SharedMemory());
  const int warp = gpu::ThreadIndex() / gpu::kLanes;
#pragma unroll
  for (int j = 0; j < kChunkHalves; ++j) shared[warp][Lane() * kChunkHalves + j] = sums[j];
  gpu::SyncBlock();
  if (left + gpu::ThreadIndex() >= p.k) return;
  float total = 0;
#pragma unroll
  for (const auto& each : shared) total += each[gpu::ThreadIndex()];
  static_cast<float*>(p.epilogue.out)[int64_t{sum} * p.k + left + gpu::ThreadIndex()] = total;
}

}  // namespace

Status SumRows(const Product& product, const float* shares, int parts, const Site& site) {
  const Problem& p = product.p;
  const Arguments a{product, shares, static_cast<uint32_t>(parts),
                    static_cast<uint32_t>(CeilDiv(p.k, kStripColumns))};
  const gpu::Grid grid{int64_t{p.groups.count} * parts * a.strips, kThreads, sizeof(WarpSums)};
  return WithHalfType(p.dtype, [&]<typename T>(T /*tag*/) {
    const auto kernel = site.IsAligned() ? SumRowsKernel<T, true> : SumRowsKernel<T, false>;
    return gpu::Launch(kernel, grid, site.stream, a);
  });
}

}  // namespace halfops::moe
#endif
