// Products whose time is that of reading the weights: those of few rows, and on most cards those of
// quantized weights. Many small blocks each stream a strip of one expert's weights through shared
// memory, unpack them in registers, and multiply by mma.sync. The weights are its 16-row operand,
// so the rows come in eights. streaming_tile.h shows how warps share the work.
#include "gpu/mma.h"

#if HALFOPS_HAS_MMA
#include "moe/sm80/streaming_loader.h"
#include "moe/unit.h"
#include "ragged/epilogue.h"
#include "ragged/long_sum.h"

namespace halfops::moe::sm80 {
namespace streaming {
namespace {

constexpr int kBlocks = 3;  // On a multiprocessor.
constexpr int kEights = kSlots / 8;

using Accumulators = float[kEights * 2][4];         // For each eight rows, those of both halves.
using Sums = float[kWarps][kSlots][kSlabSide + 4];  // The padding avoids bank conflicts.

template <typename T, Format kFormat, bool kKMajor>
struct SharedStorage {
  using S = Stage<kFormat, kKMajor>;
  union {
    S stages[S::kCount];
    Sums sums;
  };
  quantized::ScaleTable<T, kFormat, kKMajor>::Storage scales[kWarps];
  RowList list;
};

// Multiplies two slabs with `count` rows, from `first` values of k into a stage on.
template <typename T, bool kShuffles>
HALFOPS_DEVICE void MultiplyStep(const quantized::Slab (&slabs)[2], const char* stage, int first,
                                 auto own, int count, Accumulators& accumulators) {
#pragma unroll
  for (int eight = 0; eight < kEights; ++eight) {
    if (eight > 0 && 8 * eight >= count) break;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const char* from = stage + own.Offset(8 * eight, (first + i * kSlabSide) / kChunkHalves);
      const Chunk rows = kShuffles ? quantized::Shuffled(*reinterpret_cast<const Chunk*>(from))
                                   : gpu::LoadMatrices<false>(from);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int step = j / 2;
        gpu::MultiplyAdd(T{}, slabs[i].operands[j % 2][step], rows.word[2 * step],
                         rows.word[2 * step + 1], accumulators[2 * eight + j % 2]);
      }
    }
  }
}

template <typename T, Format kFormat, bool kKMajor>
HALFOPS_DEVICE void Mainloop(const Arguments& a, const Pass& pass, int warp,
                             SharedStorage<T, kFormat, kKMajor>& shared,
                             Accumulators& accumulators) {
  using S = Stage<kFormat, kKMajor>;
  const Loader<kFormat, kKMajor> loader(a, pass, warp);
  const int k_begin = pass.split * a.split_k;
  const int k_end = std::min(k_begin + a.split_k, a.product.p.k);
  quantized::ScaleTable<T, kFormat, kKMajor> scales(
      a.product.coding, a.columns.template ScalesOf<kKMajor>(pass.left, kHalfColumns, 0),
      pass.group, k_begin, k_end, shared.scales[warp]);
  const quantized::SlabReader<T, kFormat, kKMajor, S::kWeightChunks, kHalfColumns, S::kShuffles>
      reader(warp * S::kWeightRows, 0);
  const SwizzledChunk<S::kRowChunks> own_rows(
      pass.split * a.RowsAtOnce() + (S::kShuffles ? Lane() / 4 : Lane() % 8),
      S::kShuffles ? Lane() % 4 : Lane() / 8);
  ragged::LongSum<2 * kEights> totals;
  int runs = 0;
  int reading = 0;
  int writing = 0;
#pragma unroll 1
  for (int done = (1 - S::kCount) * S::kK; done < a.split_k; done += S::kK) {
    if (done >= 0) {
      gpu::AwaitCommitted<S::kCount - 2>();
      gpu::SyncBlock();
    }
    if (const int ahead = done + (S::kCount - 1) * S::kK; ahead < a.split_k) {
      S& stage = shared.stages[writing];
      a.is_aligned ? loader.template Start<true>(stage, ahead)
                   : loader.template Start<false>(stage, ahead);
    }
    gpu::CommitCopies();
    writing = writing == S::kCount - 1 ? 0 : writing + 1;
    if (done < 0) continue;
    if (done == (runs + 1) * ragged::kLongestMmaRun) totals.EndRun(runs++ == 0, accumulators);
#pragma unroll
    for (int first = 0; first < S::kK; first += kStepK) {
      const int k = k_begin + done + first;
      if (k >= k_end) break;
      if (first == 0) scales.MoveTo(k);
      const S& stage = shared.stages[reading];
      quantized::Slab slabs[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        quantized::SlabFactors factors = {};
        scales.At(k + i * kSlabSide, factors);
        slabs[i] = reader.Read(stage.weights, first + i * kSlabSide, factors);
      }
      MultiplyStep<T, S::kShuffles>(slabs, stage.rows, first, own_rows, pass.count, accumulators);
    }
    reading = reading == S::kCount - 1 ? 0 : reading + 1;
  }
  if (runs > 0) totals.Finish(accumulators);
}

// That which this lane finishes, in the source of its half of the warp.
HALFOPS_DEVICE int OwnColumn(const Columns& columns, const Pass& pass) {
  return columns.Start(pass.left, Lane() / kHalfColumns, kHalfColumns) + Lane() % kHalfColumns;
}

// It is loaded before the main loop and converted after it, which hides the latency.
HALFOPS_DEVICE uint32_t LoadBiasBits(const Arguments& a, const Pass& pass) {
  if (!a.columns.HasBias()) return 0;
  const int half = Lane() / kHalfColumns;
  const int column = OwnColumn(a.columns, pass);
  if (a.product.has_half_bias) return *a.columns.Bias<uint16_t>(pass.group, half, column);
  return *a.columns.Bias<uint32_t>(pass.group, half, column);
}

// The warps that shared a slab's columns take its rows in turn. A lane adds up one column.
template <typename T>
HALFOPS_DEVICE void Finish(const Arguments& a, const Pass& pass, int warp, uint32_t bias_bits,
                           const Sums& sums) {
  const Columns& columns = a.columns;
  int column = OwnColumn(columns, pass);
  const float bias = a.product.has_half_bias ? gpu::ToFloat(T{static_cast<uint16_t>(bias_bits)})
                                             : gpu::FloatFromBits(bias_bits);
  bool stores = column < columns.width;
  int partner = 0;  // The distance to the lane with the up projection.
  if (a.has_gate && a.gate.HasGate()) partner = columns.are_split ? kHalfColumns : 1;
  stores = stores && (Lane() & partner) == 0;
  if (partner == 1) column /= 2;
  const ragged::Epilogue& epilogue = a.product.p.epilogue;
#pragma unroll 1
  for (int row = pass.split; row < pass.count; row += 1 << a.split_shift) {
    float sum = 0;
#pragma unroll 1
    for (int other = warp & (a.SlabsAcross() - 1); other < kWarps; other += a.SlabsAcross()) {
      sum += sums[other][row][Lane()];
    }
    sum += bias;
    const int64_t index = int64_t{pass.rows[row]} * (a.has_gate ? a.gate.hidden : columns.width);
    if (a.has_gate) {
      const float z = gpu::ToFloat(Round<T>(sum));
      const float up = gpu::ShuffleXor(z, partner);
      WithPasses<T>(a.gate.activation,
                    [&](auto passes) { sum = passes.Activate(z, partner == 0 ? 1 : up); });
    }
    if (!stores) continue;
    if (epilogue.dtype == DType::kFloat32) {
      static_cast<float*>(epilogue.out)[index + column] = sum;
    } else {
      static_cast<T*>(epilogue.out)[index + column] = Round<T>(sum);
    }
  }
}

template <typename T, Format kFormat, bool kKMajor>
HALFOPS_KERNEL(kThreads, kBlocks)
void StreamingKernel(Arguments a) {
  auto& shared = *reinterpret_cast<SharedStorage<T, kFormat, kKMajor>*>(gpu::PinnedSharedMemory());
  const bool is_sorted = a.choices.experts == nullptr;
  if (is_sorted && static_cast<int>(gpu::BlockIndex()) < a.schedule.workers) {
    Problem whole = a.product.p;
    whole.n = a.columns.width;
    const int64_t thread = gpu::BlockIndex() * kThreads + gpu::ThreadIndex();
    const int64_t threads = int64_t{a.schedule.workers} * kThreads;
    a.is_aligned ? ragged::ZeroUnusedRows<Chunk>(whole, thread, threads)
                 : ragged::ZeroUnusedRows<uint16_t>(whole, thread, threads);
  }
  const Assignment own =
      is_sorted ? ListSortedRows(a, shared.list) : ListChosenRows(a, shared.list);
  const int warp = WarpIndex();
  const int slab = own.block_column * a.SlabsAcross() + (warp & (a.SlabsAcross() - 1));
#pragma unroll 1
  for (int top = 0; top < own.rows; top += a.RowsAtOnce()) {
    if (top > 0) gpu::SyncBlock();
    const Pass pass{own.group, slab * kSlabSide, (warp << a.split_shift) / kWarps,
                    shared.list.rows + top, std::min(own.rows - top, a.RowsAtOnce())};
    const uint32_t bias_bits = LoadBiasBits(a, pass);
    Accumulators accumulators = {};
    Mainloop(a, pass, warp, shared, accumulators);
    gpu::SyncBlock();
#pragma unroll
    for (int i = 0; i < 2 * kEights * 4; ++i) {
      if (i % 8 == 0 && i >= pass.count) break;
      const int row = i / 8 * 8 + Lane() % 4 * 2 + i % 2;
      const int column = quantized::ColumnInSlab<kFormat, kKMajor>(i / 4 % 2, i / 2 % 2);
      shared.sums[warp][row][column] = accumulators[i / 4][i % 4];
    }
    gpu::SyncBlock();
    Finish<T>(a, pass, warp, bias_bits, shared.sums);
  }
}

// Splits k until there are enough blocks, as long as an expert's rows fit one pass. More blocks
// shorten the last wave, but each has a start to pay for, which only plain K-major weights hide.
int ChooseSplitShift(const Product& x, int columns, const gpu::Device& device) {
  constexpr int kShortestSplit = 256;
  const Problem& p = x.p;
  const int64_t experts = std::min(p.groups.count, p.m);
  const int64_t blocks = experts * CeilDiv(columns, kWarps * kSlabSide);
  const int enough =
      (!x.IsQuantized() && p.kind == Kind::kTransposed ? 12 : 2) * device.multiprocessors;
  int shift = 0;
  while (2 << shift <= kWarps && p.k >> shift >= 2 * kShortestSplit &&
         (kSlots >> shift) * experts >= int64_t{4} * p.m && blocks << shift < enough) {
    ++shift;
  }
  return shift;
}

}  // namespace
}  // namespace streaming

Status Stream(const Projections& projections, const Gate* gate, const Choices& choices,
              const Site& site) {
  using namespace streaming;  // NOLINT(google-build-using-namespace)
  Arguments a{};
  a.product = projections.first;
  a.columns = Columns::Of(projections, gate);
  a.choices = choices;
  a.has_gate = gate != nullptr;
  a.is_aligned = site.IsAligned();
  Problem& p = a.product.p;
  if (a.has_gate) {
    a.gate = *gate;
    p.epilogue.out = gate->out;
  }
  a.split_shift = ChooseSplitShift(a.product, a.columns.Count(), site.device);
  p.n = CeilDiv(a.columns.Count(), a.SlabsAcross() * kSlabSide);
  const int64_t blocks = choices.experts == nullptr
                             ? ragged::MostTiles(p, kTiling, ragged::kMaxSide)
                             : int64_t{std::min(p.m, p.groups.count)} * p.n;
  // These blocks zero the unused rows.
  a.schedule.workers =
      static_cast<int>(std::min<int64_t>(blocks, kBlocks * site.device.multiprocessors));
  return StreamingInstances::Launch(
      a.product, [&]<typename T, Format kFormat, bool kKMajor>(Unpacking<T, kFormat, kKMajor>) {
        a.split_k = RoundUp(CeilDiv(p.k, 1 << a.split_shift), Stage<kFormat, kKMajor>::kK);
        const gpu::Grid grid{blocks, kThreads, sizeof(SharedStorage<T, kFormat, kKMajor>)};
        return gpu::Launch(StreamingKernel<T, kFormat, kKMajor>, grid, site.stream, a);
      });
}

}  // namespace halfops::moe::sm80
#endif
