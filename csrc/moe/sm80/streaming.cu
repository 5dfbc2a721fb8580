// Products whose time is that of reading the weights: those of few rows, and on most cards those of
// quantized weights. Many small blocks each stream a strip of one expert's weights through shared
// memory, unpack them in registers, and multiply by mma.sync. The weights are its 16-row operand,
// so the rows come in eights. streaming_tile.h shows how warps share the work.
#include "gpu/mma.h"

#if HALFOPS_HAS_MMA
#include "moe/sm80/streaming_chunks.h"
#include "moe/sm80/streaming_epilogue.h"
#include "moe/sm80/streaming_slabs.h"
#include "ragged/epilogue.h"

namespace halfops::moe::sm80 {
namespace streaming {
namespace {

constexpr int kBlocks = 3;  // On a multiprocessor. The registers of a fourth would spill.

template <typename T, Format kFormat, bool kKMajor>
using Loop = std::conditional_t<kKMajor && kFormat != Format::kHalves, ChunkLoop<T, kFormat>,
                                SlabLoop<T, kFormat, kKMajor>>;

template <typename Mainloop>
struct SharedStorage {
  union {
    Mainloop::Storage loop;
    Sums sums;
  };
  RowList list;
};

template <typename T, Format kFormat, bool kKMajor>
HALFOPS_KERNEL(kThreads, kBlocks)
void StreamingKernel(Arguments a) {
  using Mainloop = Loop<T, kFormat, kKMajor>;
  auto& shared = *reinterpret_cast<SharedStorage<Mainloop>*>(gpu::PinnedSharedMemory());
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
    Mainloop::Run(a, pass, warp, shared.loop, accumulators);
    gpu::SyncBlock();
    Finish<T, kFormat, kKMajor>(a, pass, warp, bias_bits, accumulators, shared.sums);
  }
}

// Splits k until there are enough blocks, as long as an expert's rows fit one pass. More blocks
// shorten the last wave, but each has a start to pay for, which only plain K-major weights hide.
// Quantized ones are split only within a single wave.
int ChooseSplitShift(const Product& x, int columns, const gpu::Device& device) {
  const Problem& p = x.p;
  const int shortest = quantized::BitsOf(x.coding.format) == 4 ? 512 : 256;
  const int64_t experts = std::min(p.groups.count, p.m);
  const int64_t blocks = experts * CeilDiv(columns, kWarps * kSlabSide);
  const int enough = x.IsQuantized()
                         ? kBlocks * device.multiprocessors / 2 + 1
                         : (p.kind == Kind::kTransposed ? 12 : 2) * device.multiprocessors;
  int shift = 0;
  while (2 << shift <= kWarps && p.k >> shift >= 2 * shortest &&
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
        using Mainloop = Loop<T, kFormat, kKMajor>;
        a.split_k = RoundUp(CeilDiv(p.k, 1 << a.split_shift), Mainloop::kStageK);
        const gpu::Grid grid{blocks, kThreads, sizeof(SharedStorage<Mainloop>)};
        return gpu::Launch(StreamingKernel<T, kFormat, kKMajor>, grid, site.stream, a);
      });
}

}  // namespace halfops::moe::sm80
#endif
