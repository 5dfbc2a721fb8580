// The sizes of cuBLASLt's tiles and clusters, which it gives only in the names of its enumerators.
#pragma once

#include <cublasLt.h>

#include <array>
#include <cstddef>
#include <string_view>
#include <utility>

namespace halfops::gpu::blas {

// Along our n, which is cuBLASLt's m, and along our m. Zero if the enumerator names no size.
struct Extent {
  int across = 0, down = 0;
};

// The first two numbers of a name such as CUBLASLT_MATMUL_TILE_128x160.
template <auto kEnumerator>
constexpr Extent ReadName() {
  const std::string_view signature = __PRETTY_FUNCTION__;
  size_t at = signature.find_first_of("123456789;]", signature.find("CUBLASLT_"));
  const auto number = [&] {
    int value = 0;
    for (; at < signature.size() && signature[at] >= '0' && signature[at] <= '9'; ++at) {
      value = 10 * value + signature[at] - '0';
    }
    ++at;
    return value;
  };
  return {number(), number()};
}

// Constants of their own, since one expression for a whole table is more than clang evaluates.
template <auto kEnumerator>
inline constexpr Extent kExtent = ReadName<kEnumerator>();

template <auto kEnd>
inline constexpr auto kExtents = []<size_t... kValues>(std::index_sequence<kValues...>) {
  return std::array<Extent, kEnd>{kExtent<static_cast<decltype(kEnd)>(kValues)>...};
}(std::make_index_sequence<kEnd>());

// A newer library may return a value that these headers lack.
template <auto kEnd>
constexpr Extent ExtentOf(size_t value) {
  return value < kEnd ? kExtents<kEnd>[value] : Extent{};
}

static_assert(ExtentOf<CUBLASLT_MATMUL_TILE_END>(CUBLASLT_MATMUL_TILE_128x160).down == 160);
static_assert(ExtentOf<CUBLASLT_CLUSTER_SHAPE_END>(CUBLASLT_CLUSTER_SHAPE_4x2x1).across == 4);
static_assert(ExtentOf<CUBLASLT_CLUSTER_SHAPE_END>(CUBLASLT_CLUSTER_SHAPE_AUTO).across == 0);

}  // namespace halfops::gpu::blas
