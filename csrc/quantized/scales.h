// Loads scales and zero points in whichever types a checkpoint has them, and makes Factors of them.
// The two steps are apart, so that a kernel can work while the loads are in flight.
#pragma once

#include "quantized/dequantize.h"

namespace halfops::quantized {

// The stored rows, or columns, of one half of a warp's slabs.
struct ScaleSource {
  Scales arrays;
  int first;
  int count;  // Of those from `first` on that exist: a multiple of 8, and maybe negative.
};

// Calls `load(Element{})` with an integer type as wide as a scale.
template <Format kFormat>
HALFOPS_DEVICE void WithScaleType(const Coding& coding, auto load) {
  if constexpr (kFormat == Format::kMxfp4) {
    load(uint8_t{});
  } else {
    coding.scale_type == ScaleType::kFloat32 ? load(uint32_t{}) : load(uint16_t{});
  }
}

HALFOPS_DEVICE void WithZeroType(const Coding& coding, auto load) {
  if (coding.zero_type == ZeroType::kInt32) return load(int32_t{});
  coding.zero_type == ZeroType::kInt8 ? load(int8_t{}) : load(uint8_t{});
}

// Turns the bits of some scales into their Factors, all but the offsets.
template <typename T, Format kFormat, int kCount>
HALFOPS_DEVICE void PrepareScales(const Coding& coding, const uint32_t (&bits)[kCount],
                                  Factors (&factors)[kCount]) {
  const auto prepare = [&](auto of) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) factors[i] = of(bits[i]);
  };
  if constexpr (kFormat == Format::kMxfp4 && kIsFloat16<T>) {
    prepare([](uint32_t x) {
      return FactorsOf<T>(gpu::FloatFromBits(x == 0xff ? INT32_MAX : x << 23));
    });
  } else if constexpr (kFormat == Format::kMxfp4) {
    prepare([](uint32_t x) {
      const uint32_t pair = x * Twice(1 << 7);
      return Factors{gpu::FmaPairs(T{}, pair, 0, pair), 0, 0};  // The byte 255 gives 0 * infinity.
    });
  } else if (!kIsFloat16<T> && coding.scale_type == ScaleType::kBFloat16) {
    prepare([](uint32_t x) { return Factors{x * Twice(1), 0, 0}; });
  } else if (coding.scale_type == ScaleType::kFloat16) {
    prepare([](uint32_t x) { return FactorsOf<T>(gpu::ToFloat(Half{static_cast<uint16_t>(x)})); });
  } else {
    const int shift = kIsFloat16<T> && coding.scale_type == ScaleType::kBFloat16 ? 16 : 0;
    prepare([&](uint32_t x) { return FactorsOf<T>(gpu::FloatFromBits(x << shift)); });
  }
}

}  // namespace halfops::quantized
