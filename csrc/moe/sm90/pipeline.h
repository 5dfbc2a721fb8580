// The shape of an expert layer's sm90 kernel. It has the ragged kernel's tiles, stages and
// barriers, but divides a tile the other way, because TMA can neither gather rows nor multicast
// what cp.async has gathered. So the two blocks of a cluster share the weights, and each gathers
// half of the rows. A consumer has two accumulators, so that it can hold a gate beside its up
// projection.
//
//                          consumer 0          consumer 1
//                      +---------+---------+---------+---------+
//   block 0: up to 128 |   64    |   64    |   64    |   64    |
//   rows               | columns | columns | columns | columns |
//                      +---------+---------+---------+---------+
//   block 1: likewise  |         |         |         |         |
//                      +---------+---------+---------+---------+
//
// In a weight gradient, a tile's rows are columns of the gathered operand. If that is the
// cotangent, the kernel swaps the operands, and stores its result transposed.
#pragma once

#include "moe/columns.h"
#include "moe/variants.h"
#include "ragged/sm90/pipeline.h"

namespace halfops::moe::sm90 {

using gpu::kBoxRowBytes;
using gpu::kBoxWidth;
using gpu::kWarpgroupThreads;
using ragged::Tile;
using ragged::sm90::kBoxBytes;
using ragged::sm90::kClusterBlocks;
using ragged::sm90::kConsumers;
using ragged::sm90::kConsumerThreads;
using ragged::sm90::kStageK;
using ragged::sm90::PipelineState;
using ragged::sm90::RankInCluster;
using ragged::sm90::SharedStorage;
using ragged::sm90::Stage;

inline constexpr int kWarpgroupWarps = kWarpgroupThreads / gpu::kLanes;
inline constexpr int kBlockRows = 128;
inline constexpr int kConsumerColumns = 2 * kBoxWidth;

// A block's rows come in multiples of this, which in a weight gradient are whole TMA boxes.
template <Kind kKind>
inline constexpr int kRowStep = kKind == Kind::kWeightGradient ? kBoxWidth : 16;

template <Kind kKind>
inline constexpr ragged::Tiling kTiling{.height = kClusterBlocks * kBlockRows,
                                        .width = kConsumers * kConsumerColumns,
                                        .height_step = kClusterBlocks * kRowStep<kKind>,
                                        .stripe = 8,
                                        .shortest_part = 256};

using Accumulators = gpu::HalfAccumulator[2];

// As in the ragged kernel, the larger half of a stage holds what is multicast.
HALFOPS_DEVICE uint32_t BoxOfWeights(const Stage& stage, int consumer, int half) {
  return gpu::SharedAddress(stage.b) + (2 * consumer + half) * kBoxBytes;
}
HALFOPS_DEVICE char* GatheredRows(Stage& stage) { return stage.a[0]; }
static_assert(sizeof(Stage::a) == size_t{kBlockRows} * kBoxRowBytes);

// This block's rows of a tile. It may have none.
template <Kind kKind>
HALFOPS_DEVICE Tile OwnPart(Tile tile) {
  const int rows = RoundUp(CeilDiv(tile.rows, kClusterBlocks), kRowStep<kKind>);
  tile.row += RankInCluster() * rows;
  tile.rows = std::min(std::max(tile.rows - RankInCluster() * rows, 0), rows);
  return tile;
}

// Maps one source of the columns, in boxes of 64 rows. Its elements are 16 bits in any format.
inline Status MapWeights(const Product& x, const Columns& columns, int half, int box_width,
                         gpu::TensorMap& map) {
  const auto bytes = [&](uint64_t values) {
    return values * quantized::BitsOf(x.coding.format) / 8;
  };
  const Columns::Source& source = columns.sources[half];
  const bool is_k_major = x.p.kind == Kind::kTransposed;
  const uint64_t k = x.p.k;
  const uint64_t width = columns.width;
  const uint64_t groups = x.p.groups.count;
  return gpu::MakeTensorMap(
      static_cast<const char*>(source.values) + bytes(source.first * (is_k_major ? k : 1)),
      {bytes(is_k_major ? k : width) / 2, is_k_major ? width : k, groups},
      {bytes(is_k_major ? k : columns.stored), bytes(k * columns.stored)}, kBoxWidth, map,
      box_width);
}

struct Arguments {
  // Of each source of the columns if they are split, and else of each product that is added.
  gpu::TensorMap weights[2];
  gpu::TensorMap out;  // Unless it has a gate.
  Columns columns;
  Product product;  // With the columns of both sources if they are split, and after any swap.
  Schedule schedule;
  Gate gate;
  bool has_gate;

  HALFOPS_DEVICE int CountTerms() const { return product.second_rows == nullptr ? 1 : 2; }
};

}  // namespace halfops::moe::sm90
