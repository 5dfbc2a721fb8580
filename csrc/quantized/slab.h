// A *slab* is what one warp unpacks at a time: the weights for 32 columns of a product and 32
// values of k. It comes from shared memory as the checkpoint has it, and leaves as four A operands
// of a tensor core, which mma.sync and wgmma lay out alike:
//
//                      k 0-15    k 16-31      In each, lane 4 g + t holds rows g and g + 8,
//     first half     |  0, 0   |  0, 1   |    at k = 2 t, 2 t + 1, 2 t + 8 and 2 t + 9.
//     second half    |  1, 0   |  1, 1   |
//
// Weights are *K-major* if k runs along their stored rows. Otherwise the product's columns do, and
// a lane gets neighbouring ones, in the order of ColumnInSlab.
#pragma once

#include "device/lanes.h"
#include "device/swizzle.h"
#include "quantized/dequantize.h"

namespace halfops::quantized {

inline constexpr int kSlabSide = 32;
inline constexpr int kHalfColumns = kSlabSide / 2;

struct Slab {
  Chunk operands[2][2];
};

// A lane's factors. If the weights are K-major, these are for its rows g, g + 8, g + 16 and g + 24.
// Otherwise they are for its pairs of k from 2 t, 2 t + 8, 2 t + 16 and 2 t + 24 on.
using SlabFactors = Factors[4];

// The column of this lane's row g + 8 * `lower` of a half.
template <Format kFormat, bool kKMajor>
HALFOPS_DEVICE int ColumnInSlab(int half, int lower) {
  const int g = Lane() / 4;
  if (kKMajor || kFormat == Format::kHalves) return half * kHalfColumns + 8 * lower + g;
  return BitsOf(kFormat) == 8 ? half * kHalfColumns + 2 * g + lower : 4 * g + 2 * half + lower;
}

// Reads a warp's slabs from stored rows of kRowChunks chunks. If they are K-major, the second half
// lies kHalfStride rows below the first.
template <typename T, Format kFormat, bool kKMajor, int kRowChunks, int kHalfStride>
class SlabReader {
  static constexpr int kBits = BitsOf(kFormat);

 public:
  // For slabs whose first half starts at this row and chunk.
  HALFOPS_DEVICE SlabReader(int row, int chunk) : own_(row + OwnRow(), chunk + OwnChunk()) {}

  HALFOPS_DEVICE Slab Read(const char* rows, int k, const SlabFactors& factors) const {
    Slab slab;
    if constexpr (kBits == 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i / 2;
        const int first = k + i % 2 * 16;
        slab.operands[half][i % 2] =
            gpu::LoadMatrices<!kKMajor>(rows + (kKMajor ? own_.Offset(half * kHalfStride, first / 8)
                                                        : own_.Offset(first, 2 * half)));
      }
    } else if constexpr (kKMajor) {
#pragma unroll
      for (int i = 0; i < 4; ++i) UnpackRow(rows, k, i / 2, i % 2, factors[i], slab);
    } else {
#pragma unroll
      for (int i = 0; i < kBits / 4; ++i) UnpackColumns(rows, k, i, factors, slab);
    }
    return slab;
  }

 private:
  static HALFOPS_DEVICE int OwnRow() {
    if (kBits < 16) return kKMajor ? Lane() / 4 : Lane();
    return kKMajor ? Lane() % 16 : Lane() / 16 * 8 + Lane() % 8;
  }
  static HALFOPS_DEVICE int OwnChunk() {
    if (kBits < 16) return 0;
    return kKMajor ? Lane() / 16 : Lane() / 8 % 2;
  }

  // The four lanes that share a row all load it, and each picks its own bytes.
  HALFOPS_DEVICE void UnpackRow(const char* rows, int k, int half, int lower,
                                const Factors& factors, Slab& slab) const {
    const uint32_t t = Lane() % 4;
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) {
      const Chunk x = *reinterpret_cast<const Chunk*>(
          rows + own_.Offset(half * kHalfStride + 8 * lower, k * kBits / 128 + i));
#pragma unroll
      for (int j = 0; j < 16 / kBits; ++j) {
        uint32_t codes = 0;
        if constexpr (kBits == 4) {
          // The product copies the byte, so that its upper code starts the upper half.
          codes = gpu::PermuteBytes(x.word[j], 0, 0x4440 + t) * 0x1001;
        } else {
          const uint32_t bytes = kFormat == Format::kFp8 ? 0x10 + 0x22 * t : 0x100 + 0x202 * t;
          codes = gpu::PermuteBytes(x.word[2 * j], x.word[2 * j + 1], bytes);
        }
        const int eight = 2 * i + j;
        slab.operands[half][eight / 2].word[eight % 2 * 2 + lower] =
            Dequantize<T, kFormat>(codes, factors);
      }
    }
  }

  // Transposed as halves, each word has a few columns at one k below, and at the next k above.
  HALFOPS_DEVICE void UnpackColumns(const char* rows, int k, int chunk, const SlabFactors& factors,
                                    Slab& slab) const {
    constexpr int kCodes = 16 / kBits;
    const Chunk x = gpu::LoadMatrices<true>(rows + own_.Offset(k, chunk));
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
      const uint32_t word = x.word[eight];
      Chunk pairs{};
      if constexpr (kBits == 4) pairs = DequantizeWord<T, kFormat>(word, factors[eight]);
#pragma unroll
      for (int code = 0; code < kCodes; ++code) {
        if constexpr (kBits == 8) {
          const uint32_t codes = kFormat == Format::kFp8
                                     ? gpu::PermuteBytes(word, 0, 0x20 + 0x11 * code)
                                     : word >> code * kBits;
          pairs.word[code] = Dequantize<T, kFormat>(codes, factors[eight]);
        }
        const int row = chunk * kCodes + code;
        slab.operands[row / 2][eight / 2].word[eight % 2 * 2 + row % 2] = pairs.word[code];
      }
    }
  }

  SwizzledChunk<kRowChunks> own_;
};

}  // namespace halfops::quantized
