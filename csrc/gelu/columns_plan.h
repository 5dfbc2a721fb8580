// How the kernel of columns.cu divides a problem among blocks and threads.
//
// An entry is cut into lines: runs of whole rows, long enough to fill
// a warp's accesses and to start on a chunk. A block is `down` lines by `across` threads, and each
// thread has as many columns of the line as a chunk has elements.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "gelu/divisor.h"
#include "gelu/gelu.h"
#include "gelu/pass.h"
#include "gpu/types.h"

namespace halfops::gelu {

struct ColumnsPlan {
  static constexpr int kThreads = 256;
  static constexpr int kPitch = 32;

  int64_t entry;  // In elements, as is `line`.
  int64_t line;
  // Whether a thread's columns are a chunk. If not, they are kPitch apart, and kPitch threads fill
  // the gaps, so that single elements are still accessed side by side.
  bool packed;
  SmallDivisor across;
  int down;
  SmallDivisor tiles;   // Blocks across a line.
  SmallDivisor splits;  // Blocks down an entry.
  int64_t lines_per_split;
  int folded_rows;         // The rows of a line, if one block spans it and so adds them; else 1.
  int64_t sums_per_split;  // line / folded_rows
};

inline ColumnsPlan MakePlan(const Problem& problem, bool packed, int64_t scratch_size,
                            const gpu::Device& device) {
  constexpr int64_t kThreads = ColumnsPlan::kThreads;
  // More leave fewer partial sums, but shorter runs in memory.
  constexpr int64_t kMostDown = 8;
  // With fewer lines, a thread mostly sets up and adds.
  constexpr int64_t kFewestSteps = 4;
  // Fewer end raggedly; more leave more partial sums.
  constexpr int64_t kBlocksPerMultiprocessor = 24;

  constexpr int64_t kMostTallRows = 1024;
  constexpr int64_t kMostTallElements = 32768;
  constexpr int64_t kTallUnit = 2;
  constexpr int64_t kTallSteps = 4;
  constexpr int64_t kSplitSteps = 2;
  const int64_t chunk = int64_t{sizeof(gpu::Chunk)} / SizeOf(problem.dtype);
  const int64_t entry = problem.rows * problem.n;
  const int64_t period = packed ? std::lcm(problem.n, chunk) : problem.n;
  // A small problem cannot afford a second launch, so a block goes down all its rows.
  const bool tall = packed && period == problem.n && problem.rows <= kMostTallRows &&
                    problem.batch * entry <= kMostTallElements * device.multiprocessors;
  // Of a tile's width, in threads. Packed tiles are whole cache lines, or at least sectors.
  const int64_t unit = !packed ? ColumnsPlan::kPitch : tall ? kTallUnit : 8;
  // Few rows call for wide tiles. So do unpacked rows, which would leave much of a narrow one
  // empty.
  const bool spanned = !packed && period <= kThreads * chunk;
  const int64_t most_down = tall ? kThreads / unit : spanned ? 1 : kMostDown;
  const int64_t usual_down =
      std::clamp<int64_t>(problem.rows / (tall ? kTallSteps : kFewestSteps), 1, most_down);
  const int64_t usual_across = kThreads / usual_down / unit * unit;
  const int64_t longest =
      std::min(usual_across * chunk, RoundUp(CeilDiv(entry, kFewestSteps), gpu::kLanes * chunk));
  const int64_t line = period * std::clamp<int64_t>(longest / period, 1, CeilDiv(entry, period));
  const int64_t lines = CeilDiv(entry, line);

  // A block spans a line of several rows if it can. Otherwise, tiles are about equal.
  int64_t across = RoundUp(CeilDiv(line, chunk), packed ? 1 : unit);
  if (across > (line == problem.n ? usual_across : kThreads)) {
    across = RoundUp(CeilDiv(across, CeilDiv(across, usual_across)), unit);
  }
  const int64_t tiles = CeilDiv(line, across * chunk);
  const int64_t down =
      std::min(kThreads / across, CeilDiv(lines, tall ? kTallSteps : kFewestSteps));

  const int64_t sums_per_split = tiles == 1 ? problem.n : line;
  const int64_t room = scratch_size / (problem.batch * sums_per_split);
  const int64_t wanted =
      kBlocksPerMultiprocessor * device.multiprocessors / (problem.batch * tiles);
  const int64_t splits = tall ? 1 : std::max<int64_t>(1, std::min(room, wanted));
  const int64_t lines_per_split = down * std::max(CeilDiv(lines, splits * down), kSplitSteps);
  return {.entry = entry,
          .line = line,
          .packed = packed,
          .across = SmallDivisor::Of(across),
          .down = static_cast<int>(down),
          .tiles = SmallDivisor::Of(tiles),
          .splits = SmallDivisor::Of(CeilDiv(lines, lines_per_split)),
          .lines_per_split = lines_per_split,
          .folded_rows = static_cast<int>(line / sums_per_split),
          .sums_per_split = sums_per_split};
}

// Chunks need aligned entries, and scratch for the rows of a line that no block spans.
inline ColumnsPlan ChoosePlan(const Problem& problem, int64_t scratch_size,
                              const gpu::Device& device) {
  const int64_t entry_bytes = problem.rows * problem.n * SizeOf(problem.dtype);
  if (AreChunkAligned(problem.arrays) &&
      (problem.batch == 1 || entry_bytes % sizeof(gpu::Chunk) == 0)) {
    const ColumnsPlan plan = MakePlan(problem, true, scratch_size, device);
    if (plan.sums_per_split == problem.n || problem.batch * plan.line <= scratch_size) return plan;
  }
  return MakePlan(problem, false, scratch_size, device);
}

}  // namespace halfops::gelu
