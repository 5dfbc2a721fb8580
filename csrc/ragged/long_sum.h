// Keeps a long sum accurate. A tensor core aligns each product to the accumulator and truncates it,
// so a sum of one sign falls short by a little with every product. So after each *run* of products,
// a kernel moves its accumulators into totals that ordinary float32 arithmetic keeps.
#pragma once

#include <cstdint>

#include "gpu/mma.h"

namespace halfops::ragged {

// The longest runs that lose less than 2^-11 of a sum, whatever the products. Runs are whole
// pipeline stages. At worst, each product loses
//
//     in wgmma      19/16 * 2^-25 of the sum, and 12,288 of them 0.89 * 2^-11
//     in mma.sync    5/4  * 2^-24 of the sum, and  6,144 of them 0.94 * 2^-11 (TF32 on sm_80)
inline constexpr int kLongestWgmmaRun = 12288;
inline constexpr int kLongestMmaRun = 6144;

// The totals of a thread's accumulators, which come in fours. They lie in local memory, since the
// registers are full. Most sums are a single run, and never touch them.
template <int kMaxFours>
class LongSum {
 public:
  // Ends a run that is not the last, in the first `used` fours.
  template <int kFours>
  HALFOPS_DEVICE void EndRun(bool is_first, float (&accumulator)[kFours][4], int used = kFours) {
    Four* totals = gpu::Opaque(totals_);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (i % kFoursAtOnce == 0 && i >= used) break;
      Four four = is_first ? Four{} : totals[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        // As in Kahan's summation, the next run starts from this addition's rounding error. That
        // is NaN once the total is infinite, and the total alone is then right.
        const float total = four.values[j] + accumulator[i][j];
        const float error = (four.values[j] - total) + accumulator[i][j];
        const bool is_finite = (gpu::FloatBits(error) & kExponentBits) != kExponentBits;
        accumulator[i][j] = is_finite ? error : 0;
        four.values[j] = total;
      }
      totals[i] = four;
    }
  }

  // Adds the earlier runs to the last.
  template <int kFours>
  HALFOPS_DEVICE void Finish(float (&accumulator)[kFours][4], int used = kFours) {
    const Four* totals = gpu::Opaque(totals_);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (i % kFoursAtOnce == 0 && i >= used) break;
      const Four four = totals[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) accumulator[i][j] += four.values[j];
    }
  }

 private:
  struct alignas(16) Four {
    float values[4];
  };
  static constexpr uint32_t kExponentBits = 0x7f800000;
  static constexpr int kFoursAtOnce = 4;  // Their loads overlap; more would spill registers.

  Four totals_[kMaxFours];
};

}  // namespace halfops::ragged
