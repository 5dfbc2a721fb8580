// Fills the stages of streaming_slabs.h by cp.async. The whole block copies the rows.
#pragma once

#include "moe/sm80/streaming_tile.h"

namespace halfops::moe::sm80::streaming {

template <Format kFormat, bool kKMajor>
struct Stage {
  static constexpr int kBits = quantized::BitsOf(kFormat);
  // A stage has at least 8 KB of weights, and the stages leave room for three blocks.
  static constexpr int kK = kBits == 4 ? 2 * kStepK : kStepK;
  static constexpr int kCount = kBits == 16 || kFormat == Format::kInt4 ? 3 : kBits == 8 ? 5 : 4;
  static constexpr int kWeightRows = kKMajor ? kSlabSide : kK;
  static constexpr int kWeightChunks = (kKMajor ? kK : kSlabSide) * kBits / 128;  // In a row.
  static constexpr int kRowChunks = kK / kChunkHalves;

  char weights[kWarps * kWeightRows * kWeightChunks * kChunkBytes];  // Warp by warp.
  char rows[kSlots * kRowChunks * kChunkBytes];
};

template <Format kFormat, bool kKMajor>
class Loader {
  using S = Stage<kFormat, kKMajor>;
  static constexpr int kSources = kKMajor ? 2 : 1;  // That one thread copies from.
  static constexpr int kWeightCopies = S::kWeightRows * S::kWeightChunks / gpu::kLanes;
  static constexpr int kWeightRowsAtOnce = gpu::kLanes / S::kWeightChunks;
  static constexpr int kRowCopies = kSlots * S::kRowChunks / kThreads;
  static constexpr int kSlotsAtOnce = kThreads / S::kRowChunks;

 public:
  HALFOPS_DEVICE Loader(const Arguments& a, const Pass& pass, int warp)
      : Loader(a, pass, FirstChunk(a, pass, warp)) {}

  // For each stage in turn, which starts `done` values of k into the splits. A slot with no row
  // stays as it is, since it reaches only accumulators that are not stored.
  template <bool kAligned>
  HALFOPS_DEVICE void Start(S& stage, int done) const {
    const uint64_t skipped = kKMajor ? Bytes(done) : uint64_t{stride_} * done;
#pragma unroll
    for (int i = 0; i < kSources; ++i) {
#pragma unroll
      for (int j = 0; j < kWeightCopies / kSources; ++j) {
        const uint32_t down = j * kWeightRowsAtOnce;
        // A short piece of a long row also fetches the next block's, in the same access to DRAM.
        StartChunk<kAligned, kKMajor ? 128 : 256>(
            stage.weights + weights_to_.Offset(i * kHalfColumns + down),
            weights_[i] + (skipped + uint64_t{stride_} * down), done < weight_k_[i][j]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      if (row_k_[i] == kNoRow) continue;
      StartChunk<kAligned>(stage.rows + rows_to_.Offset(i * kSlotsAtOnce),
                           rows_[i] + uint64_t{2} * static_cast<uint32_t>(done), done < row_k_[i]);
    }
  }

 private:
  struct Place {
    int warp;  // Whose weights it belongs to.
    int left;  // That warp's first column.
    int row, chunk;
  };

  // A warp copies its own weights if they are K-major. Otherwise its piece of a stored row would be
  // short, so the warps of a split take turns at whole rows of the block's columns.
  static HALFOPS_DEVICE Place FirstChunk(const Arguments& a, const Pass& pass, int warp) {
    if (kKMajor) return {warp, pass.left, Lane() / S::kWeightChunks, Lane() % S::kWeightChunks};
    const uint32_t slabs = a.SlabsAcross();
    const uint32_t own = warp % slabs;
    const uint32_t thread = own * gpu::kLanes + Lane();
    const uint32_t piece = a.columns.are_split ? CeilDiv(S::kWeightChunks, 2) : S::kWeightChunks;
    const uint32_t pieces = thread % (slabs * S::kWeightChunks) / piece;
    const int distance = static_cast<int>(pieces % slabs) - static_cast<int>(own);
    return {warp + distance, pass.left + distance * kSlabSide,
            static_cast<int>(thread / (slabs * S::kWeightChunks)),
            static_cast<int>(pieces / slabs * piece + thread % piece)};
  }

  HALFOPS_DEVICE Loader(const Arguments& a, const Pass& pass, const Place& place)
      : weights_to_(place.warp * S::kWeightRows + place.row, place.chunk),
        rows_to_(gpu::ThreadIndex() / S::kRowChunks, gpu::ThreadIndex() % S::kRowChunks) {
    const Columns& columns = a.columns;
    const int k = a.product.p.k;
    const int k_begin = pass.split * a.split_k;
    const int row = place.row;
    const int across = place.chunk * (128 / S::kBits);
    stride_ = Bytes(kKMajor ? k : columns.stored);
#pragma unroll
    for (int i = 0; i < kSources; ++i) {
      const int half = kKMajor ? i : across / kHalfColumns;
      const Columns::Source source = columns.SourceOf(half);
      const int column =
          columns.Start(place.left, half, kHalfColumns) + (kKMajor ? row : across % kHalfColumns);
      const int64_t stored_row = kKMajor
                                     ? int64_t{pass.group} * columns.stored + source.first + column
                                     : int64_t{pass.group} * k + k_begin + row;
      weights_[i] = static_cast<const char*>(source.values) + stored_row * stride_ +
                    Bytes(kKMajor ? k_begin + across : source.first + column);
#pragma unroll
      for (int j = 0; j < kWeightCopies / kSources; ++j) {
        const int down = j * kWeightRowsAtOnce;
        const bool exists = column + (kKMajor ? down : 0) < columns.width;
        weight_k_[i][j] = gpu::Opaque(exists ? k - k_begin - (kKMajor ? across : row + down) : 0);
      }
    }
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      const int slot = gpu::ThreadIndex() / S::kRowChunks + i * kSlotsAtOnce;
      const int index = slot & (a.RowsAtOnce() - 1);
      const int first = (slot << a.split_shift) / kSlots * a.split_k +
                        gpu::ThreadIndex() % S::kRowChunks * kChunkHalves;
      const bool exists = index < pass.count;
      const int64_t source = exists ? SourceRow(a, pass.rows[index]) : 0;
      rows_[i] = static_cast<const char*>(a.product.p.rows.data) + 2 * (source * k + first);
      row_k_[i] = gpu::Opaque(exists ? k - first : kNoRow);
    }
  }

  static constexpr int kNoRow = INT32_MIN;
  static HALFOPS_DEVICE uint32_t Bytes(uint32_t values) { return values / 8 * S::kBits; }

  SwizzledChunk<S::kWeightChunks> weights_to_;
  SwizzledChunk<S::kRowChunks> rows_to_;
  uint32_t stride_;
  // Where each of this thread's copies starts, and how many values of k lie from there on.
  const char* weights_[kSources];
  int weight_k_[kSources][kWeightCopies / kSources];
  const char* rows_[kRowCopies];
  int row_k_[kRowCopies];
};

}  // namespace halfops::moe::sm80::streaming
