// The roles of a block's four warpgroups, and the last of them, the *relay*.
//
// cp.async writes the gathered rows through the generic proxy, and wgmma reads them through the
// async one, so a proxy fence must lie between the two. It waits for every load and store of its
// thread, which would stall a producer or a consumer. So a warp with nothing else to do runs it:
//
//     producers --landed--> relay --full--> consumers --empty--> producers
//                           TMA   --full-->
#pragma once

#include "moe/sm90/pipeline.h"

namespace halfops::moe::sm90 {

inline constexpr int kThreads = kConsumerThreads + 2 * kWarpgroupThreads;
inline constexpr int kArrivalsAtFull = 2;  // The relay's, and the one that announces TMA's bytes.

// The block is launched with 128 registers for each thread, which the warpgroups then share out.
inline constexpr int kRelayRegisters = 24;
template <int kConsumerRegisters>
inline constexpr int kProducerRegisters =
    4 * 128 - kConsumers * kConsumerRegisters - kRelayRegisters;

template <int kStages>
class Relay {
 public:
  // Every thread of the block calls it, before a barrier.
  HALFOPS_DEVICE void Initialize() {
    if (gpu::ThreadIndex() >= kStages) return;
    landed_[gpu::ThreadIndex()].Initialize(kWarpgroupThreads);
    stops_[gpu::ThreadIndex()] = false;
  }

  // Each producer calls this once it has started its copies into a stage.
  HALFOPS_DEVICE void PassOn(uint32_t stage) { landed_[stage].ArriveAfterCopies(); }

  // And this in its place for the empty stage that ends the work.
  HALFOPS_DEVICE void Stop(uint32_t stage, bool is_leader) {
    gpu::AwaitCopies();
    if (is_leader) stops_[stage] = true;
    landed_[stage].Arrive();
  }

  HALFOPS_DEVICE void Run(gpu::Mbarrier (&full)[kStages]) {
    if (WarpIndex() % kWarpgroupWarps != 0) return;
    for (uint32_t phase = 0;; phase ^= 1) {
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage) {
        landed_[stage].Wait(phase);
        const bool stops = stops_[stage];
        gpu::FenceProxyAsync();
        gpu::SyncLanes();
        if (Lane() == 0) full[stage].Arrive();
        if (stops) return;
      }
    }
  }

 private:
  gpu::Mbarrier landed_[kStages];
  bool stops_[kStages];
};

HALFOPS_DEVICE bool IsConsumer(int warp) { return warp < kConsumers * kWarpgroupWarps; }
HALFOPS_DEVICE bool IsProducer(int warp) { return warp / kWarpgroupWarps == kConsumers; }

}  // namespace halfops::moe::sm90
