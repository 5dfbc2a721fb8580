// How a checkpoint stores a stack of matrices. Each is [rows, columns], with its columns packed
// lowest bits first. A *block* of neighbouring values shares one scale and one zero point:
//
//     values    | block 0,0 | block 0,1 | short |      scales    | 0,0 | 0,1 | 0,2 |
//               | block 1,0 | block 1,1 | short |                | 1,0 | 1,1 | 1,2 |
#pragma once

#include <cstdint>

#include "gpu/types.h"

namespace halfops::quantized {

// Exported programs hold these numbers. kHalves is plain matrices in the dtype of the rows.
enum class Format : uint8_t { kHalves, kFp8, kInt8, kInt4, kMxfp4 };

constexpr int BitsOf(Format format) {
  if (format == Format::kHalves) return 16;
  return format == Format::kFp8 || format == Format::kInt8 ? 8 : 4;
}

enum class ScaleType : uint8_t { kFloat32, kBFloat16, kFloat16, kE8m0 };
enum class ZeroType : uint8_t { kInt32, kInt8, kUint8 };

inline constexpr int kShortestBlockShift = 5;  // Along the columns.
inline constexpr int kWholeSideShift = 30;

struct Coding {
  Format format = Format::kHalves;
  ScaleType scale_type{};
  ZeroType zero_type{};
  int row_shift = 0, column_shift = 0;  // The sides of a block, as powers of two.
  int scale_rows = 0, scale_columns = 0;

  bool operator==(const Coding&) const = default;
};

// Each is [groups, scale_rows, scale_columns].
struct Scales {
  const void* scales = nullptr;  // Null for ones.
  const void* zeros = nullptr;   // Only int4 has them. Null for 8.
};

}  // namespace halfops::quantized
