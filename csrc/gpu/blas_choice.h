// Which of cuBLASLt's candidate kernels runs a product. Handlers cannot time them, and the first is
// usually the best, but for two kinds of product an H100 runs another one faster.
#pragma once

#include <cublasLt.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "gpu/blas.h"

namespace halfops::gpu::blas {

using Candidate = cublasLtMatmulHeuristicResult_t;
inline constexpr int kMostCandidates = 8;

// The largest power of two, up to 256, that divides the address of every row.
inline uint32_t AlignmentOf(const Matrices& x, DType dtype) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(x.data) | 256 |
                        static_cast<uint64_t>((x.row_stride | x.batch_stride) * SizeOf(dtype));
  return static_cast<uint32_t>(bits & -bits);
}

// A long sum with few results gives each multiprocessor one small tile, and they all wait for L2.
// Rows that start within a cache line make that so for larger tiles too.
inline bool WaitsForCache(const Gemm& g, const Device& device) {
  const bool ragged = std::min(AlignmentOf(g.a, g.input), AlignmentOf(g.b, g.input)) < 64;
  const int64_t largest_tile = ragged ? 24 << 10 : 8 << 10;
  return g.input != DType::kFloat32 && g.batch == 1 && g.k >= 2048 && std::min(g.m, g.n) >= 256 &&
         g.m * g.n <= largest_tile * device.multiprocessors;
}

// Zero, which is the default of each, if it cannot be read.
template <typename T>
T SettingOf(const Candidate& x, cublasLtMatmulAlgoConfigAttributes_t name) {
  T value = 0;
  size_t written = 0;
  cublasLtMatmulAlgoConfigGetAttribute(&x.algo, name, &value, sizeof(T), &written);
  return value;
}

inline bool HasCluster(const Candidate& x, std::initializer_list<uint16_t> shapes) {
  return std::ranges::count(shapes,
                            SettingOf<uint16_t>(x, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID)) != 0;
}

inline const Candidate& Choose(const Gemm& g, const Device& device,
                               std::span<const Candidate> candidates) {
  const Candidate& first = candidates.front();
  const auto prefer = [&](auto suits) -> const Candidate& {
    const auto found = std::ranges::find_if(candidates, suits);
    return found == candidates.end() ? first : *found;
  };
  // The blocks of a cluster share their loads, so eight need less of L2 than two.
  if (WaitsForCache(g, device) && first.wavesCount <= 1 &&
      HasCluster(first, {CUBLASLT_CLUSTER_SHAPE_2x1x1, CUBLASLT_CLUSTER_SHAPE_1x2x1})) {
    return prefer([](const Candidate& x) {
      return x.wavesCount <= 1 &&
             HasCluster(x, {CUBLASLT_CLUSTER_SHAPE_4x2x1, CUBLASLT_CLUSTER_SHAPE_2x4x1});
    });
  }
  // The ranking ignores the GELU. With 128 x 128 tiles, that of one tile overlaps the sums of the
  // next, which pays while sums are short. With few waves, how full the last one is matters more.
  if (g.epilogue == Epilogue::kBiasGelu && first.wavesCount >= 4) {
    const uint32_t tile = g.k <= 1024 ? CUBLASLT_MATMUL_TILE_128x128 : CUBLASLT_MATMUL_TILE_256x128;
    return prefer([tile](const Candidate& x) {
      return SettingOf<uint32_t>(x, CUBLASLT_ALGO_CONFIG_TILE_ID) == tile;
    });
  }
  return first;
}

}  // namespace halfops::gpu::blas
