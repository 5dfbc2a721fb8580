// The k best elements of each row, sorted, with ties to the lower index.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/status.h"
#include "gpu/vendor.h"

namespace halfops::top_k {

struct Problem {
  const void* input;       // [rows, n]
  const int32_t* lengths;  // [rows], or null
  void* values;            // [rows, k]
  int32_t* indices;        // [rows, k]
  std::byte* scratch;      // [rows, scratch_bytes], with each row 16-byte aligned
  int64_t scratch_bytes;
  int64_t rows;
  uint32_t n;
  uint32_t k;
  // Both half types order their bits alike, so kernels know only an element's size.
  int element_bytes;
  uint32_t flip;    // The sign bits of a word to select the smallest, else 0.
  uint32_t filler;  // The bits of the value in slots that a short row leaves over.
};

Status TopK(const Problem& problem, gpu::Stream stream);

}  // namespace halfops::top_k
