// The shape of the sm90 kernel for quantized weights. A block has the rows and the accumulators of
// pipeline.h, but works alone: its weights are so few bytes that sharing them would gain nothing.
// TMA loads them as the checkpoint has them, and the consumers unpack them into registers, from
// where wgmma takes its 64-row operand.
#pragma once

#include "moe/sm90/relay.h"

namespace halfops::moe::sm90::unpacking {

using quantized::Format;
using quantized::kHalfColumns;
using quantized::kSlabSide;

inline constexpr ragged::Tiling kTiling{.height = kBlockRows,
                                        .width = kConsumers * kConsumerColumns,
                                        .height_step = 16,
                                        .stripe = 8,
                                        .shortest_part = 256};

// A consumer has one TMA box of 64 rows for each accumulator if its weights are K-major, and else
// one for both.
template <Format kFormat, bool kKMajor>
struct Stage {
  static constexpr int kBits = quantized::BitsOf(kFormat);
  static constexpr int kBoxes = kKMajor ? 2 : 1;
  static constexpr int kRowChunks = (kKMajor ? kStageK : kConsumerColumns) * kBits / 128;

  char rows[kBlockRows * kBoxRowBytes];
  char weights[kConsumers][kBoxes][kBoxWidth * kRowChunks * kChunkBytes];
};

template <typename T, Format kFormat, bool kKMajor>
struct SharedStorage {
  using S = Stage<kFormat, kKMajor>;
  using Table = quantized::ScaleTable<T, kFormat, kKMajor>;
  using Tables = Table::Storage[kConsumers * kWarpgroupWarps];
  static constexpr int kStages =
      (gpu::kHopperSharedBytes - gpu::kBoxAlignment - ragged::sm90::kBookkeepingBytes -
       kConsumers * sizeof(ragged::sm90::StoreBuffers) - sizeof(Tables)) /
      sizeof(S);
  static_assert(kStages >= 4, "fewer stages stall the tensor cores");

  S stages[kStages];
  ragged::sm90::StoreBuffers out[kConsumers];
  Tables scales;
  gpu::Mbarrier full[kStages];
  gpu::Mbarrier empty[kStages];
  Relay<kStages> relay;
  // The queue of tiles, as in the ragged kernel.
  Tile tiles[kStages];
  gpu::Mbarrier tile_read[kStages];
};

// A position in the ring of stages, and the parity of the mbarrier phase that goes with it.
template <int kStages>
struct Position {
  uint32_t index = 0;
  uint32_t phase = 0;

  HALFOPS_DEVICE void Advance() {
    const bool wraps = index == kStages - 1;
    index = wraps ? 0 : index + 1;
    phase ^= static_cast<uint32_t>(wraps);
  }
};

struct Arguments {
  gpu::TensorMap weights[2];  // Of each source of the columns.
  gpu::TensorMap out;         // Unless it has a gate.
  Columns columns;
  Product product;  // With the columns of both sources, if they are split.
  Schedule schedule;
  Gate gate;
  bool has_gate;
};

}  // namespace halfops::moe::sm90::unpacking
