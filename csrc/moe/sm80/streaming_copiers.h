// The stages of streaming_chunks.h, and the cp.async copies that fill them.
#pragma once

#include "moe/sm80/streaming_tile.h"

namespace halfops::moe::sm80::streaming {

template <int kBits>
struct ChunkStage {
  static constexpr int kCodes = 128 / kBits;  // In a chunk.
  static constexpr int kK = 4 * kCodes;
  static constexpr int kPieces = kCodes / kChunkHalves;
  static constexpr int kRowChunks = 4 * kPieces;

  Chunk weights[4][kThreads];
  Chunk rows[kSlots][kRowChunks];

  // The swizzle spreads the same piece of eight neighbouring lanes over all banks.
  static HALFOPS_DEVICE uint32_t RowOffset(uint32_t slot, uint32_t chunk) {
    return gpu::Opaque((slot * kRowChunks + (chunk ^ (chunk / 8 * 2 + slot % 2))) * kChunkBytes);
  }
};

// A column past the last reads that one again, and is not stored.
template <int kBits>
class WeightCopier {
  using Stage = ChunkStage<kBits>;

 public:
  HALFOPS_DEVICE WeightCopier(const Arguments& a, const Pass& pass, int k_begin) {
    const Columns& columns = a.columns;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Columns::Source source = columns.SourceOf(i / 2);
      const int column = columns.Start(pass.left, i / 2, kHalfColumns) + i % 2 * 8 + Lane() / 4;
      const int64_t row =
          int64_t{pass.group} * columns.stored + source.first + std::min(column, columns.width - 1);
      from_[i] = gpu::Opaque(static_cast<const char*>(source.values) + row * Bytes(a.product.p.k) +
                             Bytes(k_begin));
    }
  }

  // For the stage that starts `done` values of k into a split. From `length` on it writes zeros.
  template <bool kAligned>
  HALFOPS_DEVICE void Start(Stage& stage, int done, int length) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      StartChunk<kAligned>(&stage.weights[i][gpu::ThreadIndex()], from_[i] + Bytes(done),
                           done < length);
    }
  }

 private:
  static HALFOPS_DEVICE uint32_t Bytes(uint32_t values) { return values / (8 / kBits); }

  const char* from_[4];
};

// The whole block copies the rows. A slot with no row reaches only accumulators that are not
// stored.
template <int kBits>
class RowCopier {
  using Stage = ChunkStage<kBits>;
  static constexpr int kRowChunks = Stage::kRowChunks;
  static constexpr int kRowCopies = kSlots * kRowChunks / kThreads;

 public:
  HALFOPS_DEVICE RowCopier(const Arguments& a, const Pass& pass)
      : to_(Stage::RowOffset(gpu::ThreadIndex() / kRowChunks, gpu::ThreadIndex() % kRowChunks)),
        needs_all_(kSlots - a.RowsAtOnce() + pass.count > kSlotsAtOnce) {
    const int k = a.product.p.k;
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      const int slot = gpu::ThreadIndex() / kRowChunks + i * kSlotsAtOnce;
      const int index = slot & (a.RowsAtOnce() - 1);
      const int first = (slot << a.split_shift) / kSlots * a.split_k +
                        gpu::ThreadIndex() % kRowChunks * kChunkHalves;
      const bool exists = index < pass.count;
      const int64_t source = exists ? SourceRow(a, pass.rows[index]) : 0;
      from_[i] =
          gpu::Opaque(static_cast<const char*>(a.product.p.rows.data) + 2 * (source * k + first));
      length_[i] = gpu::Opaque(exists ? std::max(std::min(k - first, a.split_k), 0) : 0);
    }
  }

  // A stage before the first or past the last gets zeros.
  template <bool kAligned>
  HALFOPS_DEVICE void Start(Stage& stage, uint32_t done) const {
#pragma unroll
    for (int i = kRowCopies - 1; i >= 0; --i) {
      if (i > 0 && !needs_all_) continue;
      StartChunk<kAligned>(reinterpret_cast<char*>(stage.rows[i * kSlotsAtOnce]) + to_,
                           from_[i] + uint64_t{2} * done, done < length_[i]);
    }
  }

 private:
  static constexpr int kSlotsAtOnce = kThreads / kRowChunks;

  uint32_t to_;
  bool needs_all_;  // Otherwise the first copy reaches every row.
  const char* from_[kRowCopies];
  uint32_t length_[kRowCopies];
};

}  // namespace halfops::moe::sm80::streaming
