// The streaming kernel's epilogue: it adds the splits and the bias, runs the gate, and stores.
#pragma once

#include "moe/sm80/streaming_tile.h"
#include "moe/unit.h"

namespace halfops::moe::sm80::streaming {

struct alignas(16) Four {
  float values[4];
};
using Sums = Four[kWarps][2 * kEights][gpu::kLanes];  // Every lane's accumulators.

// Each lane loads the bias of one of the warp's columns. It does so before the main loop and
// converts it afterwards, which hides the latency.
HALFOPS_DEVICE uint32_t LoadBiasBits(const Arguments& a, const Pass& pass) {
  if (!a.columns.HasBias()) return 0;
  const int half = Lane() / kHalfColumns;
  const int column = a.columns.Start(pass.left, half, kHalfColumns) + Lane() % kHalfColumns;
  if (a.product.has_half_bias) return *a.columns.Bias<uint16_t>(pass.group, half, column);
  return *a.columns.Bias<uint32_t>(pass.group, half, column);
}

// A lane's part of eight rows: four columns of two rows, as its accumulators hold them.
using Values = float[4][2];

// Leaves the activations in the places of the gates. Interleaved columns are first paired like
// split ones: a lane with gates keeps its first half, and one with up projections its second.
template <typename T>
HALFOPS_DEVICE void Activate(const Arguments& a, Values& x) {
  const bool is_odd = Lane() / 4 % 2 == 1;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float& first = x[i / 2][i % 2];
    float& second = x[2 + i / 2][i % 2];
    first = gpu::ToFloat(Round<T>(first));
    second = gpu::ToFloat(Round<T>(second));
    if (a.gate.arrangement != Arrangement::kInterleaved) continue;
    const float theirs = gpu::ShuffleXor(is_odd ? first : second, 4);
    first = is_odd ? theirs : first;
    second = is_odd ? second : theirs;
  }
  WithPasses<T>(a.gate.activation, [&](auto passes) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& first = x[i / 2][i % 2];
      first = passes.Activate(first, a.gate.HasGate() ? x[2 + i / 2][i % 2] : 1);
    }
    if (a.gate.HasGate()) return;
#pragma unroll
    for (int i = 4; i < 8; ++i) x[i / 2][i % 2] = passes.Activate(x[i / 2][i % 2], 1);
  });
}

// The warps that shared a slab's columns take its eights in turn.
template <typename T, Format kFormat, bool kKMajor>
HALFOPS_DEVICE void Finish(const Arguments& a, const Pass& pass, int warp, uint32_t bias_bits,
                           const Accumulators& accumulators, Sums& sums) {
#pragma unroll
  for (int i = 0; i < 2 * kEights; ++i) {
    const auto& [x, y, z, w] = accumulators[i];
    if (i / 2 * 8 < pass.count) sums[warp][i][Lane()] = {{x, y, z, w}};
  }
  const float bias = a.product.has_half_bias ? gpu::ToFloat(T{static_cast<uint16_t>(bias_bits)})
                                             : gpu::FloatFromBits(bias_bits);
  const bool is_gated = a.has_gate && a.gate.HasGate();
  const int width = a.has_gate ? a.gate.hidden : a.columns.width;  // Of the result.
  float biases[4];
  int columns[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int own = quantized::ColumnInSlab<kFormat, kKMajor>(i / 2, i % 2);
    biases[i] = gpu::Shuffle(bias, own);
    columns[i] = !is_gated             ? pass.left + own
                 : i >= 2              ? width
                 : a.columns.are_split ? pass.left / 2 + own
                                       : (pass.left + own + own % 2 * kHalfColumns) / 2;
  }
  gpu::SyncBlock();
  const ragged::Epilogue& epilogue = a.product.p.epilogue;
#pragma unroll 1
  for (int eight = pass.split; 8 * eight < pass.count; eight += 1 << a.split_shift) {
    Values x = {};
#pragma unroll 1
    for (int other = warp & (a.SlabsAcross() - 1); other < kWarps; other += a.SlabsAcross()) {
      const Four halves[2] = {sums[other][2 * eight][Lane()], sums[other][2 * eight + 1][Lane()]};
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i / 2][i % 2] += halves[i / 4].values[i % 4];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i / 2][i % 2] += biases[i / 2];
    if (a.has_gate) Activate<T>(a, x);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = 8 * eight + Lane() % 4 * 2 + j;
      if (row >= pass.count) continue;
      const int64_t start = int64_t{pass.rows[row]} * width;
      const auto store = [&](auto* out, auto convert) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (columns[i] < width) out[start + columns[i]] = convert(x[i][j]);
        }
      };
      if (epilogue.dtype == DType::kFloat32) {
        store(static_cast<float*>(epilogue.out), [](float sum) { return sum; });
      } else {
        store(static_cast<T*>(epilogue.out), [](float sum) { return Round<T>(sum); });
      }
    }
  }
}

}  // namespace halfops::moe::sm80::streaming
