// The backward pass with the bias gradient, in one read. Each thread keeps to the same few columns
// as it walks down, and sums their gradients in registers. Its block then adds those sums, and a
// second kernel adds the blocks'. Every order is fixed, so the bits repeat.
//
// The walk is by lines: runs of whole rows, long enough to fill a warp's accesses and to start on
// a 16-byte boundary. Where no such line fits, threads access single elements instead.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "gelu/divisor.h"
#include "gelu/gelu.h"
#include "gelu/pass.h"
#include "gpu/packed.h"
#include "gpu/vendor.h"

namespace halfops::gelu {
namespace {

constexpr int kThreads = 256;
constexpr int kMostDown = 8;  // More leave fewer partial sums, but shorter runs in memory.
// Lines that a thread loads at once. Fewer leave memory idle; more cost occupancy.
constexpr int kLinesInFlight = 2;
constexpr int kSumThreads = 512;

// A block is `down` lines by `across` threads, and a thread has a chunk's worth of columns.
struct Plan {
  int64_t entry;  // Elements that share a bias.
  int64_t line;   // Elements in a line.
  bool packed;    // A thread's columns are a chunk.
  int pitch;      // How far apart they are: 1 if packed, else `across`.
  int across;
  int down;
  Divisor tiles;   // Blocks across a line.
  Divisor splits;  // Blocks down an entry.
  int64_t lines_per_split;
  int64_t sums_per_split;  // n, if a block spans the line and so can add its rows; else `line`.
};

struct Sums {
  void* data;
  DType dtype;

  HALFOPS_DEVICE void Store(int64_t at, float sum) const {
    if (dtype == DType::kFloat16) static_cast<Half*>(data)[at] = gpu::Round<Half>(sum);
    if (dtype == DType::kBFloat16) static_cast<BFloat16*>(data)[at] = gpu::Round<BFloat16>(sum);
    if (dtype == DType::kFloat32) static_cast<float*>(data)[at] = sum;
  }
};

template <typename P>
struct ColumnArguments {
  P pass;
  Plan plan;
  Divisor n;
  int64_t column_pitch;  // The plan's pitch, modulo n.
  bool bias_aligned;     // Each thread's bias is a chunk.
  Sums sums;             // [batch, splits, sums_per_split]
};

// Adds the rows of a table in shared memory into its first, pairwise.
HALFOPS_DEVICE void AddRows(float* table, int rows, int columns) {
  gpu::SyncBlock();
  while (rows > 1) {
    const int kept = (rows + 1) / 2;
    for (int i = gpu::ThreadIndex(); i < (rows - kept) * columns; i += gpu::ThreadCount()) {
      table[i] += table[i + kept * columns];
    }
    rows = kept;
    gpu::SyncBlock();
  }
}

// Walks the whole chunks at `at`, `at + step`, ... before `end`. Returns the first place left.
template <typename P>
HALFOPS_DEVICE int64_t WalkChunks(const P& pass, int64_t at, int64_t step, int64_t end,
                                  const gpu::Chunk& bias, float (&sums)[P::kWidth]) {
  const int64_t last = end - P::kWidth;
  while (at <= last) {
    Loaded<gpu::Chunk> loaded[kLinesInFlight];
#pragma unroll
    for (int i = 0; i < kLinesInFlight; ++i) {
      if (at + i * step <= last) loaded[i] = pass.LoadChunk(at + i * step);
    }
#pragma unroll
    for (const auto& each : loaded) {
      if (at > last) break;
      pass.StoreChunk(at, each, bias, sums);
      at += step;
    }
  }
  return at;
}

// Likewise, by elements that are `pitch` apart and less than `reach` from the first.
template <typename P>
HALFOPS_DEVICE void WalkElements(const P& pass, int64_t at, int64_t step, int64_t end, int pitch,
                                 int reach, const gpu::Chunk& bias, float (&sums)[P::kWidth]) {
#pragma unroll 1
  for (; at < end; at += step) {
    if (end - at < reach) reach = static_cast<int>(end - at);
    Loaded<typename P::Element> loaded[P::kWidth];
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      if (i * pitch < reach) loaded[i] = pass.LoadElement(at + i * pitch);
    }
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      if (i * pitch < reach)
        sums[i] +=
            pass.StoreElement(at + i * pitch, loaded[i], gpu::Unpack<typename P::Element>(bias, i));
    }
  }
}

// The bias of a thread's columns, the first of which is at `position` in the line.
template <typename P>
HALFOPS_DEVICE gpu::Chunk LoadBias(const ColumnArguments<P>& args, int64_t entry,
                                   int64_t position) {
  const auto* bias = args.pass.arrays.bias + entry * args.n.value;
  int64_t column = args.n.Divide(position).remainder;
  if (args.bias_aligned) return gpu::LoadChunk(reinterpret_cast<const gpu::Chunk*>(bias + column));
  typename P::Element elements[P::kWidth];
#pragma unroll
  for (auto& element : elements) {
    element = bias[column];
    column += args.column_pitch;
    if (column >= args.n.value) column -= args.n.value;
  }
  return gpu::Pack(elements);
}

template <typename P>
HALFOPS_KERNEL(kThreads, 4)
void GeluColumns(ColumnArguments<P> args) {
  const Plan& plan = args.plan;
  const auto [part, tile] = plan.tiles.Divide(gpu::BlockIndex());
  const auto [entry, split] = plan.splits.Divide(part);
  const int64_t left = tile * plan.across * P::kWidth;
  const auto width = static_cast<int>(std::min<int64_t>(plan.across * P::kWidth, plan.line - left));
  const int down = gpu::ThreadIndex() / plan.across;
  const int first = gpu::ThreadIndex() % plan.across * (plan.packed ? P::kWidth : 1);
  const int pitch = plan.pitch;
  auto* table = static_cast<float*>(gpu::SharedMemory());  // [plan.down, width]

  if (down < plan.down && first < width) {
    const int reach = width - first;
    const gpu::Chunk bias = LoadBias(args, entry, left + first);
    float sums[P::kWidth] = {};
    const int64_t base = entry * plan.entry;
    const int64_t end = base + std::min(plan.entry, (split + 1) * plan.lines_per_split * plan.line);
    const int64_t step = plan.down * plan.line;
    int64_t at = base + (split * plan.lines_per_split + down) * plan.line + left + first;
    if (plan.packed) at = WalkChunks(args.pass, at, step, end, bias, sums);
    WalkElements(args.pass, at, step, end, pitch, reach, bias, sums);
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      if (i * pitch < reach) table[down * width + first + i * pitch] = sums[i];
    }
  }

  const auto columns = static_cast<int>(std::min<int64_t>(width, plan.sums_per_split));
  AddRows(table, plan.down * width / columns, columns);
  for (int i = gpu::ThreadIndex(); i < columns; i += gpu::ThreadCount()) {
    args.sums.Store(part * plan.sums_per_split + left + i, table[i]);
  }
}

struct SumArguments {
  const float* partial;  // [batch, rows, n]
  int64_t rows;
  int64_t n;
  int across;
  int down;
  Divisor tiles;
  Sums sums;  // [batch, n]
};

HALFOPS_KERNEL(kSumThreads, 2) void GeluSumColumns(SumArguments args) {
  constexpr int kLoadsInFlight = 8;
  const auto [entry, tile] = args.tiles.Divide(gpu::BlockIndex());
  const int down = gpu::ThreadIndex() / args.across;
  const int64_t column = tile * args.across + gpu::ThreadIndex() % args.across;
  float sum = 0;
  if (down < args.down && column < args.n) {
    const float* partial = args.partial + entry * args.rows * args.n + column;
    for (int64_t row = down; row < args.rows;) {
      float loaded[kLoadsInFlight];
#pragma unroll
      for (float& each : loaded) {
        each = row < args.rows ? partial[row * args.n] : 0.0F;
        row += args.down;
      }
#pragma unroll
      for (const float each : loaded) sum += each;
    }
  }
  auto* table = static_cast<float*>(gpu::SharedMemory());
  table[gpu::ThreadIndex()] = sum;
  AddRows(table, args.down, args.across);
  if (down == 0 && column < args.n)
    args.sums.Store(entry * args.n + column, table[gpu::ThreadIndex()]);
}

gpu::Grid GridOf(int64_t blocks, int threads, int floats_per_thread) {
  threads = RoundUp(threads, gpu::kLanes);
  return {blocks, threads, sizeof(float) * threads * floats_per_thread};
}

Plan MakePlan(const Problem& problem, bool packed, int64_t scratch_size,
              const gpu::Device& device) {
  constexpr int64_t kFewestSteps = 4;               // Fewer, and a thread mostly sets up and sums.
  constexpr int64_t kBlocksPerMultiprocessor = 16;  // Fewer end raggedly; more leave more to sum.
  const int64_t chunk = int64_t{sizeof(gpu::Chunk)} / SizeOf(problem.dtype);
  const int64_t entry = problem.rows * problem.n;

  const int64_t most_across =
      kThreads / std::clamp<int64_t>(problem.rows / kFewestSteps, 1, kMostDown);
  const int64_t period = packed ? std::lcm(problem.n, chunk) : problem.n;
  const int64_t line =
      period * std::clamp<int64_t>(most_across * chunk / period, 1, CeilDiv(entry, period));
  const int64_t lines = CeilDiv(entry, line);
  int64_t across = CeilDiv(line, chunk);
  if (across > most_across) {
    // Tiles are about equal, and of whole cache lines.
    across = RoundUp(CeilDiv(across, CeilDiv(across, most_across)), 8);
  }
  const int64_t tiles = CeilDiv(line, across * chunk);
  const int64_t down = std::min(kThreads / across, CeilDiv(lines, kFewestSteps));

  const int64_t sums_per_split = tiles == 1 ? problem.n : line;
  const int64_t room = scratch_size / (problem.batch * sums_per_split);
  const int64_t wanted =
      CeilDiv(kBlocksPerMultiprocessor * device.multiprocessors, problem.batch * tiles);
  const int64_t splits = std::max<int64_t>(1, std::min(room, wanted));
  const int64_t lines_per_split = RoundUp(CeilDiv(lines, splits), down * kFewestSteps);
  return {.entry = entry,
          .line = line,
          .packed = packed,
          .pitch = packed ? 1 : static_cast<int>(across),
          .across = static_cast<int>(across),
          .down = static_cast<int>(down),
          .tiles = Divisor::Of(tiles),
          .splits = Divisor::Of(CeilDiv(lines, lines_per_split)),
          .lines_per_split = lines_per_split,
          .sums_per_split = sums_per_split};
}

// Chunks need aligned entries, and scratch for the rows of a line that blocks cannot add.
Plan ChoosePlan(const Problem& problem, int64_t scratch_size, const gpu::Device& device) {
  const int64_t entry_bytes = problem.rows * problem.n * SizeOf(problem.dtype);
  if (AreChunkAligned(problem.arrays) &&
      (problem.batch == 1 || entry_bytes % sizeof(gpu::Chunk) == 0)) {
    const Plan plan = MakePlan(problem, true, scratch_size, device);
    if (plan.sums_per_split == problem.n || problem.batch * plan.line <= scratch_size) return plan;
  }
  return MakePlan(problem, false, scratch_size, device);
}

Status LaunchSum(const Problem& problem, const BiasGradient& gradient, int64_t rows,
                 gpu::Stream stream) {
  constexpr int64_t kRowsPerThread = 8;
  constexpr int64_t kFewestAcross = 8;  // One memory sector.
  const int64_t wanted_down = std::max<int64_t>(1, CeilDiv(rows, kRowsPerThread));
  const int64_t across =
      std::min(problem.n, RoundUp(CeilDiv(int64_t{kThreads}, wanted_down), kFewestAcross));
  const int64_t down = std::min(wanted_down, kSumThreads / across);
  const int64_t tiles = CeilDiv(problem.n, across);
  const SumArguments arguments{.partial = gradient.scratch,
                               .rows = rows,
                               .n = problem.n,
                               .across = static_cast<int>(across),
                               .down = static_cast<int>(down),
                               .tiles = Divisor::Of(tiles),
                               .sums = {gradient.sums, gradient.dtype}};
  const gpu::Grid grid = GridOf(problem.batch * tiles, arguments.across * arguments.down, 1);
  return gpu::Launch(GeluSumColumns, grid, stream, arguments);
}

}  // namespace

Status LaunchColumns(const Problem& problem, const BiasGradient& gradient, gpu::Stream stream) {
  if (problem.rows == 0) return LaunchSum(problem, gradient, 0, stream);
  gpu::Device device{};
  HALFOPS_RETURN_IF_ERROR(gpu::CurrentDevice(device));
  const Plan plan = ChoosePlan(problem, gradient.scratch_size, device);
  const int64_t partial_rows = plan.splits.value * plan.sums_per_split / problem.n;
  const Sums sums = partial_rows == 1 ? Sums{gradient.sums, gradient.dtype}
                                      : Sums{gradient.scratch, DType::kFloat32};
  HALFOPS_RETURN_IF_ERROR(WithPass<true>(problem, [&]<typename P>(P pass) {
    const int64_t blocks = problem.batch * plan.splits.value * plan.tiles.value;
    const ColumnArguments<P> arguments{
        .pass = pass,
        .plan = plan,
        .n = Divisor::Of(problem.n),
        .column_pitch = plan.pitch % problem.n,
        .bias_aligned = plan.packed && IsBiasChunkAligned(problem),
        .sums = sums,
    };
    const gpu::Grid grid = GridOf(blocks, plan.across * plan.down, P::kWidth);
    return gpu::Launch(GeluColumns<P>, grid, stream, arguments);
  }));
  return partial_rows == 1 ? Status() : LaunchSum(problem, gradient, partial_rows, stream);
}

}  // namespace halfops::gelu
