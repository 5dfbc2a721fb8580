// The shape of the streaming kernel, and how a block finds its rows.
//
// A block takes up to 32 rows of one expert. Each of its warps takes the 32 columns of a slab. If
// that would leave multiprocessors idle, several warps *split* the k of the same columns, and the
// block takes fewer rows at a time:
//
//                   1 split              2 splits        4 splits
//     warps      0   1   2   3            0   1              0
//                                         2   3              1      k runs down
//                                                            2
//                                                            3
#pragma once

#include "moe/columns.h"
#include "moe/variants.h"
#include "quantized/scale_table.h"
#include "ragged/scheduler.h"

namespace halfops::moe::sm80::streaming {

using quantized::Format;
using quantized::kHalfColumns;
using quantized::kSlabSide;

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * gpu::kLanes;
inline constexpr int kSlots = 32;  // For rows in a stage. Each split has an equal share of them.
inline constexpr int kStepK = 2 * kSlabSide;

// Tiles of rows that are sorted by expert. The scheduler sees a block's columns as one.
inline constexpr ragged::Tiling kTiling{
    .height = kSlots, .width = 1, .height_step = 8, .stripe = 8, .shortest_part = 0};

struct Arguments {
  Product product;  // `p.n` counts the blocks across.
  Columns columns;
  Choices choices;
  ragged::Schedule schedule;
  Gate gate;
  int split_shift;
  int split_k;  // The length of each split, in whole stages.
  bool has_gate;
  bool is_aligned;

  constexpr int SlabsAcross() const { return kWarps >> split_shift; }
  constexpr int RowsAtOnce() const { return kSlots >> split_shift; }
};

// The rows of a block, as rows of the result.
struct RowList {
  uint32_t count;
  int rows[kMostUnsortedRows];
};

struct Assignment {
  int group;
  int block_column;
  int rows;  // In the list. There may be none.
};

HALFOPS_DEVICE Assignment ListSortedRows(const Arguments& a, RowList& list) {
  ragged::TileScheduler<kTiling> scheduler(a.product.p, a.schedule, a.product.p.kind);
  const ragged::Tile tile = scheduler.At(gpu::BlockIndex());
  if (gpu::ThreadIndex() < kSlots) list.rows[gpu::ThreadIndex()] = tile.row + gpu::ThreadIndex();
  gpu::SyncBlock();
  return {tile.group, tile.column, tile.rows};
}

// There are blocks for every expert, or if the choices are fewer, for each of those. The first
// choice of an expert then stands for it. The order of the list changes no bit of the result.
HALFOPS_DEVICE Assignment ListChosenRows(const Arguments& a, RowList& list) {
  const Problem& p = a.product.p;
  const uint32_t across = p.n;
  const auto own = static_cast<int>(gpu::BlockIndex() / across);
  const bool is_for_choice = p.m < p.groups.count;
  constexpr int kLoads = kMostUnsortedRows / kThreads;
  int chosen[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int row = i * kThreads + gpu::ThreadIndex();
    chosen[i] = row < p.m ? a.choices.experts[row] : -1;
  }
  const int group = is_for_choice ? a.choices.experts[own] : own;
  const auto is_kept = [&](int expert) { return expert >= 0 && expert < p.groups.count; };
  if (gpu::ThreadIndex() == 0) list.count = 0;
  gpu::SyncBlock();
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int row = i * kThreads + gpu::ThreadIndex();
    if (a.choices.places != nullptr && gpu::BlockIndex() == 0 && row < p.m) {
      a.choices.places[row] = is_kept(chosen[i]) ? row : ~row;
    }
    if (chosen[i] != group || !is_kept(group)) continue;
    // An earlier choice of the expert marks the count as too large.
    const uint32_t place = gpu::AtomicAdd(&list.count, is_for_choice && row < own ? 1 << 16 : 1);
    if (place < kMostUnsortedRows) list.rows[place] = row;
  }
  gpu::SyncBlock();
  const int rows = list.count <= kMostUnsortedRows ? static_cast<int>(list.count) : 0;
  return {group, static_cast<int>(gpu::BlockIndex() % across), gpu::Shuffle(rows, 0)};
}

// The row of the operand that gives a row of the result.
HALFOPS_DEVICE int SourceRow(const Arguments& a, int row) {
  if (a.choices.experts != nullptr) return static_cast<uint32_t>(row) / a.choices.per_row;
  return a.product.tokens == nullptr ? row : a.product.tokens[row];
}

// One warp's part of a pass over the weights, for some of the block's rows.
struct Pass {
  int group;
  int left;  // The first of the warp's columns.
  int split;
  const int* rows;
  int count;
};

inline constexpr int kEights = kSlots / 8;
using Accumulators = float[kEights * 2][4];  // For each eight rows, those of both halves.

// An array that is a slice of XLA's buffer may start at any byte. It is then copied at once.
template <bool kAligned, int kPrefetchedBytes = 128>
HALFOPS_DEVICE void StartChunk(void* to, const char* from, bool exists) {
  if constexpr (kAligned) {
    gpu::StartCopyOrZero<kPrefetchedBytes>(to, from, exists);
  } else {
#pragma unroll 1
    for (int i = 0; i < kChunkBytes; ++i) static_cast<char*>(to)[i] = exists ? from[i] : 0;
  }
}

}  // namespace halfops::moe::sm80::streaming
