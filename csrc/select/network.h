// Sorting networks on a thread's registers, best first. Sizes are powers of two.
#pragma once

#include "gpu/vendor.h"
#include "select/keys.h"

namespace halfops::select {

template <typename T>
HALFOPS_DEVICE void Order(T& better, T& worse) {
  const T a = better;
  const T b = worse;
  better = Max(a, b);
  worse = gpu::Lesser(a, b, better);
}

// Batcher's merge of the sorted halves of every kStride-th element in [kFirst, kFirst + kSize).
template <int kFirst, int kSize, int kStride, typename T, int kCount>
HALFOPS_DEVICE void MergeOddEven(T (&x)[kCount]) {
  if constexpr (2 * kStride >= kSize) {
    Order(x[kFirst], x[kFirst + kStride]);
  } else {
    MergeOddEven<kFirst, kSize, 2 * kStride>(x);
    MergeOddEven<kFirst + kStride, kSize, 2 * kStride>(x);
#pragma unroll
    for (int i = kStride; i + kStride < kSize; i += 2 * kStride) {
      Order(x[kFirst + i], x[kFirst + i + kStride]);
    }
  }
}

template <int kSize, int kFirst = 0, typename T, int kCount>
HALFOPS_DEVICE void Sort(T (&x)[kCount]) {
  if constexpr (kSize > 1) {
    Sort<kSize / 2, kFirst>(x);
    Sort<kSize / 2, kFirst + (kSize / 2)>(x);
    MergeOddEven<kFirst, kSize, 1>(x);
  }
}

// Sorts a sequence that falls and then rises, or a rotation of one.
template <typename T, int kCount>
HALFOPS_DEVICE void SortBitonic(T (&x)[kCount]) {
#pragma unroll
  for (int distance = kCount / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & distance) == 0) Order(x[i], x[i | distance]);
    }
  }
}

// Leaves in `best` the best of two sorted sequences.
template <typename T, int kCount, int kOthers>
HALFOPS_DEVICE void KeepBest(T (&best)[kCount], const T (&others)[kOthers]) {
#pragma unroll
  for (int i = 0; i < kOthers; ++i) best[kCount - 1 - i] = Max(best[kCount - 1 - i], others[i]);
  SortBitonic(best);
}

}  // namespace halfops::select
