// Moves a block's part of a small product between global and shared memory in aligned chunks,
// whatever the widths of its rows.
#pragma once

#include <algorithm>

#include "dot/chunks.h"
#include "dot/small_plan.h"
#include "gpu/mma.h"

namespace halfops::dot {

HALFOPS_DEVICE int Divide(int dividend, Divisor divisor) {
  return static_cast<int>(uint64_t{divisor.reciprocal} * static_cast<uint32_t>(2 * dividend) >> 32);
}

HALFOPS_DEVICE int Lane() { return gpu::ThreadIndex() & (gpu::kLanes - 1); }
HALFOPS_DEVICE Chunk* SharedChunks() { return static_cast<Chunk*>(gpu::SharedMemory()); }

// The stored rows of an operand that one block needs.
struct Rows {
  int64_t first;  // The index of their first element.
  int count;
};

// Copies the part of a chunk that lies within the operand's buffer.
HALFOPS_DEVICE void CopyClipped(const Operand& x, Chunk* to, const uint16_t* from) {
  uint16_t values[kChunkHalves];
#pragma unroll
  for (int i = 0; i < kChunkHalves; ++i) {
    values[i] = from + i >= x.data && from + i < x.data + x.size ? from[i] : 0;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) to->word[i] = values[2 * i] | uint32_t{values[2 * i + 1]} << 16;
}

// Starts to copy the aligned chunks that each row touches.
HALFOPS_DEVICE void StartLoading(const Operand& x, Rows rows) {
  const uint16_t* first = x.data + rows.first;
  const auto source = [&](uint32_t row, uint32_t chunk) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(first) + uint64_t{row} * x.row_bytes +
                              uint64_t{chunk} * kChunkBytes;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the mask takes a third of the instructions.
    return reinterpret_cast<const Chunk*>(address & -uintptr_t{kChunkBytes});
  };
  const auto is_inside = [&](const void* begin, const void* end) {
    return begin >= x.data && end <= x.data + x.size;
  };
  const auto for_each_chunk = [&](auto copy) {
#pragma unroll 1
    for (int i = gpu::ThreadIndex(); i < rows.count * x.chunks.value; i += gpu::ThreadCount()) {
      const int row = Divide(i, x.chunks);
      const int chunk = i - row * x.chunks.value;
      copy(SharedChunks() + x.start + row * x.pitch + chunk, source(row, chunk));
    }
  };
  if (is_inside(source(0, 0), source(rows.count - 1, x.chunks.value))) {
    for_each_chunk([](Chunk* to, const Chunk* from) { gpu::StartCopy(to, from); });
  } else {
    for_each_chunk([&](Chunk* to, const Chunk* from) {
      is_inside(from, from + 1) ? gpu::StartCopy(to, from)
                                : CopyClipped(x, to, reinterpret_cast<const uint16_t*>(from));
    });
  }
}

// Slides each loaded row back to the start of its first chunk. A warp takes eight rows, so that
// its accesses fall in different banks, and each lane walks a quarter of one.
HALFOPS_DEVICE void AlignRows(const Operand& x, Rows rows) {
  if (x.aligned) return;
  const int lane = Lane();
  const int quarter = (x.chunks.value + 3) >> 2;
  const int begin = lane / 8 * quarter;
  const int end = std::min(begin + quarter, x.chunks.value);
  const int first_phase = PhaseOf(x.data + rows.first);
  const int phase_step = static_cast<int>(x.row_bytes % kChunkBytes);
  for (int top = gpu::ThreadIndex() / gpu::kLanes * 8; top < rows.count;
       top += gpu::ThreadCount() / 4) {
    const int row = top + lane % 8;
    const int phase = (first_phase + row * phase_step) & (kChunkBytes - 1);
    const bool moves = row < rows.count && phase != 0 && begin < end;
    Chunk* chunks = SharedChunks() + x.start + row * x.pitch;
    Chunk beyond{};  // The next lane is about to overwrite it.
    if (moves && end < x.chunks.value) beyond = chunks[end];
    gpu::SyncLanes();
    if (!moves) continue;
    Chunk low = chunks[begin];
#pragma unroll 1
    for (int i = begin + 1; i < end; ++i) {
      const Chunk high = chunks[i];
      chunks[i - 1] = Straddle(low, high, phase);
      low = high;
    }
    chunks[end - 1] = Straddle(low, beyond, phase);
  }
}

// Where byte `offset` of the block's part of d waits, counted from the chunk in which it starts.
template <typename T>
HALFOPS_DEVICE T* Staged(Swizzle swizzle, int offset) {
  auto* start = static_cast<char*>(gpu::SharedMemory());
  return reinterpret_cast<T*>(start + (offset ^ (offset >> swizzle.shift & swizzle.mask)));
}

HALFOPS_DEVICE void StoreStaged(Swizzle swizzle, char* d, int bytes) {
  const int begin = PhaseOf(d);
  const int end = begin + bytes;
  const int whole_begin = begin == 0 ? 0 : std::min(int{kChunkBytes}, end);
  const int whole_end = std::max(end & -kChunkBytes, whole_begin);
#pragma unroll 1
  for (int offset = whole_begin + gpu::ThreadIndex() * kChunkBytes; offset < whole_end;
       offset += gpu::ThreadCount() * kChunkBytes) {
    *reinterpret_cast<Chunk*>(d + (offset - begin)) = *Staged<Chunk>(swizzle, offset);
  }
  if (gpu::ThreadIndex() < 2 * kChunkHalves) {  // Eight threads take each ragged end.
    const bool head = gpu::ThreadIndex() < kChunkHalves;
    const int offset = (head ? begin : whole_end) + gpu::ThreadIndex() % kChunkHalves * 2;
    if (offset < (head ? whole_begin : end)) {
      *reinterpret_cast<uint16_t*>(d + (offset - begin)) = *Staged<uint16_t>(swizzle, offset);
    }
  }
}

}  // namespace halfops::dot
