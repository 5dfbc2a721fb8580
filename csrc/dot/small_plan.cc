#include "dot/small_plan.h"

#include <algorithm>
#include <bit>

namespace halfops::dot {
namespace {

constexpr int kChunkBytes = sizeof(gpu::Chunk);
constexpr int kBankBytes = 128;  // The span after which shared memory's banks repeat.

// A block loads, multiplies and stores in turn, so only its neighbours keep memory busy meanwhile.
constexpr int kGroupBytes = 24 << 10;  // Smaller groups spend more on starting blocks.
constexpr int kBlocksPerMultiprocessor = 3;

Divisor DivisorOf(int value) {
  return {value, static_cast<uint32_t>(CeilDiv(int64_t{1} << 31, value))};
}

// `rows` and `columns` are those of a whole stored matrix, of which a block takes `width` columns.
Operand Describe(const gpu::Matrices& x, int64_t batch, int64_t rows, int width, bool k_major) {
  const auto offsets = reinterpret_cast<uintptr_t>(x.data) | (x.row_stride * 2) | kChunkBytes;
  const int latest_phase = kChunkBytes - (1 << std::countr_zero(offsets));
  const int chunks = CeilDiv(width * 2 + latest_phase, kChunkBytes);
  return {.data = static_cast<const uint16_t*>(x.data),
          .size = (batch - 1) * x.batch_stride + rows * x.row_stride,
          .batch_stride = x.batch_stride,
          .row_bytes = static_cast<uint32_t>(x.row_stride * 2),
          .k_major = k_major,
          .aligned = latest_phase == 0,
          .chunks = DivisorOf(chunks),
          .pitch = chunks | 1,
          .start = 0};
}

SmallPlan LayOut(const gpu::Gemm& g, int group, int panel) {
  SmallPlan p{};
  p.c = g.c;
  p.d = g.d.data;
  p.batch = g.batch;
  p.m = g.m;
  p.n = static_cast<int>(g.n);
  p.k = static_cast<int>(g.k);
  p.alpha = g.alpha;
  p.beta = g.beta;
  p.wide = g.output == DType::kFloat32;
  p.group = group;
  p.panel = panel;
  p.panels = static_cast<uint32_t>(CeilDiv(g.m, panel));

  p.fragments = std::min(panel, p.n) > kFragment ? 2 : 1;
  const int tile = p.fragments * kFragment;
  p.tiles_across = DivisorOf(CeilDiv(p.n, tile));
  p.tiles_per_product = DivisorOf(CeilDiv(panel, tile) * p.tiles_across.value);

  p.a = g.a.transposed ? Describe(g.a, g.batch, g.k, panel, true)
                       : Describe(g.a, g.batch, g.m, p.k, false);
  p.b = g.b.transposed ? Describe(g.b, g.batch, g.n, p.k, false)
                       : Describe(g.b, g.batch, g.k, p.n, true);
  const auto chunks_of = [&](const Operand& x, int outer) {
    return (x.batch_stride == 0 ? 1 : group) * (x.k_major ? p.k : outer) * x.pitch;
  };

  // A warp writes to eight rows of d at once. Where every second one would start in the same banks,
  // the swizzle gives each row its own.
  const int row_bytes = p.n * SizeOf(g.output);
  const int drift = 2 * row_bytes % kBankBytes;
  const bool collides = row_bytes >= 48 && std::min(drift, kBankBytes - drift) < 12;
  p.swizzle.shift = std::countr_zero(std::bit_floor<unsigned>(std::max(row_bytes, kBankBytes))) - 4;
  p.swizzle.mask = collides ? kBankBytes - kChunkBytes : 0;

  p.a.start = RoundUp(group * panel * row_bytes + kChunkBytes, kBankBytes) / kChunkBytes;
  p.b.start = p.a.start + chunks_of(p.a, panel);
  p.grid = {CeilDiv(g.batch, group) * p.panels, 256,
            static_cast<size_t>(p.b.start + chunks_of(p.b, p.n)) * kChunkBytes};
  return p;
}

}  // namespace

SmallPlan PlanSmall(const gpu::Gemm& g, const gpu::Device& device) {
  const auto bytes = [&](int64_t group, int64_t panel) {
    return static_cast<int64_t>(
        LayOut(g, static_cast<int>(group), static_cast<int>(panel)).grid.shared_bytes);
  };
  const int64_t blocks_to_fill = int64_t{2} * device.multiprocessors;

  // Every panel loads b again, so panels are as tall as sharing the multiprocessor allows.
  const int64_t least = bytes(1, std::min<int64_t>(g.m, kFragment));
  const int64_t budget =
      std::clamp<int64_t>(4 * least, kGroupBytes, device.shared_bytes / kBlocksPerMultiprocessor);
  int64_t panel = kFragment;
  while (panel < g.m &&
         bytes(1, std::min(g.m, panel + kFragment)) <=
             std::min<int64_t>(std::max(budget, least * 3 / 2), device.shared_bytes)) {
    panel += kFragment;
  }
  const int64_t panels = std::max(CeilDiv(g.m, panel), CeilDiv(blocks_to_fill, g.batch));
  panel = RoundUp(CeilDiv(g.m, panels), kFragment);
  if (panel < g.m) return LayOut(g, 1, static_cast<int>(panel));

  int64_t group = 1;
  while (g.batch >= 2 * group * blocks_to_fill && bytes(2 * group, g.m) <= kGroupBytes * 3 / 2) {
    group *= 2;
  }
  return LayOut(g, static_cast<int>(group), static_cast<int>(g.m));
}

}  // namespace halfops::dot
