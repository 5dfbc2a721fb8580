// The consumers' main loop. As in the ragged kernel, wgmma computes the result transposed, so its N
// is the number of the block's rows.
#pragma once

#include "moe/sm90/pipeline.h"
#include "ragged/sm90/mainloop.h"

namespace halfops::moe::sm90 {

// Multiplies the next `steps` stages, with the smallest N of at most kN that covers `rows`. Unless
// it `continues` a sum, it overwrites the accumulators.
template <typename T, Kind kKind, int kN = kBlockRows>
HALFOPS_DEVICE void Mainloop(SharedStorage& shared, int consumer, int rows, int steps,
                             bool continues, PipelineState& state, Accumulators& accumulators) {
  if constexpr (constexpr int kLower = kN - kRowStep<kKind>; kLower > 0) {
    if (rows <= kLower) {
      return Mainloop<T, kKind, kLower>(shared, consumer, rows, steps, continues, state,
                                        accumulators);
    }
  }
  constexpr bool kAIsKMajor = kKind == Kind::kTransposed;
  constexpr bool kBIsKMajor = kKind != Kind::kWeightGradient;
  gpu::PinRegisters(accumulators[0]);
  gpu::PinRegisters(accumulators[1]);
  int step = 0;
#pragma unroll 1
  do {
    Stage& stage = shared.stages[state.Index()];
    shared.full[state.Index()].Wait(state.Phase());
    gpu::WgmmaFence();
#pragma unroll
    for (int i = 0; i < 2 * kStageK / gpu::kWgmmaK; ++i) {
      const int k = i / 2 * gpu::kWgmmaK;
      gpu::Wgmma<T, kN, kAIsKMajor, kBIsKMajor>(
          gpu::MatrixDescriptor<kAIsKMajor>(BoxOfWeights(stage, consumer, i % 2), k),
          gpu::MatrixDescriptor<kBIsKMajor>(gpu::SharedAddress(GatheredRows(stage)), k),
          continues || step > 0 || k > 0, accumulators[i % 2]);
    }
    gpu::WgmmaCommit();
    gpu::WgmmaWait<1>(accumulators);
    if (step > 0) ragged::sm90::Release(shared, {state.count - 1});
    ++state.count;
  } while (++step < steps);
  gpu::WgmmaWait<0>(accumulators);
  ragged::sm90::Release(shared, {state.count - 1});
}

}  // namespace halfops::moe::sm90
