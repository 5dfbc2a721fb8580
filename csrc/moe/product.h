// The products of an expert layer. They are ragged products, with two additions. One operand may be
// *gathered*: its row r is then row tokens[r] of the layer's input or cotangent, which is never
// copied. And a second product may be added to the first, before the one rounding.
//
// Operands are float16 or bfloat16, but for weights that are quantized. All have rows of whole
// chunks.
#pragma once

#include <cstdint>

#include "quantized/coding.h"
#include "ragged/plan.h"

namespace halfops::moe {

using ragged::Kind;
using ragged::Problem;
using ragged::Schedule;
using ragged::Scratch;

struct Product {
  Problem p;
  const int32_t* tokens = nullptr;  // [m], or null if nothing is gathered.
  bool gathers_cotangent = false;   // In a weight gradient. Otherwise the rows are gathered.
  // Shaped like those of `p`. A weight gradient has none.
  const void* second_rows = nullptr;
  const void* second_weights = nullptr;
  // Of the weights, unless there is a second product.
  quantized::Coding coding{};
  quantized::Scales scales{};
  // Whether the bias has the dtype of the rows after all. Only the streaming kernel takes that.
  bool has_half_bias = false;

  constexpr bool IsQuantized() const { return coding.format != quantized::Format::kHalves; }
};

// The product of the gathered tokens with one matrix of `w_in`, or with the two of a pair. The
// second differs from the first in its weights and its epilogue.
struct Projections {
  Product first;
  const void* second_weights = nullptr;
  quantized::Scales second_scales{};
  ragged::Epilogue second_epilogue{};
};

}  // namespace halfops::moe
