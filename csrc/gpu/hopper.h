// What only Hopper has: mbarriers that count bytes, and TMA. Files that include this lie in a
// folder named sm90, and are compiled for sm_90a alone. Addresses in shared memory are those of
// SharedAddress.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "gpu/cluster.h"
#include "gpu/mma.h"

namespace halfops::gpu {

inline constexpr int kHopperSharedBytes = 227 << 10;  // The most that one block may have.

// Barriers.

inline constexpr int kWarpgroupThreads = 128;

HALFOPS_DEVICE void SyncWarpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroupThreads) : "memory");
}

HALFOPS_DEVICE void PrefetchToL1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// elect.sync: true in one lane of the warp, with no register for the lane's number.
HALFOPS_DEVICE bool ElectLane() {
  uint32_t is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
               : "=r"(is_elected));
  return is_elected != 0;
}

// setmaxnreg: a whole warpgroup lowers its threads' registers to a number, or waits for more.
template <int kRegisters>
HALFOPS_DEVICE void ReleaseRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
HALFOPS_DEVICE void AcquireRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A phase ends when all its arrivals, and all the bytes that they announced, have come.
class Mbarrier {
 public:
  // The cluster must synchronise before its first use.
  HALFOPS_DEVICE void Initialize(int arrivals) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
            SharedAddress(this)),
        "r"(arrivals)
        : "memory");
  }

  HALFOPS_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }

  HALFOPS_DEVICE void ArriveAndExpectBytes(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(this)),
        "r"(bytes)
        : "memory");
  }

  // Arrives once the cp.async copies that this thread has started have landed.
  HALFOPS_DEVICE void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(SharedAddress(this))
                 : "memory");
  }

  // Arrives at the barrier that has this one's address in a block of the cluster.
  HALFOPS_DEVICE void ArriveRemote(int block) {
    asm volatile(
        "{.reg .b32 bar; mapa.shared::cluster.u32 bar, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [bar];}" ::"r"(SharedAddress(this)),
        "r"(block)
        : "memory");
  }

  // Stores to `word` in a block of the cluster by st.async, which counts 4 bytes at this barrier
  // there.
  HALFOPS_DEVICE void StoreRemote(int block, uint32_t& word, uint32_t x) {
    asm volatile(
        "{.reg .b32 word, bar; mapa.shared::cluster.u32 word, %0, %2;"
        " mapa.shared::cluster.u32 bar, %1, %2;"
        " st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [word], %3, [bar];}" ::"r"(
            SharedAddress(&word)),
        "r"(SharedAddress(this)), "r"(block), "r"(x)
        : "memory");
  }

  // Waits for the end of the phase with this parity. The one before the first counts as ended.
  HALFOPS_DEVICE void Wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        " @!ended bra again;}" ::"r"(SharedAddress(this)),
        "r"(parity)
        : "memory");
  }

  // The same, and makes visible what another block's StoreRemote wrote. Wait acquires only at the
  // scope of its own block.
  HALFOPS_DEVICE void WaitForRemote(uint32_t parity) {
    asm volatile(
        "{.reg .pred ended;"
        " again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], %1;"
        " @!ended bra again;}" ::"r"(SharedAddress(this)),
        "r"(parity)
        : "memory");
  }

 private:
  [[maybe_unused]] uint64_t state_;
};

// TMA, the Tensor Memory Accelerator. It copies boxes of an array of halves with three dimensions,
// the first contiguous. In shared memory a box has the 128-byte swizzle: chunk c of a row lies at
// c ^ (row % 8). What is outside the array loads as zero, and is not stored.

inline constexpr int kBoxWidth = 64;
inline constexpr int kBoxRowBytes = 2 * kBoxWidth;
inline constexpr int kBoxAlignment = 8 * kBoxRowBytes;

// The block's shared memory, from its first address that suits a box.
template <typename Storage>
HALFOPS_DEVICE Storage& AlignedSharedMemory() {
  char* memory = static_cast<char*>(SharedMemory());
  return *reinterpret_cast<Storage*>(memory + -SharedAddress(memory) % kBoxAlignment);
}

using TensorMap = CUtensorMap;

struct Coordinates {
  int x, y, z;
};

// A box may also have a half or a quarter of kBoxWidth, with the swizzle for that width.
inline Status MakeTensorMap(const void* address, std::array<uint64_t, 3> sizes,
                            std::array<uint64_t, 2> stride_bytes, uint32_t box_rows, TensorMap& map,
                            uint32_t box_width = kBoxWidth) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr) return Status::Error("the driver has no cuTensorMapEncodeTiled");
  const uint32_t box[] = {box_width, box_rows, 1};
  const CUtensorMapSwizzle swizzle = box_width == kBoxWidth       ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_width == kBoxWidth / 2 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                  : CU_TENSOR_MAP_SWIZZLE_32B;
  const uint32_t steps[] = {1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(address), sizes.data(),
             stride_bytes.data(), box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return Status::Error("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
}

HALFOPS_DEVICE void PrefetchTensorMap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The whole box's bytes count toward `barrier`.
HALFOPS_DEVICE void TmaLoad(uint32_t to, const TensorMap& map, Coordinates at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(SharedAddress(&barrier))
      : "memory");
}

// The same into each of the cluster's first kBlocks blocks, with one read.
template <int kBlocks>
HALFOPS_DEVICE void TmaLoadMulticast(uint32_t to, const TensorMap& map, Coordinates at,
                                     Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(SharedAddress(&barrier)),
      "h"(uint16_t{(1 << kBlocks) - 1})
      : "memory");
}

// Each thread that wrote the box must first call FenceProxyAsync, and pass a barrier.
HALFOPS_DEVICE void TmaStore(const TensorMap& map, Coordinates at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
      : "memory");
}
HALFOPS_DEVICE void FenceProxyAsync() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
// Waits until this thread's stores have read their boxes from shared memory.
HALFOPS_DEVICE void TmaStoreWait() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// stmatrix: the inverse of LoadMatrices.
template <bool kTranspose>
HALFOPS_DEVICE void StoreMatrices(uint32_t row, const Chunk& x) {
#define HALFOPS_STMATRIX(option)                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" option                         \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),              \
               "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3]) \
               : "memory")
  if constexpr (kTranspose) {
    HALFOPS_STMATRIX(".trans");
  } else {
    HALFOPS_STMATRIX("");
  }
#undef HALFOPS_STMATRIX
}

}  // namespace halfops::gpu
