// gelu(x + bias) * gate and its gradients. The bias is [batch, n]; all else is [batch, rows, n].
#pragma once

#include <cstdint>

#include "gpu/status.h"
#include "gpu/types.h"
#include "gpu/vendor.h"

namespace halfops::gelu {

// Null marks an array that is absent or not wanted. With a cotangent, the pass is backward.
template <typename T>
struct Arrays {
  const T* x;
  const T* bias;
  const T* gate;
  const T* cotangent;
  T* result;  // The value, or backward the gradient of x.
  T* gate_gradient;
};

struct Problem {
  DType dtype;
  bool approximate;
  int64_t batch;
  int64_t rows;
  int64_t n;
  Arrays<void> arrays;
};

struct BiasGradient {
  void* sums;  // [batch, n]
  DType dtype;
  float* scratch;  // Of any size; with little, few blocks share a column.
  int64_t scratch_size;
};

// Either pass, without the bias gradient. No size may be zero.
Status LaunchFlat(const Problem& problem, gpu::Stream stream);

// The backward pass with the bias gradient. Only `rows` may be zero.
Status LaunchColumns(const Problem& problem, const BiasGradient& gradient, gpu::Stream stream);

}  // namespace halfops::gelu
