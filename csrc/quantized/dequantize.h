// Turns two codes and their scales into a pair of halves. A code becomes its value exactly, so the
// only roundings are those of the scale and of the product.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "device/packed.h"
#include "gpu/mma.h"
#include "quantized/coding.h"

namespace halfops::quantized {

// A scale and a zero point as Dequantize takes them. Each word holds a half for either code.
struct Factors {
  uint32_t scale;
  uint32_t power;   // float16 lacks the range of a scale, so there a power of two follows it.
  uint32_t offset;  // In int4, the negative of the zero point plus kMagic.
};

template <typename T>
inline constexpr bool kIsFloat16 = std::is_same_v<T, Half>;

constexpr uint32_t Twice(uint32_t half) { return half << 16 | half; }

// The number from which T counts in ones, so that a code in its low bits adds to it.
template <typename T>
inline constexpr float kMagic = kIsFloat16<T> ? 1024 : 128;
template <typename T>
inline constexpr uint32_t kMagicBits = Twice(kIsFloat16<T> ? 0x6400 : 0x4300);
template <typename T>
inline constexpr uint32_t kOnes = Twice(kIsFloat16<T> ? 0x3c00 : 0x3f80);
inline constexpr uint32_t kSigns = Twice(0x8000);
inline constexpr uint32_t kNans = Twice(0x7fff);
inline constexpr int kDefaultZero = 8;
inline constexpr int kLargestZero =
    128;  // Either way. The offset of a larger one would be rounded.

template <typename T>
HALFOPS_DEVICE uint32_t OffsetOf(int zero) {
  const float offset = -kMagic<T> - static_cast<float>(zero);
  return zero < -kLargestZero || zero > kLargestZero ? kNans : gpu::RoundPair(T{}, offset, offset);
}

// Fills in the scale and the power. Scales that would be rounded to subnormals count as zero.
template <typename T>
HALFOPS_DEVICE Factors FactorsOf(float scale) {
  if constexpr (kIsFloat16<T>) {
    constexpr int kBias = 127;
    constexpr float kLargest = 65504;
    const auto exponent = static_cast<int>(gpu::FloatBits(scale) >> 23 & 0xff) - kBias;
    const int power = std::min(std::max(exponent, -14), 15);
    float rest = scale * gpu::FloatFromBits((kBias - power) << 23);
    // Every weight but zero overflows even so, and zero must not meet an infinity.
    if (exponent <= kBias) rest = fminf(fmaxf(rest, -kLargest), kLargest);
    return {gpu::RoundPair(T{}, rest, rest), Twice((power + 15) << 10), 0};
  } else {
    if (fabsf(scale) < 0x1p-126F) scale = 0;
    return {gpu::RoundPair(T{}, scale, scale), 0, 0};
  }
}

template <typename T>
HALFOPS_DEVICE uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  return gpu::FmaPairs(T{}, a, b, kSigns);
}

// The value of an 8-bit code in the low byte of each half of `codes`. The other bytes are ignored.
template <typename T>
HALFOPS_DEVICE uint32_t DecodeInt8(uint32_t codes) {
  // The top bit counts as -128, and does so in the mantissa of float16 and the exponent of
  // bfloat16.
  const uint32_t low = gpu::SelectBits(Twice(0x7f), codes, kMagicBits<T>);
  const uint32_t top = gpu::SelectBits(Twice(0x80), codes, kMagicBits<T> | kSigns);
  return gpu::FmaPairs(T{}, low, kOnes<T>, top);
}

// Here the codes are the two low bytes.
template <typename T>
HALFOPS_DEVICE uint32_t DecodeFp8(uint32_t codes) {
#ifdef HALFOPS_CONVERTS_FP8
  const uint32_t pair = gpu::ConvertFp8Pair(static_cast<uint16_t>(codes));
#else
  const uint32_t bytes = gpu::PermuteBytes(codes, 0, 0x1404);
  const uint32_t magnitudes = bytes >> 1 & Twice(0x3f80);
  const uint32_t nans = (magnitudes + Twice(0x80)) & Twice(0x4000);  // Only all ones carry so far.
  const uint32_t pair = MultiplyPairs<Half>((bytes & kSigns) | magnitudes | nans, Twice(0x5c00));
#endif
  if constexpr (kIsFloat16<T>) return pair;
  const Chunk halves{{pair}};
  return gpu::PermuteBytes(gpu::FloatBits(Unpack<Half>(halves, 0)),
                           gpu::FloatBits(Unpack<Half>(halves, 1)), 0x7632);
}

// An e2m1 code is decoded from the bottom of an exponent and the top of a mantissa, where its
// subnormal is T's too. Its sign is then in place, and the other bits of `placed` are ignored.
template <typename T>
HALFOPS_DEVICE uint32_t DecodePlacedE2m1(uint32_t placed) {
  if constexpr (kIsFloat16<T>)
    return MultiplyPairs<T>(placed & Twice(0x8e00), Twice(0x7400));  // 2^14
  return MultiplyPairs<T>(placed & Twice(0x81c0), Twice(0x7e80));    // 2^126
}

template <typename T>
HALFOPS_DEVICE uint32_t DecodeE2m1(uint32_t codes) {
  if constexpr (kIsFloat16<T>)
    return DecodePlacedE2m1<T>(gpu::SelectBits(kSigns, codes << 12, codes << 9));
  return DecodePlacedE2m1<T>((codes & Twice(0xf)) * 0x1040);  // Both shifts at once.
}

template <typename T>
HALFOPS_DEVICE uint32_t Scaled(uint32_t values, const Factors& factors) {
  values = MultiplyPairs<T>(values, factors.scale);
  return kIsFloat16<T> ? MultiplyPairs<T>(values, factors.power) : values;
}

// A code lies in the low bits of each half of `codes`, but for fp8's, which are its two low bytes.
template <typename T, Format kFormat>
HALFOPS_DEVICE uint32_t Dequantize(uint32_t codes, const Factors& factors) {
  uint32_t values = 0;
  if constexpr (kFormat == Format::kFp8) values = DecodeFp8<T>(codes);
  if constexpr (kFormat == Format::kInt8) values = DecodeInt8<T>(codes);
  if constexpr (kFormat == Format::kMxfp4) values = DecodeE2m1<T>(codes);
  if constexpr (kFormat == Format::kInt4) {
    const uint32_t raised = gpu::SelectBits(Twice(0xf), codes, kMagicBits<T>);
    values = gpu::FmaPairs(T{}, raised, kOnes<T>, factors.offset);
  }
  return Scaled<T>(values, factors);
}

// All eight 4-bit codes of a word. Word i of the result has codes i and i + 4.
template <typename T, Format kFormat>
HALFOPS_DEVICE Chunk DequantizeWord(uint32_t codes, const Factors& factors) {
  Chunk pairs;
  if constexpr (kFormat == Format::kMxfp4) {
    // Codes that lie kApart codes apart can be placed together, since their bits do not meet.
    constexpr int kApart = kIsFloat16<T> ? 2 : 1;
    constexpr int kGap = kIsFloat16<T> ? 3 : 6;  // That opens between a sign and its magnitude.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int top = i == 0 ? 3 : kApart;
      const int up = 12 - 4 * top;
      const uint32_t magnitudes = i == 0 ? codes >> kGap : codes << (up - kGap);
      const uint32_t placed =
          gpu::SelectBits(kSigns | kSigns >> 4 * kApart, codes << up, magnitudes);
      pairs.word[top] = Scaled<T>(DecodePlacedE2m1<T>(placed), factors);
      pairs.word[top - kApart] = Scaled<T>(DecodePlacedE2m1<T>(placed << 4 * kApart), factors);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs.word[i] = Dequantize<T, kFormat>(codes >> 4 * i, factors);
  }
  return pairs;
}

}  // namespace halfops::quantized
