// How the clusters of an sm90 kernel come by their tiles: in turn, or from a counter.
#pragma once

#include "ragged/sm90/pipeline.h"

namespace halfops::ragged::sm90 {

// From this many multiplications on, dynamic tile scheduling is worth the memset of its counter.
inline constexpr double kMinClaimedWork = 1e10;

inline Status PlanWorkers(const Problem& p, Tiling tiling, Scratch scratch, int workers,
                          gpu::Stream stream, Schedule& schedule) {
  HALFOPS_RETURN_IF_ERROR(Plan(p, tiling, workers, scratch.slots, schedule));
  // A narrow tile takes as long as a full one.
  const double work = double{1} * p.m * RoundUp(p.k, kStageK) * RoundUp(p.n, tiling.width);
  if (work < kMinClaimedWork) return {};
  schedule.counter = scratch.counter;
  return gpu::Check(cudaMemsetAsync(scratch.counter, 0, sizeof(uint32_t), stream));
}

inline Status PlanClusters(const Problem& p, Tiling tiling, Scratch scratch,
                           const gpu::Device& device, gpu::Stream stream, Schedule& schedule) {
  return PlanWorkers(p, tiling, scratch, device.multiprocessors / kClusterBlocks, stream, schedule);
}

// The number of the cluster's next tile, after `done` others. Block 0 claims it for both blocks.
HALFOPS_DEVICE uint32_t NextTileNumber(const Schedule& schedule, SharedStorage& shared,
                                       uint32_t done) {
  if (schedule.counter == nullptr || done == 0) {
    return done * schedule.workers + gpu::BlockIndex() / kClusterBlocks;
  }
  const uint32_t slot = (done - 1) % kClaims;
  uint32_t number = 0;
  if (Lane() == 0 && RankInCluster() == 0) {
    number = schedule.workers + gpu::AtomicAdd(schedule.counter, 1);
    shared.claimed[slot].StoreRemote(1, shared.claims[slot], number);
  } else if (Lane() == 0) {
    shared.claimed[slot].ArriveAndExpectBytes(sizeof(number));
    shared.claimed[slot].WaitForRemote((done - 1) / kClaims % 2);
    number = shared.claims[slot];
  }
  return gpu::Shuffle(number, 0);
}

}  // namespace halfops::ragged::sm90
