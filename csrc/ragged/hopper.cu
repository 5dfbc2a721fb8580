// The ragged product on wgmma. That instruction has 64 rows and up to 256 columns, so it computes
// the result transposed: a tile's height, which follows the group, is its number of columns.
//
// A cluster of two blocks takes a tile. Each block has half of its columns, and loads half of the
// `lhs` that both need. One warp of a block, the *producer*, walks the tiles and fills a ring of
// stages, each with a *step* of 64 terms. Two warpgroups sum and store 64 columns each.
#include "gpu/hopper.h"
#include "ragged/walk.h"

namespace halfops::ragged {
namespace {

using gpu::kBoxRowBytes;
using gpu::kBoxWidth;
using gpu::kWarpgroup;

constexpr int kCluster = 2;
constexpr int kWarpgroups = 2;
constexpr int kConsumers = kWarpgroups * kWarpgroup;
constexpr int kThreads = kConsumers + gpu::kLanes;
constexpr int kHeight = 256;  // The most that one instruction takes; lower tiles reread more.
constexpr int kStep = 64;     // The terms in a swizzled row of 128 bytes.
constexpr int kStages = 4;    // Fewer stall the tensor cores; more do not fit shared memory.
constexpr int kClaims = 2 * kStages;  // More than one producer can be ahead of the other.
constexpr int kBoxBytes = kBoxWidth * kBoxRowBytes;

// From this many multiplications on, an even load is worth the launch that clears the counter.
constexpr double kLeastClaimedWork = 1e10;

// In kOuter a tile's rows run along the rows of boxes, so they come in whole widths.
template <Form kForm>
constexpr Tiling kTiling{.height = kHeight,
                         .width = kCluster * kWarpgroups * kBoxWidth,
                         .granule = kForm == Form::kOuter ? kBoxWidth : 32,
                         .band = 8};

struct Stage {
  char rhs[kWarpgroups][kBoxBytes];
  char lhs[kHeight * kBoxRowBytes];
};

struct Shared {
  Stage stages[kStages];
  char out[kWarpgroups][2][kBoxBytes];
  gpu::Barrier full[kStages];
  gpu::Barrier empty[kStages];  // In both blocks, since each writes to the other.
  // A ring of their own. A tile is there once its first step is. `empty` would do for `taken`, but
  // compute-sanitizer does not see that order through arrivals from the cluster.
  Tile tiles[kStages];
  gpu::Barrier taken[kStages];
  gpu::Barrier claimed[kClaims];
  uint32_t claims[kClaims];
};

// Boxes must stop where a group does. So element (x, y, z) of a *sliding* map is column x of row
// y + z - `shift`, with y under kBoxWidth. A box can then be placed with its unwanted rows outside
// the map, where the engine loads zeros and stores nothing.
Status MapSliding(const void* matrix, uint64_t rows, uint64_t columns, int shift,
                  gpu::TensorMap& map) {
  const uint64_t stride = 2 * columns;
  return gpu::MakeTensorMap(reinterpret_cast<uintptr_t>(matrix) - shift * stride,
                            {columns, kBoxWidth, rows + 1}, {stride, stride}, kBoxWidth, map);
}

// A load may fault if its map starts before the array, so it has no shift, and its zeros come
// first. That suits terms, whose order does not matter.
HALFOPS_DEVICE gpu::Coordinates BoxOfTerms(int row, int end, int column) {
  return {column, std::min(end - row - kBoxWidth, 0), row};
}

// A store may not have negative coordinates, so its map is shifted by a whole box.
HALFOPS_DEVICE gpu::Coordinates BoxOfResults(int row, int end, int column) {
  const int rows = std::min(end - row, int{kBoxWidth});
  return {column, kBoxWidth - rows, row + rows};
}

struct Arguments {
  gpu::TensorMap lhs, rhs, out;
  Product p;
  int workers;
  bool claims_tiles;  // From p.counter, or else workers take them in turn.
};

// A place in the ring of stages.
struct Turn {
  uint32_t count = 0;

  HALFOPS_DEVICE uint32_t Stage() const { return count % kStages; }
  HALFOPS_DEVICE uint32_t Parity() const { return count / kStages % 2; }
};

HALFOPS_DEVICE int Rank() { return static_cast<int>(gpu::BlockIndex() % kCluster); }

HALFOPS_DEVICE int FirstColumn(const Tile& tile, int warpgroup) {
  return tile.column + (Rank() * kWarpgroups + warpgroup) * kBoxWidth;
}

template <Form kForm>
HALFOPS_DEVICE void LoadStep(const Arguments& a, const Tile& tile, int term, Stage& stage,
                             gpu::Barrier& full) {
  constexpr int kGranule = kTiling<kForm>.granule;
  const int boxes = CeilDiv(tile.rows, kGranule);
  full.ArriveExpecting(kWarpgroups * kBoxBytes + boxes * kGranule * kBoxRowBytes);
#pragma unroll
  for (int i = 0; i < kWarpgroups; ++i) {
    const int column = FirstColumn(tile, i);
    gpu::Coordinates at = BoxOfTerms(term, tile.end, column);
    if (kForm == Form::kPlain) at = {column, term, tile.group};
    if (kForm == Form::kTransposed) at = {term, column, tile.group};
    gpu::LoadBox(gpu::SharedAddress(stage.rhs[i]), a.rhs, at, full);
  }
#pragma unroll 1
  for (int i = Rank(); i < boxes; i += kCluster) {
    const int row = tile.row + i * kGranule;
    const gpu::Coordinates at =
        kForm == Form::kOuter ? BoxOfTerms(term, tile.end, row) : gpu::Coordinates{term, row, 0};
    const uint32_t to = gpu::SharedAddress(stage.lhs) + i * kGranule * kBoxRowBytes;
    gpu::BroadcastBox<kCluster>(to, a.lhs, at, full);
  }
}

// The number of the cluster's tile after `done` others. The first block claims it for both.
HALFOPS_DEVICE uint32_t NextNumber(const Arguments& a, Shared& shared, uint32_t done) {
  if (!a.claims_tiles || done == 0) return done * a.workers + gpu::BlockIndex() / kCluster;
  const uint32_t slot = (done - 1) % kClaims;
  uint32_t number = 0;
  if (Lane() == 0 && Rank() == 0) {
    number = a.workers + gpu::AtomicAdd(a.p.counter, 1);
    shared.claimed[slot].SendTo(1, shared.claims[slot], number);
  } else if (Lane() == 0) {
    shared.claimed[slot].ArriveExpecting(sizeof(number));
    shared.claimed[slot].Await((done - 1) / kClaims % 2);
    number = shared.claims[slot];
  }
  return gpu::Shuffle(number, 0);
}

// A tile with no terms gets one step of zeros. The word that there are no more tiles takes a stage.
template <Form kForm>
HALFOPS_DEVICE void Produce(const Arguments& a, Shared& shared, Walk<kForm, kTiling<kForm>>& walk) {
  Turn turn;
  Tile tile;
  Turn done;
  do {
    tile = walk.At(NextNumber(a, shared, done.count));
    if (Lane() == 0) {
      shared.taken[done.Stage()].Await(done.Parity() ^ 1);
      shared.tiles[done.Stage()] = tile;
      int term = tile.begin;
      do {
        const uint32_t stage = turn.Stage();
        shared.empty[stage].Await(turn.Parity() ^ 1);
        if (tile.rows > 0) {
          LoadStep<kForm>(a, tile, term, shared.stages[stage], shared.full[stage]);
        } else {
          shared.full[stage].ArriveExpecting(0);
        }
        ++turn.count;
        term += kStep;
      } while (term < tile.end);
    }
    ++done.count;
    gpu::SyncLanes();
  } while (tile.rows > 0);
}

HALFOPS_DEVICE void Release(Shared& shared, Turn turn) {
  if (Lane() < kCluster) shared.empty[turn.Stage()].ArriveAt(Lane());
}

// Sums a tile of at most kRows rows, with the lowest instruction that covers it.
template <typename T, Form kForm, int kRows = kHeight>
HALFOPS_DEVICE void Sum(Shared& shared, int warpgroup, int rows, int steps, Turn& turn,
                        gpu::WarpgroupSums& sums) {
  if constexpr (constexpr int kLower = kRows - kTiling<kForm>.granule; kLower > 0) {
    if (rows <= kLower) return Sum<T, kForm, kLower>(shared, warpgroup, rows, steps, turn, sums);
  }
  constexpr bool kRhsAlongRows = kForm == Form::kTransposed;
  constexpr bool kLhsAlongRows = kForm != Form::kOuter;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++turn.count) {
    const Stage& stage = shared.stages[turn.Stage()];
    shared.full[turn.Stage()].Await(turn.Parity());
    gpu::OpenProducts();
#pragma unroll
    for (int term = 0; term < kStep; term += 16) {
      gpu::StartProduct<T, kRows, kRhsAlongRows, kLhsAlongRows>(
          gpu::DescribeOperand<kRhsAlongRows>(gpu::SharedAddress(stage.rhs[warpgroup]), term),
          gpu::DescribeOperand<kLhsAlongRows>(gpu::SharedAddress(stage.lhs), term),
          step > 0 || term > 0, sums);
    }
    gpu::CommitProducts();
    gpu::AwaitProducts<1>(sums);
    if (step > 0) Release(shared, {turn.count - 1});
  }
  gpu::AwaitProducts<0>(sums);
  Release(shared, {turn.count - 1});
}

// A warpgroup's part of the result.
struct Target {
  int row, rows, column;
};

HALFOPS_DEVICE void StoreWide(const Product& p, Target target, const gpu::WarpgroupSums& sums) {
  const int column = target.column + gpu::ThreadIndex() % kWarpgroup / 32 * 16 + Lane() / 4;
  const int top = Lane() % 4 * 2;
  float* to = static_cast<float*>(p.out) + int64_t{target.row + top} * p.n + column;
#pragma unroll
  for (int i = 0; i < kHeight / 8; ++i, to += int64_t{8} * p.n) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (top + 8 * i + j % 2 < target.rows && column + j / 2 * 8 < p.n) {
        to[j % 2 * p.n + j / 2 * 8] = sums[4 * i + j];
      }
    }
  }
}

// Rounds a box at a time into two buffers by turns, while the engine stores from the other.
template <typename T>
HALFOPS_DEVICE void StoreRounded(const gpu::TensorMap& map, Target target, Shared& shared,
                                 int warpgroup, uint32_t& buffer, const gpu::WarpgroupSums& sums) {
  const int thread = gpu::ThreadIndex() % kWarpgroup;
  const int chunk = thread / 32 * 2 + Lane() / 8 % 2;
  const int offset =
      (Lane() / 16 * 8 + Lane() % 8) * kBoxRowBytes + (chunk ^ Lane() % 8) * kChunkBytes;
#pragma unroll
  for (int top = 0; top < kHeight; top += kBoxWidth) {
    if (top >= target.rows) break;
    const uint32_t box = gpu::SharedAddress(shared.out[warpgroup][buffer]);
    buffer ^= 1;
#pragma unroll
    for (int row = 0; row < kBoxWidth; row += 16) {
      Chunk x;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = (top + row) / 2 + 2 * i;
        x.word[i] = gpu::RoundPair(T{}, sums[first], sums[first + 1]);
      }
      gpu::StoreMatricesTransposed(box + row * kBoxRowBytes + offset, x);
    }
    gpu::ShowWritesToEngine();
    if (thread == 0) gpu::AwaitBoxesRead();
    gpu::SyncWarpgroup(warpgroup);
    if (thread == 0) {
      gpu::StoreBox(map, BoxOfResults(target.row + top, target.row + target.rows, target.column),
                    box);
    }
  }
}

template <typename T, Form kForm>
HALFOPS_DEVICE void Consume(const Arguments& a, Shared& shared, int warpgroup) {
  Turn turn;
  uint32_t buffer = 0;
  gpu::WarpgroupSums sums = {};
  for (Turn done;; ++done.count) {
    shared.full[turn.Stage()].Await(turn.Parity());
    const Tile& tile = shared.tiles[done.Stage()];
    // Through shuffles, from which the compiler learns that the warp stays together.
    const int steps = gpu::Shuffle(CeilDiv(std::max(tile.end - tile.begin, 1), kStep), 0);
    const Target target{tile.row + (kForm == Form::kOuter ? tile.group * a.p.k : 0),
                        gpu::Shuffle(tile.rows, 0), FirstColumn(tile, warpgroup)};
    shared.taken[done.Stage()].Arrive();
    gpu::SyncLanes();
    if (target.rows == 0) break;
    Sum<T, kForm>(shared, warpgroup, target.rows, steps, turn, sums);
    if (a.p.is_wide) {
      StoreWide(a.p, target, sums);
    } else {
      StoreRounded<T>(a.out, target, shared, warpgroup, buffer, sums);
    }
  }
  gpu::AwaitBoxesRead();
}

template <typename T, Form kForm>
__cluster_dims__(kCluster, 1, 1)
    HALFOPS_KERNEL(kThreads, 1) void HopperKernel(const __grid_constant__ Arguments a) {
  char* memory = static_cast<char*>(gpu::SharedMemory());
  auto& shared =
      *reinterpret_cast<Shared*>(memory + -gpu::SharedAddress(memory) % gpu::kBoxAlignment);
  const int warpgroup = WarpIndex() / (kWarpgroup / gpu::kLanes);
  if (gpu::ThreadIndex() < kStages) {
    shared.full[gpu::ThreadIndex()].Initialize(1);
    shared.taken[gpu::ThreadIndex()].Initialize(kConsumers);
    shared.empty[gpu::ThreadIndex()].Initialize(kCluster * kConsumers / gpu::kLanes);
  }
  if (gpu::ThreadIndex() < kClaims) shared.claimed[gpu::ThreadIndex()].Initialize(1);
  if (warpgroup == kWarpgroups) {
    gpu::PrefetchMap(a.lhs);
    gpu::PrefetchMap(a.rhs);
    Walk<kForm, kTiling<kForm>> walk(a.p, a.workers);
    gpu::SyncCluster();
    Produce<kForm>(a, shared, walk);
  } else {
    gpu::SyncCluster();
    if constexpr (kForm != Form::kOuter) {
      ZeroUnusedRows<Chunk>(a.p, gpu::BlockIndex() * kConsumers + gpu::ThreadIndex(),
                            int64_t{a.workers} * kCluster * kConsumers);
    }
    Consume<T, kForm>(a, shared, warpgroup);
  }
  gpu::SyncCluster();  // The other block may still arrive at our barriers.
}

Status MapStack(const void* stack, uint64_t count, uint64_t rows, uint64_t columns, int box_rows,
                gpu::TensorMap& map) {
  return gpu::MakeTensorMap(reinterpret_cast<uintptr_t>(stack), {columns, rows, count},
                            {2 * columns, 2 * columns * rows}, box_rows, map);
}

Status MapOperands(int granule, Arguments& a) {
  const Product& p = a.p;
  if (p.form == Form::kOuter) {
    HALFOPS_RETURN_IF_ERROR(MapSliding(p.lhs, p.m, p.k, 0, a.lhs));
    HALFOPS_RETURN_IF_ERROR(MapSliding(p.rhs, p.m, p.n, 0, a.rhs));
    return MapSliding(p.out, int64_t{p.groups} * p.k, p.n, kBoxWidth, a.out);
  }
  // The next group's rows may come along, since they reach only sums that are not stored.
  HALFOPS_RETURN_IF_ERROR(MapStack(p.lhs, 1, p.m, p.k, granule, a.lhs));
  const auto [rows, columns] = p.form == Form::kPlain ? std::pair(p.k, p.n) : std::pair(p.n, p.k);
  HALFOPS_RETURN_IF_ERROR(MapStack(p.rhs, p.groups, rows, columns, kBoxWidth, a.rhs));
  return MapSliding(p.out, p.m, p.n, kBoxWidth, a.out);
}

}  // namespace

Status MultiplyOnHopper(const Product& p, const gpu::Device& device, gpu::Stream stream) {
  return WithTypeAndForm(p, [&]<typename T, Form kForm> {
    Arguments a{.lhs{},
                .rhs{},
                .out{},
                .p = p,
                .workers = device.multiprocessors / kCluster,
                .claims_tiles = double{1} * p.m * p.k * p.n >= kLeastClaimedWork};
    HALFOPS_RETURN_IF_ERROR(CountWorkers(p, kTiling<kForm>, a.workers));
    HALFOPS_RETURN_IF_ERROR(MapOperands(kTiling<kForm>.granule, a));
    if (a.claims_tiles) {
      HALFOPS_RETURN_IF_ERROR(gpu::Check(cudaMemsetAsync(p.counter, 0, sizeof(uint32_t), stream)));
    }
    const gpu::Grid grid{int64_t{a.workers} * kCluster, kThreads,
                         sizeof(Shared) + gpu::kBoxAlignment};
    return gpu::Launch(HopperKernel<T, kForm>, grid, stream, a);
  });
}

}  // namespace halfops::ragged
