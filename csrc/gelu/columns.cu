// The backward pass with the bias gradient, in one read. Each thread keeps to the same few columns
// as it walks down, and sums their gradients in registers. Its block then adds those sums, and if
// several blocks share a column, sums.cu adds theirs.
#include <algorithm>
#include <array>
#include <cstdint>

#include "device/divisor.h"
#include "device/packed.h"
#include "gelu/columns_plan.h"
#include "gelu/gelu.h"
#include "gelu/pass.h"
#include "gelu/sums.h"
#include "gpu/vendor.h"

namespace halfops::gelu {
namespace {

constexpr int kPitch = ColumnsPlan::kPitch;
// Lines that a thread has in flight. Fewer leave memory idle; more cost occupancy.
constexpr int kPackedLines = 2;
constexpr int kUnpackedLines = 1;
template <typename P>
constexpr int kResidentBlocks = P::kHasGate ? 3 : 4;  // With more, registers spill.

template <typename P>
struct ColumnArguments {
  P pass;
  ColumnsPlan plan;
  Divisor<int64_t> n;
  int64_t column_pitch;  // Between a thread's columns, modulo n.
  bool bias_aligned;     // Each thread's bias is a chunk.
  Sums sums;             // [batch, splits, sums_per_split]
};

// A thread's way down: its first column is at `at`, `at + step`, ... and nothing is from `end` on.
struct Walk {
  int64_t entry;
  int64_t position;  // In the line.
  int64_t at;
  int64_t step;
  int64_t end;
};

template <typename P>
HALFOPS_DEVICE gpu::Chunk LoadBias(const ColumnArguments<P>& args, const Walk& walk) {
  const auto* bias = args.pass.arrays.bias + walk.entry * args.n.value;
  int64_t column = walk.position;
  if (column >= args.n.value) column = args.n.Divide(column).remainder;
  if (args.bias_aligned) return gpu::LoadChunk(bias + column);
  typename P::Element elements[P::kWidth];
#pragma unroll
  for (auto& element : elements) {
    element = bias[column];
    column += args.column_pitch;
    if (column >= args.n.value) column -= args.n.value;
  }
  return Pack(elements);
}

// Calls `store(at, load(at), bias)` at each place up to `last`, with the loads kLines ahead.
template <int kLines, typename P, typename Load, typename Store>
HALFOPS_DEVICE void WalkDown(const ColumnArguments<P>& args, Walk& walk, int64_t last, Load load,
                             Store store) {
  decltype(load(0)) loaded[kLines];
#pragma unroll
  for (int i = 0; i < kLines; ++i) {
    if (walk.at + i * walk.step <= last) loaded[i] = load(walk.at + i * walk.step);
  }
  const gpu::Chunk bias = LoadBias(args, walk);
#pragma unroll 1
  while (walk.at <= last) {
#pragma unroll
    for (auto& slot : loaded) {
      if (walk.at > last) break;
      store(walk.at, slot, bias);
      const int64_t ahead = walk.at + kLines * walk.step;
      if (ahead <= last) slot = load(ahead);
      walk.at += walk.step;
    }
  }
}

// Leaves the sums of the thread's columns from `row` on.
template <typename P>
HALFOPS_DEVICE void WalkPacked(const ColumnArguments<P>& args, Walk walk, float* row) {
  float sums[P::kWidth] = {};
  WalkDown<kPackedLines>(
      args, walk, walk.end - P::kWidth, [&](int64_t at) { return args.pass.LoadChunk(at); },
      [&](int64_t at, const Loaded<gpu::Chunk>& loaded, const gpu::Chunk& bias) {
        args.pass.StoreChunk(at, loaded, bias, sums);
      });
  StoreFloats(row, sums);
  // Only an unbatched array can end inside a chunk.
#pragma unroll 1
  for (int64_t at = walk.at; at < walk.end; ++at) {
    const float bias = gpu::ToFloat(args.pass.arrays.bias[args.n.Divide(at).remainder]);
    row[at - walk.at] += args.pass.StoreElement(at, args.pass.LoadElement(at), bias, true);
  }
}

// Likewise. Only the columns less than `reach` from the first are in the tile.
template <typename P>
HALFOPS_DEVICE void WalkUnpacked(const ColumnArguments<P>& args, Walk walk, int reach, float* row) {
  using T = P::Element;
  using Line = std::array<Loaded<T>, P::kWidth>;
  const auto reach_at = [&](int64_t at) {
    return static_cast<int>(std::min<int64_t>(reach, walk.end - at));
  };
  float sums[P::kWidth] = {};
  const auto load = [&](int64_t at) {
    Line line{};
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      if (i * kPitch < reach_at(at)) line[i] = args.pass.LoadElement(at + i * kPitch);
    }
    return line;
  };
  const auto store = [&](int64_t at, const Line& line, const gpu::Chunk& bias) {
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      sums[i] += args.pass.StoreElement(at + i * kPitch, line[i], Unpack<T>(bias, i),
                                        i * kPitch < reach_at(at));
    }
  };
  WalkDown<kUnpackedLines>(args, walk, walk.end - 1, load, store);
#pragma unroll
  for (int i = 0; i < P::kWidth; ++i) {
    if (i * kPitch < reach) row[i * kPitch] = sums[i];
  }
}

template <typename P>
HALFOPS_KERNEL(ColumnsPlan::kThreads, kResidentBlocks<P>)
void GeluColumns(ColumnArguments<P> args) {
  const ColumnsPlan& plan = args.plan;
  const auto [part, tile] = plan.tiles.Divide(gpu::BlockIndex());
  const auto [entry, split] = plan.splits.Divide(part);
  const auto [down, across] = plan.across.Divide(gpu::ThreadIndex());
  const auto tile_width = static_cast<int>(plan.across.value * P::kWidth);
  const int64_t left = int64_t{tile} * tile_width;
  const auto width = static_cast<int>(std::min<int64_t>(tile_width, plan.line - left));
  const uint32_t within = plan.packed ? 0 : across % kPitch;
  const auto first = static_cast<int>((across - within) * P::kWidth + within);
  auto* table = static_cast<float*>(gpu::SharedMemory());  // [plan.down, width]

  if (static_cast<int>(down) < plan.down && first < width) {
    const int64_t base = entry * plan.entry;
    const int64_t top = split * plan.lines_per_split;
    const Walk walk{.entry = entry,
                    .position = left + first,
                    .at = base + (top + down) * plan.line + left + first,
                    .step = plan.down * plan.line,
                    .end = base + std::min(plan.entry, (top + plan.lines_per_split) * plan.line)};
    float* row = &table[down * width + first];
    if (plan.packed) {
      WalkPacked(args, walk, row);
    } else {
      WalkUnpacked(args, walk, width - first, row);
    }
  }
  const auto columns = static_cast<int>(std::min<int64_t>(width, plan.sums_per_split));
  StoreColumnSums(table, plan.down * plan.folded_rows, columns, columns, args.sums,
                  part * plan.sums_per_split + left);
}

}  // namespace

Status LaunchColumns(const Problem& problem, const BiasGradient& gradient, gpu::Stream stream) {
  const Sums totals{gradient.sums, gradient.dtype};
  if (problem.rows == 0)
    return LaunchSums(gradient.scratch, problem.batch, 0, problem.n, totals, stream);

  gpu::Device device{};
  HALFOPS_RETURN_IF_ERROR(gpu::CurrentDevice(device));
  const ColumnsPlan plan = ChoosePlan(problem, gradient.scratch_size, device);
  const int64_t partial_rows = plan.splits.value * plan.sums_per_split / problem.n;
  HALFOPS_RETURN_IF_ERROR(WithPass<true>(problem, [&]<typename P>(P pass) {
    const ColumnArguments<P> arguments{
        .pass = pass,
        .plan = plan,
        .n = Divisor<int64_t>::Of(problem.n),
        .column_pitch = (plan.packed ? 1 : ColumnsPlan::kPitch) % problem.n,
        .bias_aligned = plan.packed && IsBiasChunkAligned(problem),
        .sums = partial_rows == 1 ? totals : Sums{gradient.scratch, DType::kFloat32},
    };
    const int threads = RoundUp(static_cast<int>(plan.across.value) * plan.down, gpu::kLanes);
    const gpu::Grid grid{problem.batch * plan.splits.value * plan.tiles.value, threads,
                         sizeof(float) * P::kWidth * threads};
    return gpu::Launch(GeluColumns<P>, grid, stream, arguments);
  }));
  if (partial_rows == 1) return {};
  return LaunchSums(gradient.scratch, problem.batch, partial_rows, problem.n, totals, stream);
}

}  // namespace halfops::gelu
