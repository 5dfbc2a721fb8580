// The streaming kernel's main loop for plain halves, and for weights that are not K-major. A warp
// reads whole slabs from its stages with ldmatrix.
#pragma once

#include "moe/sm80/streaming_loader.h"
#include "ragged/long_sum.h"

namespace halfops::moe::sm80::streaming {

template <typename T, Format kFormat, bool kKMajor>
class SlabLoop {
  using S = Stage<kFormat, kKMajor>;
  using Table = quantized::ScaleTable<T, kFormat, kKMajor>;

 public:
  static constexpr int kStageK = S::kK;

  struct Storage {
    S stages[S::kCount];
    Table::Storage scales[kWarps];
  };

  static HALFOPS_DEVICE void Run(const Arguments& a, const Pass& pass, int warp, Storage& shared,
                                 Accumulators& accumulators) {
    const Loader<kFormat, kKMajor> loader(a, pass, warp);
    const int k_begin = pass.split * a.split_k;
    const int k_end = std::min(k_begin + a.split_k, a.product.p.k);
    Table scales(a.product.coding, a.columns.template ScalesOf<kKMajor>(pass.left, kHalfColumns, 0),
                 pass.group, k_begin, k_end, shared.scales[warp]);
    const quantized::SlabReader<T, kFormat, kKMajor, S::kWeightChunks, kHalfColumns> reader(
        warp * S::kWeightRows, 0);
    const SwizzledChunk<S::kRowChunks> own_rows(pass.split * a.RowsAtOnce() + Lane() % 8,
                                                Lane() / 8);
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
        MultiplyStep(slabs, stage.rows, first, own_rows, pass.count, accumulators);
      }
      reading = reading == S::kCount - 1 ? 0 : reading + 1;
    }
    if (runs > 0) totals.Finish(accumulators);
  }

 private:
  // Multiplies two slabs with `count` rows, from `first` values of k into a stage on.
  static HALFOPS_DEVICE void MultiplyStep(const quantized::Slab (&slabs)[2], const char* stage,
                                          int first, auto own, int count,
                                          Accumulators& accumulators) {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      if (eight > 0 && 8 * eight >= count) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const char* from = stage + own.Offset(8 * eight, (first + i * kSlabSide) / kChunkHalves);
        const Chunk rows = gpu::LoadMatrices<false>(from);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int step = j / 2;
          gpu::MultiplyAdd(T{}, slabs[i].operands[j % 2][step], rows.word[2 * step],
                           rows.word[2 * step + 1], accumulators[2 * eight + j % 2]);
        }
      }
    }
  }
};

}  // namespace halfops::moe::sm80::streaming
