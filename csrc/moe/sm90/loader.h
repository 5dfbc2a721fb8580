// The producer warpgroup. Its first warp takes tiles from the scheduler, one lane of that
// multicasts the weights by TMA, and all its threads gather rows by cp.async, into the layout of
// TMA's boxes.
#pragma once

#include "moe/sm90/relay.h"
#include "ragged/sm90/claims.h"
#include "ragged/sm90/tensor_maps.h"

namespace halfops::moe::sm90 {

inline constexpr int kRowChunks = kBoxRowBytes / kChunkBytes;
inline constexpr int kCopies = kBlockRows * kRowChunks / kWarpgroupThreads;  // For each stage.

HALFOPS_DEVICE int ProducerThread() { return gpu::ThreadIndex() - kConsumerThreads; }

// Gathers a tile's rows, whose columns are k. What lies past the last row stays as it is, since it
// reaches only accumulators that are not stored.
class RowGatherer {
 public:
  HALFOPS_DEVICE RowGatherer(const Product& x, const Tile& own) : width_(x.p.k) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = Top() + i * kRowsAtOnce;
      rows_[i] = row >= own.rows       ? -1
                 : x.tokens == nullptr ? own.row + row
                                       : x.tokens[own.row + row];
    }
  }

  HALFOPS_DEVICE void Start(const void* matrix, int k, char* boxes) const {
    const int chunk = ProducerThread() % kRowChunks;
    const int column = k + chunk * kUnitColumns;
    const uint16_t* from = static_cast<const uint16_t*>(matrix) + column;
    char* to = boxes + Top() * kBoxRowBytes + (chunk ^ Top() % 8) * kChunkBytes;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (rows_[i] < 0) continue;
      gpu::StartCopyOrZero(to + i * kRowsAtOnce * kBoxRowBytes, from + int64_t{rows_[i]} * width_,
                           column < width_);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kWarpgroupThreads / kRowChunks;
  static HALFOPS_DEVICE int Top() { return ProducerThread() / kRowChunks; }

  int width_;
  int rows_[kCopies];  // Those of the matrix that this thread copies from, or -1.
};

// Gathers the operand of a weight gradient, whose rows are k. Like a SlidingLoad of the other
// operand, it puts zeros before the last rows of a group.
//
// Half a warp copies a row. It loads its tokens a *batch* of stages at a time, one to a lane and a
// batch ahead. A load returns only after the copies before it, so one for each stage would leave a
// single stage in flight.
class TermGatherer {
 public:
  HALFOPS_DEVICE TermGatherer(const Product& x, const Tile& own)
      : tokens_(x.tokens),
        width_(x.p.k),
        k_end_(own.k_end),
        column_(own.row + Chunks() * kUnitColumns),
        is_in_tile_(Chunks() * kUnitColumns < own.rows) {
    LoadBatch(own.k_begin);
  }

  // Whole warps call it, and go through k in order.
  HALFOPS_DEVICE void Start(const void* matrix, int k, char* boxes) {
    if (step_ % kBatchStages == 0) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) current_[i] = next_[i];
      LoadBatch(k + kBatchStages * kStageK);
    } else if (step_ % kWordStages == 0) {
#pragma unroll
      for (int i = 1; i < kWords; ++i) current_[i - 1] = current_[i];
    }
    const int first_lane = Lane() - Chunks() + static_cast<int>(step_++ % kWordStages) * kCopies;
    const uint16_t* from = static_cast<const uint16_t*>(matrix) + column_;
    char* to = boxes + Chunks() / kRowChunks * kBoxBytes + Top() * kBoxRowBytes +
               (Chunks() % kRowChunks ^ Top()) * kChunkBytes;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = gpu::Shuffle(current_[0], first_lane + i);
      if (!is_in_tile_) continue;
      gpu::StartCopyOrZero(to + i * kRowsAtOnce * kBoxRowBytes, from + int64_t{row} * width_,
                           row >= 0);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kStageK / kCopies;
  static_assert(kRowsAtOnce == 8, "a thread's rows must share their swizzle");
  static constexpr int kThreadsInRow = kWarpgroupThreads / kRowsAtOnce;
  static constexpr int kWordStages = kThreadsInRow / kCopies;  // That one word of each lane serves.
  static constexpr int kWords = 4;                             // Fewer would wait more often.
  static constexpr int kBatchStages = kWords * kWordStages;
  static HALFOPS_DEVICE int Top() { return ProducerThread() / kThreadsInRow; }
  static HALFOPS_DEVICE int Chunks() { return ProducerThread() % kThreadsInRow; }  // To its left.

  HALFOPS_DEVICE void LoadBatch(int first_k) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int k = first_k + (i * kWordStages + Chunks() / kCopies) * kStageK;
      const int row = std::min(k, k_end_ - kStageK) + Top() + Chunks() % kCopies * kRowsAtOnce;
      next_[i] = row >= k ? tokens_[row] : -1;
    }
  }

  const int32_t* tokens_;
  int width_, k_end_, column_;
  bool is_in_tile_;
  uint32_t step_ = 0;
  int current_[kWords] = {};  // Rows of the matrix, or -1 for zeros.
  int next_[kWords];
};

// Each block loads the two boxes of one consumer, for both blocks. One lane calls it.
template <Kind kKind>
HALFOPS_DEVICE void MulticastWeights(const Arguments& a, const Tile& tile, int term, int k,
                                     const Stage& stage, gpu::Mbarrier& full) {
  static_assert(kConsumers == kClusterBlocks);
  full.ArriveAndExpectBytes(sizeof(stage.b));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column =
        a.columns.Start(tile.column + RankInCluster() * kConsumerColumns, half, kBoxWidth);
    gpu::Coordinates at = ragged::sm90::SlidingLoad(k, tile.k_end, column);
    if (kKind == Kind::kPlain) at = {column, k, tile.group};
    if (kKind == Kind::kTransposed) at = {k, column, tile.group};
    gpu::TmaLoadMulticast<kClusterBlocks>(BoxOfWeights(stage, RankInCluster(), half),
                                          a.weights[a.columns.are_split ? half : term], at, full);
  }
}

// Gives every producer, and later the consumers, the cluster's next tile.
template <Kind kKind>
HALFOPS_DEVICE Tile PublishTile(const Schedule& schedule, SharedStorage& shared,
                                PipelineState queue,
                                ragged::TileScheduler<kTiling<kKind>>& scheduler) {
  if (WarpIndex() == kConsumerThreads / gpu::kLanes) {
    const Tile tile = scheduler.At(ragged::sm90::NextTileNumber(schedule, shared, queue.count));
    if (Lane() == 0) {
      shared.tile_read[queue.Index()].Wait(queue.Phase() ^ 1);
      shared.tiles[queue.Index()] = tile;
    }
    gpu::SyncLanes();
  }
  gpu::SyncWarpgroup(kConsumers);
  return shared.tiles[queue.Index()];
}

// A tile with nothing to sum gets one stage of zeros. The producers end the work by sending an
// empty tile, which uses one pipeline stage.
template <Kind kKind>
HALFOPS_DEVICE void Produce(const Arguments& a, SharedStorage& shared,
                            Relay<ragged::sm90::kStages>& relay,
                            ragged::TileScheduler<kTiling<kKind>>& scheduler) {
  constexpr bool kIsGradient = kKind == Kind::kWeightGradient;
  const bool is_leader = ProducerThread() == 0;
  PipelineState stage;
  for (PipelineState queue;; ++queue.count) {
    const Tile tile = PublishTile<kKind>(a.schedule, shared, queue, scheduler);
    if (tile.rows == 0) break;
    const Tile own = OwnPart<kKind>(tile);
    std::conditional_t<kIsGradient, TermGatherer, RowGatherer> gatherer(a.product, own);
    for (int term = 0; term < (kIsGradient ? 1 : a.CountTerms()); ++term) {
      const void* rows = term == 0 ? a.product.p.rows.data : a.product.second_rows;
      int k = tile.k_begin;
#pragma unroll 1
      do {
        const uint32_t index = stage.Index();
        shared.empty[index].Wait(stage.Phase() ^ 1);
        if (is_leader) {
          MulticastWeights<kKind>(a, tile, term, k, shared.stages[index], shared.full[index]);
        }
        gpu::SyncLanes();
        gatherer.Start(rows, k, GatheredRows(shared.stages[index]));
        relay.PassOn(index);
        ++stage.count;
        k += kStageK;
      } while (k < tile.k_end);
    }
  }
  shared.empty[stage.Index()].Wait(stage.Phase() ^ 1);
  relay.Stop(stage.Index(), is_leader);
  if (is_leader) shared.full[stage.Index()].ArriveAndExpectBytes(0);
}

}  // namespace halfops::moe::sm90
