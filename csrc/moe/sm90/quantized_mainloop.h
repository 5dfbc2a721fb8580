// The consumers' main loop for quantized weights. A stage is two slabs for each warp. While wgmma
// reads one from registers, the warp unpacks the other.
#pragma once

#include "moe/sm90/quantized_pipeline.h"

namespace halfops::moe::sm90::unpacking {

template <typename T, Format kFormat, bool kKMajor>
class Mainloop {
  using Shared = SharedStorage<T, kFormat, kKMajor>;
  using S = Shared::S;

 public:
  // For warp `own` of a consumer.
  HALFOPS_DEVICE Mainloop(const Arguments& a, Shared& shared, const Tile& tile, int consumer,
                          int own, Position<Shared::kStages>& position)
      : shared_(shared),
        position_(position),
        reader_(consumer * S::kBoxes * kBoxWidth + (kKMajor ? own * kHalfColumns : 0),
                kKMajor ? 0 : own * kSlabSide * S::kBits / 128),
        scales_(a.product.coding,
                a.columns.template ScalesOf<kKMajor>(tile.column + consumer * kConsumerColumns,
                                                     kBoxWidth,
                                                     own * (kKMajor ? kHalfColumns : kSlabSide)),
                tile.group, 0, a.product.p.k, shared.scales[consumer * kWarpgroupWarps + own]) {}

  // Adds the products for a range of k, with the smallest N of at most kN that covers `rows`.
  template <int kN = kBlockRows>
  HALFOPS_DEVICE void Run(int rows, int k, int k_end, Accumulators& accumulators) {
    // Each N is a copy of the loop, and so costs time to compile.
    if constexpr (constexpr int kLower = kN > 32 ? kN - 32 : kN - 16; kLower > 0) {
      if (rows <= kLower) return Run<kLower>(rows, k, k_end, accumulators);
    }
    gpu::PinRegisters(accumulators[0]);
    gpu::PinRegisters(accumulators[1]);
    const int k_begin = k;
    uint32_t last = 0;
#pragma unroll 1
    do {
      const S& stage = shared_.stages[position_.index];
      scales_.MoveTo(k);
      shared_.full[position_.index].Wait(position_.phase);
      Multiply<kN>(stage, 0, k, accumulators);
      Release(last, k > k_begin);
      Multiply<kN>(stage, kSlabSide, k, accumulators);
      last = position_.index;
      position_.Advance();
      k += kStageK;
    } while (k < k_end);
    gpu::WgmmaWait<0>(accumulators);
    Release(last, true);
  }

 private:
  // A branch around all of this would make ptxas serialise the products.
  HALFOPS_DEVICE void Release(uint32_t stage, bool exists) const {
    gpu::SyncLanes();
    if (gpu::ElectLane() && exists) shared_.empty[stage].Arrive();
  }

  // Starts the products of the slab `first` values of k into a stage, and finishes those before.
  // They go 16 values of k at a time; with more in flight, ptxas serialises them.
  template <int kN>
  HALFOPS_DEVICE void Multiply(const S& stage, int first, int k, Accumulators& accumulators) const {
    quantized::SlabFactors factors;
    scales_.At(k + first, factors);
    quantized::Slab slab;
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      // The compiler drops the loads for the other step, which saves their registers.
      if (kKMajor || step == 0) slab = reader_.Read(stage.weights[0][0], first, factors);
      const uint64_t rows =
          gpu::MatrixDescriptor<true>(gpu::SharedAddress(stage.rows), first + step * gpu::kWgmmaK);
      gpu::PinRegisters(slab.operands[0][step]);
      gpu::PinRegisters(slab.operands[1][step]);
      gpu::WgmmaFence();
      gpu::Wgmma<T, kN>(slab.operands[0][step], rows, accumulators[0]);
      gpu::Wgmma<T, kN>(slab.operands[1][step], rows, accumulators[1]);
      gpu::WgmmaCommit();
      gpu::WgmmaWait<1>();
    }
  }

  Shared& shared_;
  Position<Shared::kStages>& position_;
  quantized::SlabReader<T, kFormat, kKMajor, S::kRowChunks, kBoxWidth> reader_;
  Shared::Table scales_;
};

}  // namespace halfops::moe::sm90::unpacking
