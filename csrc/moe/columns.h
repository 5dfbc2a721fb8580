// Which stored matrix gives each column of a product. A kernel takes columns in *runs* of two equal
// halves. Usually the second half follows the first. If the columns are *split*, it is the same
// columns of the up projection as the first is of the gate, so that one thread gets both.
#pragma once

#include "moe/gate.h"
#include "moe/product.h"
#include "quantized/scale_table.h"

namespace halfops::moe {

struct Columns {
  struct Source {
    const void* values;
    quantized::Scales scales;
    const void* bias;  // [groups, stored], or null.
    int first;         // The stored column at which it starts.
  };

  Source sources[2];  // Of each half.
  int stored;         // The columns of each stored matrix.
  int width;          // Those of each source.
  bool are_split;

  // `gate` is null unless the kernel runs its forward pass.
  static Columns Of(const Projections& projections, const Gate* gate) {
    const Problem& p = projections.first.p;
    const Source first{p.weights.data, projections.first.scales, p.epilogue.bias, 0};
    Columns x{{first, first}, p.n, p.n, false};
    if (gate != nullptr && gate->arrangement == Arrangement::kPair) {
      x.sources[1] = {projections.second_weights, projections.second_scales,
                      projections.second_epilogue.bias, 0};
      x.are_split = true;
    } else if (gate != nullptr && gate->arrangement == Arrangement::kHalves) {
      x.sources[1].first = x.width = p.n / 2;
      x.are_split = true;
    }
    return x;
  }

  constexpr int Count() const { return are_split ? 2 * width : width; }

  // Where in its source a half of `size` columns starts, in the run from column `left` on.
  constexpr int Start(int left, int half, int size) const {
    return are_split ? left / 2 : left + half * size;
  }

  // An index that differs between lanes would move a kernel's arguments to local memory.
  constexpr Source SourceOf(int half) const { return half == 0 ? sources[0] : sources[1]; }

  // What this lane passes to a ScaleTable, if its warp's slabs lie `skipped` columns into each half
  // of a run. Weights that are not K-major are never split, and their slabs lie in one piece.
  template <bool kKMajor>
  HALFOPS_DEVICE quantized::ScaleSource ScalesOf(int left, int size, int skipped) const {
    return ScalesOfHalf(left, kKMajor ? Lane() / quantized::kHalfColumns : 0, size, skipped);
  }
  constexpr quantized::ScaleSource ScalesOfHalf(int left, int half, int size, int skipped) const {
    const Source x = SourceOf(half);
    const int start = Start(left, half, size) + skipped;
    return {x.scales, x.first + start, width - start};
  }

  constexpr bool HasBias() const { return sources[0].bias != nullptr; }
  // A column past the last gets that one's bias.
  template <typename Element>
  HALFOPS_DEVICE const Element* Bias(int group, int half, int column) const {
    const Source x = SourceOf(half);
    return static_cast<const Element*>(x.bias) + int64_t{group} * stored + x.first +
           std::min(column, width - 1);
  }
};

}  // namespace halfops::moe
