// Short rows and small k, as in expert routers. A few lanes share a row; each keeps its kKept best
// in registers through a min/max network, and then they merge. The data never affects the time.
#include <bit>
#include <cstdint>

#include "gpu/vendor.h"
#include "top_k/keys.h"
#include "top_k/launchers.h"
#include "top_k/network.h"
#include "top_k/row.h"

namespace halfops::top_k {
namespace {

constexpr int kThreads = 128;

struct Arguments {
  Problem problem;
  int lane_shift;
};

template <typename Bits, int kKept>
HALFOPS_DEVICE void Absorb(Ranked<Bits> (&best)[kKept], const Row<Bits>& row, uint32_t at,
                           Piece<Bits> piece, uint32_t flip) {
  Ranked<Bits> ranked[kPiece];
#pragma unroll
  for (int w = 0; w < Piece<Bits>::kWords; ++w) {
    const uint32_t keys = ToKeys<Bits>(piece.word[w], flip);
    if constexpr (kIsHalf<Bits>) {  // Rank(), for two at once.
      const uint32_t positions = ~((at * 0x10001U) + 0x10000U) - (w * 0x20002U);
      ranked[2 * w] = gpu::PermuteBytes(positions, keys, 0x5410);
      ranked[(2 * w) + 1] = gpu::PermuteBytes(positions, keys, 0x7632);
    } else {
      ranked[w] = Rank<Bits>(keys, at + w);
    }
  }
  if (!row.HasPiece(at)) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) ranked[i] = row.Has(at + i) ? ranked[i] : 0;
  }

  constexpr int kBatch = kKept < kPiece ? kKept : kPiece;
#pragma unroll
  for (int first = 0; first < kPiece; first += kBatch) {
    Ranked<Bits> batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = ranked[first + i];
    Sort<kBatch>(batch);
    KeepBest(best, batch);
  }
}

template <typename Bits, int kKept>
HALFOPS_KERNEL(kThreads, 1)
void ShortRowsKernel(Arguments arguments) {
  constexpr int kLoadsInFlight = kKept > 8 ? 2 : 8 / sizeof(Bits);  // More cost registers.
  const Problem& problem = arguments.problem;
  const int lanes = 1 << arguments.lane_shift;
  const int block_rows = kThreads >> arguments.lane_shift;
  const int64_t first_row = int64_t{gpu::BlockIndex()} * block_rows;
  const int rows = static_cast<int>(Min<int64_t>(block_rows, problem.rows - first_row));
  const int own_row = gpu::ThreadIndex() >> arguments.lane_shift;
  const int lane = gpu::ThreadIndex() & (lanes - 1);
  const Row<Bits> row = own_row < rows ? InputRow<Bits>(problem, first_row + own_row) : Row<Bits>{};

  Ranked<Bits> best[kKept] = {};
  for (uint32_t first = lane * kPiece; first < row.end; first += kLoadsInFlight * lanes * kPiece) {
    uint32_t at[kLoadsInFlight];
    Piece<Bits> pieces[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) at[i] = first + (i * lanes * kPiece);
    row.template Load<true>(at, pieces);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (at[i] < row.end) Absorb(best, row, at[i], pieces[i], problem.flip);
    }
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    Ranked<Bits> others[kKept];
#pragma unroll
    for (int i = 0; i < kKept; ++i) others[i] = gpu::ShuffleXor(best[i], distance);
    KeepBest(best, others);
  }

  // The block's results are contiguous, so passing through shared memory makes full-width stores.
  const int k = static_cast<int>(problem.k);
  auto* staged = static_cast<Ranked<Bits>*>(gpu::SharedMemory());
  if (lane == 0) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (i < k) staged[(own_row * k) + i] = best[i] == 0 ? 0 : best[i] + row.begin;
    }
  }
  gpu::SyncBlock();
  Bits* values = static_cast<Bits*>(problem.values) + (first_row * k);
  int32_t* indices = problem.indices + (first_row * k);
  for (int i = gpu::ThreadIndex(); i < rows * k; i += kThreads) {
    const Ranked<Bits> ranked = staged[i];
    values[i] = ranked == 0 ? problem.filler : ValueOf<Bits>(ranked, problem.flip);
    indices[i] = static_cast<int32_t>(ranked == 0 ? problem.n : PositionOf<Bits>(ranked));
  }
}

template <typename Bits, int kKept = 2>
Status Launch(const Problem& problem, int lanes, gpu::Stream stream) {
  if constexpr (kKept < kShortRowMaxK) {
    if (problem.k > kKept) return Launch<Bits, 2 * kKept>(problem, lanes, stream);
  }
  const int block_rows = kThreads / lanes;
  const gpu::Grid grid = {CeilDiv(problem.rows, block_rows), kThreads,
                          sizeof(Ranked<Bits>) * block_rows * problem.k};
  return gpu::Launch(ShortRowsKernel<Bits, kKept>, grid, stream,
                     Arguments{problem, std::countr_zero(static_cast<unsigned>(lanes))});
}

}  // namespace

Status LaunchShortRows(const Problem& problem, int lanes, gpu::Stream stream) {
  return WithBits(problem,
                  [&](auto bits) { return Launch<decltype(bits)>(problem, lanes, stream); });
}

}  // namespace halfops::top_k
