// What a consumer does with its accumulators, other than the gate.
#pragma once

#include "moe/sm90/pipeline.h"
#include "ragged/sm90/store.h"

namespace halfops::moe::sm90 {

using ragged::sm90::Staging;

// The bias of one of a thread's four columns: two in each accumulator.
HALFOPS_DEVICE const float* BiasOf(const Columns& columns, const Tile& tile, int consumer, int i) {
  const int left = columns.Start(tile.column + consumer * kConsumerColumns, i / 2, kBoxWidth);
  return columns.Bias<float>(tile.group, i / 2, ragged::sm90::ColumnOfValue(left, i % 2 * 2));
}

// Called before the main loop. Loaded biases would be spilled there, and so waited for.
HALFOPS_DEVICE void PrefetchBiases(const Columns& columns, const Tile& tile, int consumer) {
  if (columns.HasBias()) gpu::PrefetchToL1(BiasOf(columns, tile, consumer, Lane() % 4));
}

HALFOPS_DEVICE void AddBiases(const Columns& columns, const Tile& tile, int consumer,
                              Accumulators& accumulators) {
  if (!columns.HasBias()) return;
  float biases[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) biases[i] = *BiasOf(columns, tile, consumer, i);
#pragma unroll
  for (int i = 0; i < kBlockRows; ++i) {
    const int half = i / (kBlockRows / 2);
    accumulators[half][i % (kBlockRows / 2) / 4][i % 4] += biases[2 * half + i / 2 % 2];
  }
}

// Stores an accumulator that starts at the tile's column `left`. Only parts of sums are float32.
template <typename T>
HALFOPS_DEVICE void Store(const gpu::TensorMap& map, const ragged::TileEpilogue& epilogue, int left,
                          Staging& staging, const gpu::HalfAccumulator& accumulator) {
  using ragged::sm90::StoreFromRegisters;
  if (epilogue.dtype() == DType::kFloat32) {
    StoreFromRegisters<float, kBlockRows>(epilogue, left, accumulator);
  } else if (epilogue.first_row() + epilogue.rows() < kBoxWidth) {  // See SlidingStore.
    StoreFromRegisters<T, kBoxWidth>(epilogue, left, accumulator);
  } else {
    ragged::sm90::StoreByTma<T>(map, epilogue, left, staging, accumulator);
  }
}

// Stores an accumulator of a weight gradient whose operands were swapped. It starts at the tile's
// column `left`, which is a row of the result, so it needs no transposing.
template <typename T>
HALFOPS_DEVICE void StoreSwapped(const Arguments& a, const Tile& own, int left, Staging& staging,
                                 const gpu::HalfAccumulator& accumulator) {
  const Problem& p = a.product.p;
  const int first_row = own.column + left;
  if (own.slot != ragged::kNoSlot) {
    float* slot = a.schedule.slots + int64_t{own.slot} * p.k * p.n + own.row;
#pragma unroll
    for (int i = 0; i < kBlockRows / 2; ++i) {
      const int row = ragged::sm90::ColumnOfValue(first_row, i);
      const int column = ragged::sm90::RowOfValue(i);
      if (row < p.n && column < own.rows) slot[row * p.k + column] = accumulator[i / 4][i % 4];
    }
    return;
  }
  const int thread = gpu::ThreadIndex() % kWarpgroupThreads;
  const int row = thread / gpu::kLanes * 16 + Lane() % 16;
#pragma unroll
  for (int first = 0; first < kBlockRows; first += kBoxWidth) {
    if (first >= own.rows) break;
    const uint32_t box = gpu::SharedAddress(staging.Take());
#pragma unroll
    for (int column = 0; column < kBoxWidth; column += 16) {
      const int chunk = column / kUnitColumns + Lane() / 16;
      gpu::StoreMatrices<false>(box + row * kBoxRowBytes + (chunk ^ row % 8) * kChunkBytes,
                                ragged::sm90::RoundRows<T>(accumulator, first + column));
    }
    if (staging.Publish(thread)) gpu::TmaStore(a.out, {own.row + first, first_row, own.group}, box);
  }
}

// The consumers of all `blocks` zero the rows that belong to no group, in all that the kernel
// writes.
HALFOPS_DEVICE void ZeroUnusedRows(const Problem& p, const Gate* gate, int blocks) {
  const int64_t thread = gpu::BlockIndex() * kConsumerThreads + gpu::ThreadIndex();
  const int64_t threads = int64_t{blocks} * kConsumerThreads;
  if (gate == nullptr) return ragged::ZeroUnusedRows<Chunk>(p, thread, threads);
  const int64_t first = ragged::UsedRows(p).end;
  const auto zero = [&]<typename Word>(void* matrix, int64_t row_bytes, Word word) {
    const int64_t words = row_bytes / sizeof(Word);
    for (int64_t i = first * words + thread; i < p.m * words; i += threads)
      static_cast<Word*>(matrix)[i] = word;
  };
  zero(gate->out, 2L * gate->hidden, Chunk{});
  if (gate->IsBackward()) zero(gate->parts, 4L * gate->CountParts(), 0.0F);
  if (!gate->keeps_z) return;
  const PreActivation& z = gate->IsBackward() ? gate->dz : gate->z;
  zero(z.chunks[0], 2L * z.stride, Chunk{});
  if (gate->arrangement == Arrangement::kPair) zero(z.chunks[1], 2L * z.stride, Chunk{});
}

}  // namespace halfops::moe::sm90
