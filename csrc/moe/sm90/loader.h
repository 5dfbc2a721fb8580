// The producer warpgroup. Its first warp takes tiles from the scheduler, one lane of that
// multicasts the weights by TMA, and all its threads gather rows by cp.async, into the layout of
// TMA's boxes.
#pragma once

#include "device/swizzle.h"
#include "moe/sm90/relay.h"
#include "ragged/sm90/claims.h"
#include "ragged/sm90/tensor_maps.h"

namespace halfops::moe::sm90 {

inline constexpr int kRowChunks = kBoxRowBytes / kChunkBytes;
inline constexpr int kCopies = kBlockRows * kRowChunks / kWarpgroupThreads;  // For each stage.

HALFOPS_DEVICE uint32_t ProducerThread() {
  return static_cast<uint32_t>(gpu::ThreadIndex()) % kWarpgroupThreads;
}
HALFOPS_DEVICE bool IsFirstProducerWarp() { return WarpIndex() == kConsumers * kWarpgroupWarps; }

// A warp issues its copies one after the other, so each instruction between them delays the stage.
// The shuffle keeps the stride in a register, and an address is then one multiply-add.
HALFOPS_DEVICE uint32_t StrideOf(const Product& x) { return gpu::Shuffle(2U * x.p.k, 0); }

// Gathers a tile's rows, whose columns are k. What lies past the last row stays as it is, since it
// reaches only accumulators that are not stored.
class RowGatherer {
 public:
  HALFOPS_DEVICE RowGatherer(const Product& x, const Tile& own)
      : stride_(StrideOf(x)), rows_left_(own.rows - Top()) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = own.row + Top() + i * kRowsAtOnce;
      rows_[i] = x.tokens != nullptr && i * kRowsAtOnce < rows_left_ ? x.tokens[row] : row;
    }
  }

  HALFOPS_DEVICE void Start(const void* matrix, int k, char* boxes) const {
    const uint32_t skipped = 2 * k + OwnChunk() * kChunkBytes;
    const char* from = gpu::Opaque(static_cast<const char*>(matrix) + skipped);
    char* to = gpu::Opaque(boxes + to_.Offset(0));
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * kRowsAtOnce >= rows_left_) continue;
      gpu::StartCopyOrZero(to + i * kRowsAtOnce * kBoxRowBytes, from + uint64_t{rows_[i]} * stride_,
                           skipped < stride_);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kWarpgroupThreads / kRowChunks;
  static HALFOPS_DEVICE int Top() { return ProducerThread() / kRowChunks; }
  static HALFOPS_DEVICE int OwnChunk() { return ProducerThread() % kRowChunks; }

  SwizzledChunk<kRowChunks> to_{Top(), OwnChunk()};
  uint32_t stride_;
  int rows_left_;           // From this thread's first on.
  uint32_t rows_[kCopies];  // Those of the matrix that this thread copies from.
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
        from_(gpu::Opaque(static_cast<const char*>(x.p.rows.data) + 2L * own.row +
                          Chunks() * kChunkBytes)),
        stride_(StrideOf(x)),
        k_end_(own.k_end),
        is_in_tile_(Chunks() * kUnitColumns < own.rows) {
    LoadBatch(own.k_begin);
  }

  // Whole warps call it, and go through k in order.
  HALFOPS_DEVICE void Start(const void* /*matrix*/, int k, char* boxes) {
    const uint32_t step = step_++ % kBatchStages;
    if (step == 0) {
      // A plain move would be placed after the next loads, and wait for them.
#pragma unroll
      for (int i = 0; i < kWords; ++i) current_[i] = gpu::Shuffle(next_[i], Lane());
      LoadBatch(k + kBatchStages * kStageK);
    }
    uint32_t word = current_[0];
#pragma unroll
    for (int i = 1; i < kWords; ++i)
      word = static_cast<int>(step) >= i * kWordStages ? current_[i] : word;
    const int first_lane = Lane() - Chunks() + static_cast<int>(step % kWordStages) * kCopies;
    uint32_t rows[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) rows[i] = gpu::Shuffle(word, first_lane + i);
    if (!is_in_tile_) return;
    const int zeros = k + kStageK - k_end_ - Top();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      gpu::StartCopyOrZero(boxes + to_.Offset(i * kRowsAtOnce), from_ + uint64_t{rows[i]} * stride_,
                           i * kRowsAtOnce >= zeros);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kStageK / kCopies;
  static constexpr int kThreadsInRow = kWarpgroupThreads / kRowsAtOnce;
  static constexpr int kWordStages = kThreadsInRow / kCopies;  // That one word of each lane serves.
  static constexpr int kWords = 4;                             // Fewer would wait more often.
  static constexpr int kBatchStages = kWords * kWordStages;
  static HALFOPS_DEVICE int Top() { return ProducerThread() / kThreadsInRow; }
  static HALFOPS_DEVICE int Chunks() { return ProducerThread() % kThreadsInRow; }  // To its left.

  // A row that is to be zeros gets some other row's token.
  HALFOPS_DEVICE void LoadBatch(int first_k) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int k = first_k + (i * kWordStages + Chunks() / kCopies) * kStageK;
      const int row = std::min(k, k_end_ - kStageK) + Top() + Chunks() % kCopies * kRowsAtOnce;
      next_[i] = tokens_[std::max(row, 0)];
    }
  }

  SwizzledChunk<kRowChunks> to_{Chunks() / kRowChunks * kBoxWidth + Top(), Chunks() % kRowChunks};
  const int32_t* tokens_;
  const char* from_;
  uint32_t stride_;
  int k_end_;
  bool is_in_tile_;
  uint32_t step_ = 0;
  uint32_t current_[kWords] = {};  // Rows of the matrix.
  uint32_t next_[kWords];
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
  if (IsFirstProducerWarp()) {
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
  const bool loads_weights = IsFirstProducerWarp();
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
        if (loads_weights && gpu::ElectLane()) {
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
