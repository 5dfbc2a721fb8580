// Division by a number known at launch, as a multiplication. GPUs have no integer divider.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/vendor.h"

namespace halfops::gelu {

// Dividends are not negative.
template <typename Int, typename Product>
struct DivisorOf {
  using Unsigned = std::make_unsigned_t<Int>;

  struct Division {
    Int quotient;
    Int remainder;
  };

  Int value;
  Unsigned reciprocal;

  static DivisorOf Of(int64_t value) {
    return {static_cast<Int>(value),
            static_cast<Unsigned>(~Unsigned{0} / static_cast<uint64_t>(value))};
  }

  // The first estimate is at most 1 too low.
  HALFOPS_DEVICE Division Divide(Int x) const {
    const auto quotient =
        static_cast<Int>(Product{static_cast<Unsigned>(x)} * reciprocal >> (8 * sizeof(Int)));
    const Int remainder = x - quotient * value;
    return remainder < value ? Division{quotient, remainder}
                             : Division{quotient + 1, remainder - value};
  }
};

using Divisor = DivisorOf<int64_t, __uint128_t>;
// For the indices of threads and blocks, at a quarter of the instructions.
using SmallDivisor = DivisorOf<uint32_t, uint64_t>;

}  // namespace halfops::gelu
