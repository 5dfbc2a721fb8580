// Brings one warp the factors of its slabs. It loads scales a *segment* ahead into registers, turns
// each into Factors once, and shares them between its lanes through a table in shared memory.
//
// A segment has eight *entries*. If the weights are K-major, an entry is one column of scales, and
// serves all the slabs of a block. Otherwise it is the 32 rows of scales for one slab.
#pragma once

#include "quantized/scales.h"
#include "quantized/slab.h"

namespace halfops::quantized {

template <typename T, Format kFormat, bool kKMajor>
class ScaleTable {
  static constexpr int kEntries = 8;
  static constexpr bool kHasOffset = kFormat == Format::kInt4;

  // A last entry of zeros serves slabs past the end of k. One more chunk avoids bank conflicts.
  static constexpr int kEntryChunks = kKMajor ? 9 : 4;
  using Words = Chunk[kEntries + 1][kEntryChunks];

 public:
  struct Storage {
    Words words[1 + kIsFloat16<T> + kHasOffset];
  };

  // A lane passes the half that it loads for, which is its own half of the warp. Weights that are
  // not K-major have a single source. `k_begin` is a multiple of the stride of MoveTo.
  HALFOPS_DEVICE ScaleTable(const Coding& coding, const ScaleSource& source, int group, int k_begin,
                            int k_end, Storage& storage)
      : coding_(coding), storage_(storage), arrays_(source.arrays), k_end_(k_end) {
    const int skipped = kKMajor ? Lane() / 8 % 2 * 8 : 0;
    const int first = source.first + skipped;
    exists_ = skipped < source.count;
    index_ = int64_t{group} * coding.scale_rows * coding.scale_columns +
             (kKMajor ? int64_t{first >> coding.row_shift} * coding.scale_columns
                      : first >> coding.column_shift);
    first_entry_ = (k_begin >> Shift()) - kEntries;
    if (Lane() < kEntryChunks) {
#pragma unroll
      for (Words& words : storage.words) words[kEntries][Lane()] = {};
    }
    if constexpr (kHasOffset) {  // Zero points, if there are any, replace these.
#pragma unroll
      for (int i = 0; i < kEntries; ++i)
        Store(storage.words[kIsFloat16<T> + 1], i, OffsetOf<T>(kDefaultZero));
    }
    LoadSegment(first_entry_ + kEntries);
  }

  // Called before At, at a constant stride of up to kEntries slabs that is a power of two.
  HALFOPS_DEVICE void MoveTo(int k) {
    if (k >> Shift() < first_entry_ + kEntries) return;
    first_entry_ += kEntries;
    gpu::SyncLanes();
    PublishSegment();
    gpu::SyncLanes();
    LoadSegment(first_entry_ + kEntries);
  }

  // For the slab from `k` on.
  HALFOPS_DEVICE void At(int k, SlabFactors& factors) const {
    const int entry = k < k_end_ ? (k >> Shift()) - first_entry_ : kEntries;
    const auto read = [&](int kind) {
      return *reinterpret_cast<const Chunk*>(
          reinterpret_cast<const char*>(storage_.words[kind][entry]) + own_);
    };
    const Chunk scales = read(0);
    const Chunk powers = read(kIsFloat16<T>);
    const Chunk offsets = read(kIsFloat16<T> + kHasOffset);
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = {scales.word[i], powers.word[i], offsets.word[i]};
  }

 private:
  HALFOPS_DEVICE int Shift() const { return kKMajor ? coding_.column_shift : kShortestBlockShift; }

  // If the weights are K-major, eight lanes load neighbouring entries of a row, for eight rows.
  // Otherwise each lane loads its own row of every entry.
  template <typename Element>
  HALFOPS_DEVICE void Load(const void* array, int first_entry, uint32_t (&to)[kEntries]) const {
    const int column = kKMajor ? first_entry + Lane() % kEntries : 0;
    if (kKMajor && (!exists_ || column > (k_end_ - 1) >> Shift())) return;
    const Element* from = static_cast<const Element*>(array) + index_ + column;
    // Hidden, or the compiler would keep all eight offsets in registers through the main loop.
    const uint32_t stride = gpu::Opaque(static_cast<uint32_t>(coding_.scale_columns));
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      const int row = kKMajor ? i : (first_entry + i) * kSlabSide + Lane();
      const bool exists = kKMajor || (exists_ && row < k_end_);
      to[i] = exists ? static_cast<int64_t>(
                           from[uint64_t{static_cast<uint32_t>(row) >> coding_.row_shift} * stride])
                     : 0;
    }
  }

  HALFOPS_DEVICE void LoadSegment(int first_entry) {
    if (first_entry > (k_end_ - 1) >> Shift()) return;
    if (kFormat != Format::kMxfp4 && arrays_.scales == nullptr) {
#pragma unroll
      for (uint32_t& bits : scales_) bits = gpu::FloatBits(1);
    } else {
      WithScaleType<kFormat>(coding_, [&]<typename Element>(Element /*tag*/) {
        Load<Element>(arrays_.scales, first_entry, scales_);
      });
    }
    if (!kHasOffset || arrays_.zeros == nullptr) return;
    WithZeroType(coding_, [&]<typename Element>(Element /*tag*/) {
      Load<Element>(arrays_.zeros, first_entry, zeros_);
    });
  }

  HALFOPS_DEVICE void Store(Words& words, int i, uint32_t pair) const {
    if constexpr (kKMajor) {
      words[Lane() % kEntries][i].word[Lane() / kEntries] = pair;
    } else {
      reinterpret_cast<uint16_t*>(&words[i][Lane() / 2 % 4].word[Lane() / 8])[Lane() % 2] = pair;
    }
  }

  HALFOPS_DEVICE void PublishSegment() const {
    Factors factors[kEntries];
    PrepareScales<T, kFormat>(coding_, scales_, factors);
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      Store(storage_.words[0], i, factors[i].scale);
      if constexpr (kIsFloat16<T>) Store(storage_.words[1], i, factors[i].power);
    }
    if constexpr (kHasOffset) {
      if (arrays_.zeros == nullptr) return;
#pragma unroll
      for (int i = 0; i < kEntries; ++i) {
        Store(storage_.words[kIsFloat16<T> + 1], i, OffsetOf<T>(static_cast<int>(zeros_[i])));
      }
    }
  }

  const Coding& coding_;
  Storage& storage_;
  Scales arrays_;
  int k_end_;
  uint32_t own_ = gpu::Opaque((kKMajor ? Lane() / 4 : Lane() % 4) * kChunkBytes);  // In an entry.
  bool exists_;
  int64_t index_;    // Of this lane's first scale.
  int first_entry_;  // Of the segment in the table.
  uint32_t scales_[kEntries] = {};
  uint32_t zeros_[kEntries] = {};
};

// Plain halves have no scales.
template <typename T, bool kKMajor>
class ScaleTable<T, Format::kHalves, kKMajor> {
 public:
  struct Storage {};

  HALFOPS_DEVICE explicit ScaleTable(const auto&... /*unused*/) {}
  HALFOPS_DEVICE void MoveTo(int /*k*/) {}
  HALFOPS_DEVICE void At(int /*k*/, SlabFactors& /*factors*/) const {}
};

}  // namespace halfops::quantized
