// The shape of the sm90 kernel, and the shared memory through which its warps work together.
//
// A cluster of two blocks takes a tile. Each block computes half of its columns, 64 in each of two
// consumer warpgroups. Both blocks need all its rows, so each loads half of them and multicasts.
//
//                 block 0             block 1
//            consumer  consumer  consumer  consumer
//           +---------+---------+---------+---------+
//     up to |   64    |   64    |   64    |   64    |
//  256 rows | columns | columns | columns | columns |
//           +---------+---------+---------+---------+
#pragma once

#include "gpu/wgmma.h"
#include "ragged/scheduler.h"

namespace halfops::ragged::sm90 {

using gpu::kBoxRowBytes;
using gpu::kBoxWidth;
using gpu::kWarpgroupThreads;

inline constexpr int kClusterBlocks = 2;
inline constexpr int kConsumers = 2;  // Warpgroups in a block.
inline constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
inline constexpr int kThreads = kConsumerThreads + gpu::kLanes;  // The last warp is the producer.
inline constexpr int kTileHeight = 256;    // The most that wgmma takes; shorter tiles reread more.
inline constexpr int kStageK = kBoxWidth;  // One swizzled row of 128 bytes.
inline constexpr int kBoxBytes = kBoxWidth * kBoxRowBytes;

// In a weight gradient, a tile's rows run along the rows of TMA boxes, so they come in whole boxes.
template <Kind kKind>
inline constexpr Tiling kTiling{.height = kTileHeight,
                                .width = kClusterBlocks * kConsumers * kBoxWidth,
                                .height_step = kKind == Kind::kWeightGradient ? kBoxWidth : 32,
                                .stripe = 8,
                                .shortest_part = 256};

// The operands of kStageK values of k. `a` is the weights or the cotangent, and `b` is the rows.
struct Stage {
  char a[kConsumers][kBoxBytes];
  char b[kTileHeight * kBoxRowBytes];
};

// A consumer rounds its results into one of these boxes while TMA stores from the other.
using StoreBuffers = char[2][kBoxBytes];

// The stages get all the shared memory that the epilogue, the barriers and alignment leave.
inline constexpr int kBookkeepingBytes = 1024;
inline constexpr int kStages = (gpu::kHopperSharedBytes - gpu::kBoxAlignment - kBookkeepingBytes -
                                kConsumers * sizeof(StoreBuffers)) /
                               sizeof(Stage);
static_assert(kStages >= 4, "fewer stages stall the tensor cores");
inline constexpr int kClaims = 2 * kStages;  // More than one producer can be ahead of the other.

struct SharedStorage {
  Stage stages[kStages];
  StoreBuffers out[kConsumers];
  gpu::Mbarrier full[kStages];
  gpu::Mbarrier empty[kStages];  // Both blocks' consumers arrive, since both producers fill it.
  // The queue of tiles from the producer to the consumers. A tile is there once its first stage is
  // full. `empty` would do for `tile_read`, but compute-sanitizer does not follow that order
  // through arrivals from another block.
  Tile tiles[kStages];
  gpu::Mbarrier tile_read[kStages];
  // The queue of tile numbers that block 0 has claimed, in block 1.
  gpu::Mbarrier claimed[kClaims];
  uint32_t claims[kClaims];
};
inline constexpr int kSharedBytes = sizeof(SharedStorage) + gpu::kBoxAlignment;
static_assert(kSharedBytes <= gpu::kHopperSharedBytes);

// Lays out the block's shared memory. The cluster must synchronise before it uses the barriers.
HALFOPS_DEVICE SharedStorage& InitializeStorage(int arrivals_at_full) {
  auto& shared = gpu::AlignedSharedMemory<SharedStorage>();
  const int thread = gpu::ThreadIndex();
  if (thread < kStages) {
    shared.full[thread].Initialize(arrivals_at_full);
    shared.tile_read[thread].Initialize(kConsumerThreads);
    shared.empty[thread].Initialize(kClusterBlocks * kConsumerThreads / gpu::kLanes);
  }
  if (thread < kClaims) shared.claimed[thread].Initialize(1);
  return shared;
}

// A position in a ring of kStages entries, and the parity of the mbarrier phase that goes with it.
struct PipelineState {
  uint32_t count = 0;

  HALFOPS_DEVICE uint32_t Index() const { return count % kStages; }
  HALFOPS_DEVICE uint32_t Phase() const { return count / kStages % 2; }
};

struct TileAndSteps {
  Tile tile;
  int steps;  // The stages of its sum.
};

// Gives a consumer the next tile, whose sum starts at `stage`.
HALFOPS_DEVICE TileAndSteps TakeTile(SharedStorage& shared, PipelineState queue,
                                     PipelineState stage) {
  shared.full[stage.Index()].Wait(stage.Phase());
  Tile tile = shared.tiles[queue.Index()];
  // Shuffles tell the compiler that all lanes agree, so it keeps the loops' state uniform.
  const int steps = gpu::Shuffle(CeilDiv(std::max(tile.k_end - tile.k_begin, 1), kStageK), 0);
  tile.rows = gpu::Shuffle(tile.rows, 0);
  shared.tile_read[queue.Index()].Arrive();
  gpu::SyncLanes();
  return {tile, steps};
}

HALFOPS_DEVICE int RankInCluster() { return static_cast<int>(gpu::BlockIndex() % kClusterBlocks); }

// The first of a consumer's columns, counted from the tile's.
HALFOPS_DEVICE int FirstColumn(int consumer) {
  return (RankInCluster() * kConsumers + consumer) * kBoxWidth;
}

}  // namespace halfops::ragged::sm90
