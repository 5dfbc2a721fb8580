// Products of small matrices, which are bound by memory. A block copies whole matrices to shared
// memory, several if they are tiny; its warps multiply tiles on tensor cores; and the results go
// back through shared memory, so that global memory sees only aligned chunks at any width.
#include "gpu/mma.h"

#if HALFOPS_HAS_MMA

#include <algorithm>

#include "dot/launch.h"
#include "dot/small_copy.h"

namespace halfops::dot {
namespace {

// What one block computes.
struct Part {
  int64_t product, row;  // The first of each.
  int products, rows;
};

// A warp's square of d, placed within the block's part.
struct Tile {
  int product, row, column;
};

// Sums of 16 x 8 pieces, by row and column.
template <int kFragments>
using Sums = float[kFragments][2 * kFragments][4];

// Reads the fragments of a or b for one tile. "Outer" is m for a, and n for b. A lane whose eight
// elements lie outside the matrix reads others in their place: along k they are then masked, and
// otherwise they reach only sums that are dropped.
template <int kFragments, bool kIsA>
class FragmentReader {
 public:
  HALFOPS_DEVICE FragmentReader(const Operand& x, int k, int outer_size, int product, int outer)
      : k_major_(x.k_major), step_(x.k_major ? kFragment * x.pitch : 2) {
    const int lane = Lane();
    const int lane_outer = (kIsA ? lane & 8 : lane / 16 * 8) + (k_major_ ? 0 : lane % 8);
    const int lane_k = (kIsA ? lane / 16 * 8 : lane & 8) + (k_major_ ? lane % 8 : 0);
    const int k_offset = k_major_ ? lane_k * x.pitch : lane_k >> 3;
    const int matrix = x.batch_stride == 0 ? 0 : (k_major_ ? k : outer_size) * x.pitch;
    retreat_ = lane_k < (k & (kFragment - 1)) ? 0 : k_offset;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int at = std::min(outer + i * kFragment + lane_outer, outer_size - 1);
      at_[i] = x.start + product * matrix + k_offset + (k_major_ ? at >> 3 : at * x.pitch);
    }
  }

  HALFOPS_DEVICE Chunk Next(int i) {
    const Chunk fragment = gpu::LoadMatrices(SharedChunks() + at_[i], k_major_);
    at_[i] += step_;
    return fragment;
  }

  // The fragment in which k ends, with zeros from there on: either factor's junk could be NaN.
  HALFOPS_DEVICE Chunk Last(int i, int k) const {
    Chunk fragment = gpu::LoadMatrices(SharedChunks() + at_[i] - retreat_, k_major_);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int left = (k & (kFragment - 1)) - (kIsA ? j / 2 : j % 2) * 8 - Lane() % 4 * 2;
      fragment.word[j] &= (left > 0 ? 0xffff : 0) | (left > 1 ? 0xffff0000 : 0);
    }
    return fragment;
  }

 private:
  bool k_major_;
  int step_, retreat_;
  int at_[kFragments];
};

template <typename T, int kFragments>
HALFOPS_DEVICE void MultiplyTile(const SmallPlan& p, Part part, Tile tile, Sums<kFragments>& sums) {
  FragmentReader<kFragments, true> a(p.a, p.k, part.rows, tile.product, tile.row);
  FragmentReader<kFragments, false> b(p.b, p.k, p.n, tile.product, tile.column);
  const auto step = [&](auto read) {
    Chunk left[kFragments];
    Chunk right[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      left[i] = read(a, i);
      right[i] = read(b, i);
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const Chunk& pair = right[j / 2];
        gpu::MultiplyAdd(T{}, left[i], pair.word[j % 2 * 2], pair.word[j % 2 * 2 + 1], sums[i][j]);
      }
    }
  };
#pragma unroll 1
  for (int left = p.k; left >= kFragment; left -= kFragment) {
    step([](auto& reader, int i) { return reader.Next(i); });
  }
  if ((p.k & (kFragment - 1)) != 0) step([&](auto& reader, int i) { return reader.Last(i, p.k); });
}

// Calls `visit(offset, room, first, second)` for each of this lane's pairs of neighbouring sums.
// The offset is in a matrix with these strides, and `room` counts the columns of d that are left.
template <int kFragments, typename Visit>
HALFOPS_DEVICE void ForEachPair(const SmallPlan& p, Part part, Tile tile, int origin,
                                int row_stride, int column_stride, Sums<kFragments>& sums,
                                Visit visit) {
  const int lane = Lane();
  const int column = tile.column + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
    if (i > 0 && tile.row + i * 8 >= part.rows) break;
    const int row = tile.row + i * 8 + lane / 4;
    const int room = row < part.rows ? p.n - column : 0;
    const int offset = origin + row * row_stride + column * column_stride;
#pragma unroll
    for (int j = 0; j < 2 * kFragments; ++j) {
      float* pair = &sums[i / 2][j][i % 2 * 2];
      visit(offset + j * 8 * column_stride, room - j * 8, pair[0], pair[1]);
    }
  }
}

template <typename T, int kFragments>
HALFOPS_DEVICE void AddC(const SmallPlan& p, Part part, Tile tile, Sums<kFragments>& sums) {
  const T* c = static_cast<const T*>(p.c.data) + (part.product + tile.product) * p.c.batch_stride +
               part.row * p.c.row_stride;
  ForEachPair<kFragments>(p, part, tile, 0, static_cast<int>(p.c.row_stride), 1, sums,
                          [&](int offset, int room, float& x, float& y) {
                            x += p.beta * gpu::ToFloat(room > 0 ? c[offset] : T{});
                            y += p.beta * gpu::ToFloat(room > 1 ? c[offset + 1] : T{});
                          });
}

template <typename T, int kFragments>
HALFOPS_DEVICE void Stage(const SmallPlan& p, Part part, Tile tile, int phase, Swizzle swizzle,
                          Sums<kFragments>& sums) {
  const auto for_each_pair = [&](int size, auto visit) {
    const int origin = phase + tile.product * part.rows * p.n * size;
    ForEachPair<kFragments>(p, part, tile, origin, p.n * size, size, sums, visit);
  };
  const auto store = [&]<typename Bits>(bool inside, int offset, Bits bits) {
    gpu::StoreSharedIf(inside, Staged<Bits>(swizzle, offset), bits);
  };
  if (p.wide) {
    for_each_pair(4, [&](int offset, int room, float x, float y) {
      store(room > 0, offset, gpu::FloatBits(x));
      store(room > 1, offset + 4, gpu::FloatBits(y));
    });
  } else if (((2 * p.n | phase) & 3) == 0) {
    for_each_pair(2, [&](int offset, int room, float x, float y) {
      store(room > 0, offset, gpu::RoundPair(T{}, x, y));
    });
  } else {
    for_each_pair(2, [&](int offset, int room, float x, float y) {
      const uint32_t pair = gpu::RoundPair(T{}, x, y);
      store(room > 0, offset, static_cast<uint16_t>(pair));
      store(room > 1, offset + 2, static_cast<uint16_t>(pair >> 16));
    });
  }
}

template <typename T, int kFragments>
HALFOPS_DEVICE void ComputeTile(const SmallPlan& p, Part part, Tile tile, int phase) {
  Sums<kFragments> sums = {};
  MultiplyTile<T, kFragments>(p, part, tile, sums);
  if (p.alpha != 1) {
    ForEachPair<kFragments>(p, part, tile, 0, 0, 0, sums, [&](int, int, float& x, float& y) {
      x *= p.alpha;
      y *= p.alpha;
    });
  }
  if (p.c.data != nullptr) {
    p.wide ? AddC<float, kFragments>(p, part, tile, sums)
           : AddC<T, kFragments>(p, part, tile, sums);
  }
  // A swizzle that the compiler knows to be empty leaves constant offsets, at half the
  // instructions.
  p.swizzle.mask == 0 ? Stage<T, kFragments>(p, part, tile, phase, {}, sums)
                      : Stage<T, kFragments>(p, part, tile, phase, p.swizzle, sums);
}

// The rows that hold `size` values of the outer index from `outer` on, in the block's products.
HALFOPS_DEVICE Rows RowsOf(const Operand& x, Part part, int k, int64_t outer, int size) {
  return {part.product * x.batch_stride + (x.k_major ? outer : outer * k),
          (x.batch_stride == 0 ? 1 : part.products) * (x.k_major ? k : size)};
}

template <typename T, int kFragments>
HALFOPS_KERNEL(kMostThreads, 2)
void SmallKernel(SmallPlan p) {
  const uint32_t group = p.panels == 1 ? gpu::BlockIndex() : gpu::BlockIndex() / p.panels;
  Part part{int64_t{group} * p.group, int64_t{gpu::BlockIndex() - group * p.panels} * p.panel, 0,
            0};
  part.products = static_cast<int>(std::min<int64_t>(p.group, p.batch - part.product));
  part.rows = static_cast<int>(std::min<int64_t>(p.panel, p.m - part.row));

  const Rows a = RowsOf(p.a, part, p.k, part.row, part.rows);
  const Rows b = RowsOf(p.b, part, p.k, 0, p.n);
  StartLoading(p.a, a);
  StartLoading(p.b, b);
  gpu::AwaitCopies();
  gpu::SyncBlock();
  if (!p.a.aligned || !p.b.aligned) {
    AlignRows(p.a, a);
    AlignRows(p.b, b);
    gpu::SyncBlock();
  }

  const int row_bytes = p.n * (p.wide ? 4 : 2);
  char* d = static_cast<char*>(p.d) + (part.product * p.m + part.row) * row_bytes;
  for (int i = gpu::ThreadIndex() / gpu::kLanes; i < part.products * p.tiles_per_product.value;
       i += gpu::ThreadCount() / gpu::kLanes) {
    constexpr int kSide = kFragments * kFragment;
    const int product = Divide(i, p.tiles_per_product);
    const int within = i - product * p.tiles_per_product.value;
    const int down = Divide(within, p.tiles_across);
    const Tile tile{product, down * kSide, (within - down * p.tiles_across.value) * kSide};
    if (tile.row >= part.rows) break;  // The last panel may be short.
    ComputeTile<T, kFragments>(p, part, tile, PhaseOf(d));
  }
  gpu::SyncBlock();
  StoreStaged(p.swizzle, d, part.products * part.rows * row_bytes);
}

template <typename T>
Status LaunchSmall(const SmallPlan& plan, gpu::Stream stream) {
  return gpu::Launch(plan.fragments == 1 ? SmallKernel<T, 1> : SmallKernel<T, 2>, plan.grid, stream,
                     plan);
}

}  // namespace

Status MultiplySmall(const gpu::Gemm& gemm, gpu::Stream stream) {
  gpu::Device device{};
  HALFOPS_RETURN_IF_ERROR(gpu::CurrentDevice(device));
  if (gemm.a.row_stride > INT32_MAX) return Status::Error("a has 2^31 or more columns; split it");
  // The first test keeps the plan's 32-bit arithmetic in range.
  if ((gemm.n + kFragment) * (gemm.k + kFragment) <= device.shared_bytes) {
    const SmallPlan plan = PlanSmall(gemm, device);
    if (plan.grid.shared_bytes <= static_cast<size_t>(device.shared_bytes)) {
      return gemm.input == DType::kFloat16 ? LaunchSmall<Half>(plan, stream)
                                           : LaunchSmall<BFloat16>(plan, stream);
    }
  }
  return Status::Error("the matrices exceed this GPU's shared memory; use implementation='xla'");
}

}  // namespace halfops::dot

#endif
