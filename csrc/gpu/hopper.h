// What only Hopper has: transaction barriers, the tensor copy engine and wgmma. Files
// that include this are named hopper.cu, and are compiled for sm_90a alone. Addresses in shared
// memory are those of SharedAddress.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <type_traits>

#include "gpu/cluster.h"
#include "gpu/mma.h"

namespace halfops::gpu {

// Barriers.

inline constexpr int kWarpgroup = 128;

HALFOPS_DEVICE void SyncWarpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroup) : "memory");
}

// A phase ends when all its arrivals, and all the bytes that they announced, have come.
class Barrier {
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

  HALFOPS_DEVICE void ArriveExpecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(this)),
        "r"(bytes)
        : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  HALFOPS_DEVICE void ArriveAt(int block) {
    asm volatile(
        "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(SharedAddress(this)),
        "r"(block)
        : "memory");
  }

  // Writes to the twin of `word` in a block of the cluster, as 4 bytes for this barrier's twin.
  HALFOPS_DEVICE void SendTo(int block, uint32_t& word, uint32_t x) {
    asm volatile(
        "{.reg .b32 word, twin; mapa.shared::cluster.u32 word, %0, %2;"
        " mapa.shared::cluster.u32 twin, %1, %2;"
        " st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [word], %3, [twin];}" ::"r"(
            SharedAddress(&word)),
        "r"(SharedAddress(this)), "r"(block), "r"(x)
        : "memory");
  }

  // Waits for the end of the phase with this parity. The one before the first counts as ended.
  HALFOPS_DEVICE void Await(uint32_t parity) {
    asm volatile(
        "{.reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        " @!ended bra again;}" ::"r"(SharedAddress(this)),
        "r"(parity)
        : "memory");
  }

 private:
  [[maybe_unused]] uint64_t state_;
};

// The tensor copy engine. It moves *boxes* of an array of halves with three dimensions, the first
// contiguous. In shared memory a box has rows of 128 bytes, whose chunk c lies at c ^ (row % 8).
// What is outside the array loads as zero, and is not stored.

inline constexpr int kBoxWidth = 64;
inline constexpr int kBoxRowBytes = 2 * kBoxWidth;
inline constexpr int kBoxAlignment = 8 * kBoxRowBytes;

using TensorMap = CUtensorMap;

struct Coordinates {
  int x, y, z;
};

inline Status MakeTensorMap(uintptr_t address, std::array<uint64_t, 3> sizes,
                            std::array<uint64_t, 2> stride_bytes, uint32_t box_rows,
                            TensorMap& map) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr) return Status::Error("the driver has no cuTensorMapEncodeTiled");
  const uint32_t box[] = {kBoxWidth, box_rows, 1};
  const uint32_t steps[] = {1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
             reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
             sizes.data(), stride_bytes.data(), box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return Status::Error("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
}

HALFOPS_DEVICE void PrefetchMap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The whole box's bytes count toward `barrier`.
HALFOPS_DEVICE void LoadBox(uint32_t to, const TensorMap& map, Coordinates at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(SharedAddress(&barrier))
      : "memory");
}

// The same into each of the cluster's first kBlocks blocks, with one read.
template <int kBlocks>
HALFOPS_DEVICE void BroadcastBox(uint32_t to, const TensorMap& map, Coordinates at,
                                 Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(SharedAddress(&barrier)),
      "h"(uint16_t{(1 << kBlocks) - 1})
      : "memory");
}

// Each thread that wrote the box must first call ShowWritesToEngine, and pass a barrier.
HALFOPS_DEVICE void StoreBox(const TensorMap& map, Coordinates at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
      : "memory");
}
HALFOPS_DEVICE void ShowWritesToEngine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
// Waits until this thread's stores have read their boxes.
HALFOPS_DEVICE void AwaitBoxesRead() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The inverse of LoadMatrices<true>.
HALFOPS_DEVICE void StoreMatricesTransposed(uint32_t row, const Chunk& x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
               : "memory");
}

// wgmma, on operands in boxes of 64 x 64 that follow each other.

// Names 16 terms of an operand, from `term` on. They run along the boxes' rows, or down them.
template <bool kTermsAlongRows>
HALFOPS_DEVICE uint64_t DescribeOperand(uint32_t boxes, int term) {
  constexpr uint64_t kSwizzled = uint64_t{1} << 62;
  constexpr uint64_t kToNextRows = uint64_t{kBoxAlignment / 16} << 32;
  constexpr uint32_t kToNextBox = kBoxWidth * kBoxRowBytes / 16 << 16;
  const uint32_t skipped = term * (kTermsAlongRows ? 2 : kBoxRowBytes) / 16;
  return kSwizzled | kToNextRows | ((kToNextBox | (boxes & 0x3ffff) / 16) + skipped);
}

// A warpgroup's sums[64 x 256]. Warp w has rows from 16 w on, and each four floats of a thread are
// the `sum` of MultiplyAdd for the next 8 columns.
using WarpgroupSums = float[128];

#define HALFOPS_SUMS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define HALFOPS_SUMS_64                                                           \
  HALFOPS_SUMS_32                                                                 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31"
#define HALFOPS_SUMS_96                                                           \
  HALFOPS_SUMS_64                                                                 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
  "%47"
#define HALFOPS_SUMS_128                                                          \
  HALFOPS_SUMS_96                                                                 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, " \
  "%63"
#define HALFOPS_SUMS_160 \
  HALFOPS_SUMS_128       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define HALFOPS_SUMS_192 \
  HALFOPS_SUMS_160       \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define HALFOPS_SUMS_224                                                                     \
  HALFOPS_SUMS_192                                                                           \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111"
#define HALFOPS_SUMS_256                                                                   \
  HALFOPS_SUMS_224                                                                         \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"
#define HALFOPS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define HALFOPS_16(i) HALFOPS_4(i), HALFOPS_4((i) + 4), HALFOPS_4((i) + 8), HALFOPS_4((i) + 12)
#define HALFOPS_64(i) \
  HALFOPS_16(i), HALFOPS_16((i) + 16), HALFOPS_16((i) + 32), HALFOPS_16((i) + 48)
#define HALFOPS_WGMMA_OF(Type, name, columns)                                \
  if constexpr (std::is_same_v<T, Type> && kColumns == (columns))            \
  asm volatile(                                                              \
      "{.reg .pred adds; setp.ne.b32 adds, %130, 0;"                         \
      " wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." name "." name \
      " {" HALFOPS_SUMS_##columns "}, %128, %129, adds, 1, 1, %131, %132;}"  \
      : HALFOPS_64(0), HALFOPS_64(64)                                        \
      : "l"(a), "l"(b), "r"(int{adds}), "n"(int{!kAAlongRows}), "n"(int{!kBAlongRows}))
#define HALFOPS_WGMMA(columns)            \
  HALFOPS_WGMMA_OF(Half, "f16", columns); \
  HALFOPS_WGMMA_OF(BFloat16, "bf16", columns)

// Starts to add a[64 x 16] b'[16 x kColumns] to the first columns of `sums`, or to replace them.
// A run of these lies between OpenProducts and CommitProducts.
template <typename T, int kColumns, bool kAAlongRows, bool kBAlongRows>
HALFOPS_DEVICE void StartProduct(uint64_t a, uint64_t b, bool adds, WarpgroupSums& sums) {
  static_assert(kColumns % 32 == 0 && kColumns <= 256);
  HALFOPS_WGMMA(32);
  HALFOPS_WGMMA(64);
  HALFOPS_WGMMA(96);
  HALFOPS_WGMMA(128);
  HALFOPS_WGMMA(160);
  HALFOPS_WGMMA(192);
  HALFOPS_WGMMA(224);
  HALFOPS_WGMMA(256);
}

HALFOPS_DEVICE void OpenProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HALFOPS_DEVICE void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// Waits for all but the last kPending runs.
template <int kPending>
HALFOPS_DEVICE void AwaitProducts(WarpgroupSums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %128;"
               : HALFOPS_64(0), HALFOPS_64(64)
               : "n"(kPending)
               : "memory");
}

}  // namespace halfops::gpu
