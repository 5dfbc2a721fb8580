// Division by a number known at launch, as a multiplication. GPUs have no integer divider.
#pragma once

#include <cstdint>

#include "gpu/vendor.h"

namespace halfops::gelu {

struct Division {
  int64_t quotient;
  int64_t remainder;
};

struct Divisor {
  int64_t value;
  uint64_t reciprocal;

  static Divisor Of(int64_t value) { return {value, UINT64_MAX / static_cast<uint64_t>(value)}; }

  // For x >= 0. The first estimate is at most 1 too low.
  HALFOPS_DEVICE Division Divide(int64_t x) const {
    const auto quotient =
        static_cast<int64_t>(static_cast<__uint128_t>(static_cast<uint64_t>(x)) * reciprocal >> 64);
    const int64_t remainder = x - quotient * value;
    return remainder < value ? Division{quotient, remainder}
                             : Division{quotient + 1, remainder - value};
  }
};

}  // namespace halfops::gelu
