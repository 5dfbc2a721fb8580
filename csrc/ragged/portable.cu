// The ragged product on mma.sync. A block's four warps each sum a quarter of a tile, a *step* of 32
// terms at a time, while asynchronous copies bring the operands of the next three steps. Whatever
// lies outside the tile or its group arrives as zeros.
#include "gpu/mma.h"

#if HALFOPS_HAS_MMA
#include "device/packed.h"
#include "ragged/walk.h"

namespace halfops::ragged {
namespace {

constexpr int kSide = 128;  // Smaller tiles reread more; larger ones do not fit the registers.
constexpr int kWarpSide = kSide / 2;
constexpr int kThreads = 128;
constexpr int kBlocks = 2;  // On a multiprocessor, so that one sums while the other stores.
constexpr int kStep = 32;
constexpr int kStages = 4;  // Fewer stall the tensor cores; more cost the second block.
constexpr int kOperandBytes = kSide * kStep * 2;
constexpr int kStageBytes = 2 * kOperandBytes;
constexpr int kSharedBytes = kStages * kStageBytes;
// Misaligned operands are read an element at a time, for which low tiles leave the registers.
template <bool kAligned>
constexpr Tiling kTiling{
    .height = kAligned ? kSide : kWarpSide, .width = kSide, .granule = kWarpSide, .band = 16};

// One operand of a tile, from the next step on. Its terms run along its rows or down its columns.
template <bool kTermsAlongRows, bool kAligned>
struct Operand {
  static constexpr int kRowChunks = (kTermsAlongRows ? kStep : kSide) / kChunkHalves;
  static constexpr int kRowsAtOnce = kThreads / kRowChunks;

  const uint16_t* from;
  int64_t stride;
  int rows, columns;

  // The part of a matrix that has `count` of the tile's rows or columns from `first` on.
  HALFOPS_DEVICE static Operand Of(const uint16_t* matrix, int64_t stride, int first, int count,
                                   const Tile& tile) {
    const int terms = tile.end - tile.begin;
    if (kTermsAlongRows) return {matrix + first * stride + tile.begin, stride, count, terms};
    return {matrix + tile.begin * stride + first, stride, terms, count};
  }

  // Where a chunk lies in a stage. Any eight rows that LoadMatrices reads cover all the banks.
  HALFOPS_DEVICE static int Offset(uint32_t row, uint32_t chunk) {
    const uint32_t twist = kTermsAlongRows ? row / 2 % 4 : row % 8;
    return static_cast<int>((row * kRowChunks + (chunk ^ twist)) * kChunkBytes);
  }

  HALFOPS_DEVICE void StartStep(char* stage) {
    const int top = gpu::ThreadIndex() / kRowChunks;
    const int chunk = gpu::ThreadIndex() % kRowChunks;
    const int column = chunk * kChunkHalves;
#pragma unroll
    for (int i = 0; i < kOperandBytes / kChunkBytes / kThreads; ++i) {
      const int row = top + i * kRowsAtOnce;
      char* to = stage + Offset(top, chunk) + int64_t{i} * kThreads * kChunkBytes;
      const uint16_t* source = from + row * stride + column;
      if constexpr (kAligned) {
        gpu::StartCopyOrZero(to, source, row < rows && column < columns);
      } else {
        Chunk x;
        LoadClipped(source, [&](int j) { return row < rows && column + j < columns; }, x.word);
        *reinterpret_cast<Chunk*>(to) = x;
      }
    }
    from += kTermsAlongRows ? kStep : kStep * stride;
    (kTermsAlongRows ? columns : rows) -= kStep;
  }

  // 16 terms, from `term` on, of the tile's rows or columns from `first` on. Each chunk has 16 of
  // those, laid out as the `a` of MultiplyAdd, or as two of its `b`.
  template <bool kAsA, int kCount>
  HALFOPS_DEVICE static void Load(const char* stage, int first, int term, Chunk (&to)[kCount]) {
    const int odd = Lane() / 8 % 2;
    const int high = Lane() / 16;
    const int side = kAsA ? odd : high;
    const int terms = term / 8 + (kAsA ? high : odd);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int eighth = first / 8 + 2 * i + side;
      const int offset = kTermsAlongRows ? Offset(eighth * 8 + Lane() % 8, terms)
                                         : Offset(terms * 8 + Lane() % 8, eighth);
      to[i] = gpu::LoadMatrices<!kTermsAlongRows>(stage + offset);
    }
  }
};

// A warp's 16 x 8 blocks, of which a low tile needs fewer.
template <int kDown>
using Sums = float[kDown][8][4];

template <int kDown>
struct Factors {
  Chunk a[kDown], b[4];

  template <typename T>
  HALFOPS_DEVICE void AddTo(Sums<kDown>& sums) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int word = j % 2 * 2;
        gpu::MultiplyAdd(T{}, a[i], b[j / 2].word[word], b[j / 2].word[word + 1], sums[i][j]);
      }
    }
  }
};

// Writes the first `rows` and `columns` of a warp's sums.
template <typename Out, bool kAligned, int kDown>
HALFOPS_DEVICE void Store(const Sums<kDown>& sums, Out* to, int64_t stride, int rows, int columns) {
#pragma unroll
  for (int i = 0; i < 2 * kDown; ++i) {
    const int row = 8 * i + Lane() / 4;
    if (row >= rows) continue;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int column = 8 * j + Lane() % 4 * 2;
      const int pair = i % 2 * 2;
      const float left = sums[i / 2][j][pair];
      const float right = sums[i / 2][j][pair + 1];
      Out* place = to + row * stride + column;
      if (column >= columns) continue;
      if constexpr (kAligned && sizeof(Out) == 2) {
        *reinterpret_cast<uint32_t*>(place) = gpu::RoundPair(Out{}, left, right);
      } else {
        place[0] = Round<Out>(left);
        if (kAligned || column + 1 < columns) place[1] = Round<Out>(right);
      }
    }
  }
}

template <typename T, Form kForm, bool kAligned, int kDown>
HALFOPS_DEVICE void Multiply(const Product& p, const Tile& tile) {
  using A = Operand<kForm != Form::kOuter, kAligned>;
  using B = Operand<kForm == Form::kTransposed, kAligned>;
  const int columns = p.n - tile.column;
  const int64_t matrix = int64_t{tile.group} * p.k * p.n;
  A a = A::Of(p.lhs, p.k, tile.row, tile.rows, tile);
  B b = B::Of(p.rhs + (kForm == Form::kOuter ? 0 : matrix), kForm == Form::kTransposed ? p.k : p.n,
              tile.column, columns, tile);
  const int top = WarpIndex() / 2 * kDown * 16;
  const int left = WarpIndex() % 2 * kWarpSide;

  char* shared = gpu::PinnedSharedMemory();
  const auto stage = [&](uint32_t step) { return shared + size_t{step % kStages} * kStageBytes; };
  const auto start = [&](int step) {
    a.StartStep(stage(step));
    b.StartStep(stage(step) + kOperandBytes);
    gpu::CommitCopies();
  };
  const auto load = [&](int step, int term, Factors<kDown>& factors) {
    A::template Load<true>(stage(step), top, term, factors.a);
    B::template Load<false>(stage(step) + kOperandBytes, left, term, factors.b);
  };

  for (int step = 0; step < kStages - 1; ++step) start(step);
  gpu::AwaitCommitted<kStages - 2>();
  gpu::SyncBlock();
  Sums<kDown> sums = {};
  Factors<kDown> early;
  Factors<kDown> late;
  load(0, 0, early);
  const int steps = CeilDiv(tile.end - tile.begin, kStep);
  for (int step = 0; step < steps; ++step) {
    load(step, kStep / 2, late);
    start(step + kStages - 1);
    early.template AddTo<T>(sums);
    gpu::AwaitCommitted<kStages - 2>();
    gpu::SyncBlock();
    load(step + 1, 0, early);
    late.template AddTo<T>(sums);
  }
  gpu::AwaitCommitted<0>();
  gpu::SyncBlock();

  const int64_t corner =
      (kForm == Form::kOuter ? matrix : 0) + int64_t{tile.row + top} * p.n + tile.column + left;
  const auto store = [&]<typename Out>(Out* out) {
    Store<Out, kAligned>(sums, out + corner, p.n, tile.rows - top, columns - left);
  };
  p.is_wide ? store(static_cast<float*>(p.out)) : store(static_cast<T*>(p.out));
}

struct Arguments {
  Product p;
  int workers;
};

template <typename T, Form kForm, bool kAligned>
HALFOPS_KERNEL(kThreads, kBlocks)
void PortableKernel(Arguments arguments) {
  const Product& p = arguments.p;
  const auto worker = static_cast<int>(gpu::BlockIndex());
  Walk<kForm, kTiling<kAligned>> walk(p, arguments.workers);
  for (uint32_t number = worker;; number += arguments.workers) {
    const Tile tile = walk.At(number);
    if (tile.rows == 0) break;
    if (tile.rows <= kWarpSide) {
      Multiply<T, kForm, kAligned, 2>(p, tile);
    } else if constexpr (kAligned) {
      Multiply<T, kForm, kAligned, 4>(p, tile);
    }
  }
  if constexpr (kForm != Form::kOuter) {
    ZeroUnusedRows<std::conditional_t<kAligned, Chunk, uint16_t>>(
        p, worker * kThreads + gpu::ThreadIndex(), int64_t{arguments.workers} * kThreads);
  }
}

}  // namespace

Status MultiplyPortably(const Product& p, const gpu::Device& device, gpu::Stream stream) {
  int workers = device.multiprocessors * std::clamp(device.shared_bytes / kSharedBytes, 1, kBlocks);
  HALFOPS_RETURN_IF_ERROR(CountWorkers(p, p.IsAligned() ? kTiling<true> : kTiling<false>, workers));
  return WithTypeAndForm(p, [&]<typename T, Form kForm> {
    const auto kernel =
        p.IsAligned() ? PortableKernel<T, kForm, true> : PortableKernel<T, kForm, false>;
    return gpu::Launch(kernel, {workers, kThreads, kSharedBytes}, stream, Arguments{p, workers});
  });
}

}  // namespace halfops::ragged
#endif
