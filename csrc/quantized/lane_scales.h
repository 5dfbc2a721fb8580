// Brings a lane the factors of its own four rows of K-major weights: rows g and g + 8 of each half.
//
// The four lanes that share those rows hold a *segment* of four neighbouring columns of scales, one
// each, and pass them to each other by shuffles. The next segment is in flight meanwhile.
#pragma once

#include "device/lanes.h"
#include "quantized/scales.h"

namespace halfops::quantized {

template <typename T, Format kFormat>
class LaneScales {
  static constexpr bool kHasOffset = kFormat == Format::kInt4;

 public:
  // A row past the last gets that one's scales.
  HALFOPS_DEVICE LaneScales(const Coding& coding, int group, const ScaleSource (&halves)[2], int k)
      : coding_(coding), next_(k >> Shift() & -kSegment) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const ScaleSource& source = halves[half];
      const auto row = [&](int down) {
        return (source.first + std::min(down + Lane() / 4, source.count - 1)) >> coding.row_shift;
      };
      const int64_t index = (int64_t{group} * coding.scale_rows + row(0)) * coding.scale_columns;
      lower_[half] = gpu::Opaque((row(8) - row(0)) * coding.scale_columns);
      WithScaleType<kFormat>(coding, [&](auto element) {
        scales_[half] = Advanced(source.arrays.scales, index * sizeof(element));
      });
      if constexpr (kHasOffset) {
        WithZeroType(coding, [&](auto element) {
          zeros_[half] = Advanced(source.arrays.zeros, index * sizeof(element));
        });
      }
    }
    has_scales_ = kFormat == Format::kMxfp4 || halves[0].arrays.scales != nullptr;
    has_zeros_ = kHasOffset && halves[0].arrays.zeros != nullptr;
#pragma unroll
    for (uint32_t& offset : offsets_) offset = OffsetOf<T>(kDefaultZero);
    Load();
  }

  // Takes the segment that was in flight, and starts to load the next.
  HALFOPS_DEVICE void Renew() {
    PrepareScales<T, kFormat>(coding_, scale_bits_, own_);
    if (has_zeros_) {
#pragma unroll
      for (int i = 0; i < 4; ++i) offsets_[i] = OffsetOf<T>(static_cast<int>(zero_bits_[i]));
    }
    next_ += kSegment;
    Load();
  }

  // Renews the segment if `k` lies past it. Returns the k at which it ends, or `end` if that is
  // less.
  HALFOPS_DEVICE int MoveTo(int k, int end) {
    if (k >> Shift() >= next_) Renew();
    return (end - 1) >> Shift() < next_ ? end : next_ << Shift();
  }

  // For the block that holds `k`. If that value of k does not exist, the scales are zero.
  HALFOPS_DEVICE void At(int k, bool exists, Factors (&factors)[4]) const {
    const int holder = (Lane() & -kSegment) | (k >> Shift() & (kSegment - 1));
    // A chunk of MXFP4 is a whole block, so each lane holds its own.
    const auto fetch = [&](uint32_t x) {
      return kFormat == Format::kMxfp4 ? x : gpu::Shuffle(x, holder);
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t scale = fetch(own_[i].scale);
      factors[i] = {exists ? scale : 0, kIsFloat16<T> ? fetch(own_[i].power) : 0,
                    kHasOffset ? fetch(offsets_[i]) : 0};
    }
  }

 private:
  static constexpr int kSegment = 4;
  static constexpr uint32_t kOne = 0x3f800000;  // Absent scales count as float32.

  HALFOPS_DEVICE int Shift() const {
    return kFormat == Format::kMxfp4 ? kShortestBlockShift : coding_.column_shift;
  }

  HALFOPS_DEVICE void Load() {
    const uint32_t column = std::min(next_ + Lane() % kSegment, coding_.scale_columns - 1);
    if (has_scales_) {
      WithScaleType<kFormat>(coding_, [&]<typename Element>(Element /*tag*/) {
        Read<Element>(scales_, column, scale_bits_);
      });
    }
    if (has_zeros_) {
      WithZeroType(coding_, [&]<typename Element>(Element /*tag*/) {
        Read<Element>(zeros_, column, zero_bits_);
      });
    }
  }

  static HALFOPS_DEVICE const void* Advanced(const void* array, uint64_t bytes) {
    return gpu::Opaque(array == nullptr ? nullptr : static_cast<const char*>(array) + bytes);
  }

  template <typename Element>
  HALFOPS_DEVICE void Read(const void* const (&from)[2], uint32_t column, uint32_t (&to)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to[i] = static_cast<int64_t>(gpu::LoadConstant(static_cast<const Element*>(from[i / 2]) +
                                                     (column + i % 2 * lower_[i / 2])));
    }
  }

  const Coding& coding_;
  int next_;               // The first column of the segment in flight.
  const void* scales_[2];  // Of row g of each half.
  const void* zeros_[2];
  uint32_t lower_[2];  // From there to row g + 8.
  bool has_scales_, has_zeros_;
  uint32_t scale_bits_[4] = {kOne, kOne, kOne, kOne};
  uint32_t zero_bits_[4] = {};
  Factors own_[4] = {};
  uint32_t offsets_[4];
};

}  // namespace halfops::quantized
