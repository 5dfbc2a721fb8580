// The kernels of the ragged product, the instances of each, and the choice among them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "ragged/plan.h"

namespace halfops::ragged {

// The template arguments of a kernel. Only what changes its main loop or its registers belongs
// here; the rest, such as the result's dtype, is read from the Problem at run time.
template <typename T, Kind kKindOfProduct>
struct Instance {
  using Element = T;
  static constexpr Kind kKind = kKindOfProduct;

  static bool Serves(const Problem& p) {
    return p.kind == kKind &&
           WithType(p.dtype, []<typename U>(U /*tag*/) { return std::is_same_v<T, U>; });
  }
};

template <typename First, typename... Rest>
struct Instances {
  // Calls `launch(instance)` with the one that serves the problem.
  static Status Launch(const auto& p, auto launch) {
    if (First::Serves(p)) return launch(First{});
    if constexpr (sizeof...(Rest) > 0) {
      return Instances<Rest...>::Launch(p, launch);
    } else {
      return Status::Error("no kernel takes these operands");
    }
  }
};

// Each instance adds to the time of an install, so they are listed one by one.
// The direct kernel has one for each dtype.
using Sm90Instances = Instances<Instance<Half, Kind::kPlain>,           //
                                Instance<Half, Kind::kTransposed>,      //
                                Instance<Half, Kind::kWeightGradient>,  //
                                Instance<BFloat16, Kind::kPlain>,       //
                                Instance<BFloat16, Kind::kTransposed>,  //
                                Instance<BFloat16, Kind::kWeightGradient>>;
using PipelinedInstances = Instances<Instance<Half, Kind::kPlain>,               //
                                     Instance<Half, Kind::kTransposed>,          //
                                     Instance<Half, Kind::kWeightGradient>,      //
                                     Instance<BFloat16, Kind::kPlain>,           //
                                     Instance<BFloat16, Kind::kTransposed>,      //
                                     Instance<BFloat16, Kind::kWeightGradient>,  //
                                     Instance<float, Kind::kPlain>,              //
                                     Instance<float, Kind::kTransposed>,         //
                                     Instance<float, Kind::kWeightGradient>>;

using Launcher = Status(const Problem& p, Scratch scratch, const gpu::Device& device,
                        gpu::Stream stream);

namespace sm80 {
Launcher MultiplyDirectly;
Launcher MultiplyPipelined;
}  // namespace sm80
namespace sm90 {
Launcher Multiply;
}

// Tests and benchmarks may ask for a kernel. One that cannot serve the problem gives way to the one
// before it. Exported programs hold these numbers.
enum class Kernel : uint8_t { kFastest, kDirect, kPipelined, kSm90 };

// A kernel wastes the part of its tile that a narrow problem does not fill.
inline Kernel Fastest(const Problem& p) {
  const int widest_direct = p.kind == Kind::kWeightGradient ? 16 : 32;
  // TF32 is slow enough that a mostly empty tile costs more than reading its operands.
  const bool is_narrow_tf32 = p.dtype == DType::kFloat32 && p.n <= 16;
  if (std::max(p.k, p.n) <= widest_direct || is_narrow_tf32) return Kernel::kDirect;
  return p.n <= 128 ? Kernel::kPipelined : Kernel::kSm90;
}

// Whether a kernel on wgmma and TMA can take an aligned problem.
inline bool FitsHopper(const Problem& p, const gpu::Device& device) {
  // TMA's coordinates are 32-bit, and a weight gradient's matrices are one tall matrix to it.
  const bool fits = p.kind != Kind::kWeightGradient || int64_t{p.groups.count} * p.k <= kMaxSide;
  return fits && device.generation == 9 && device.cluster_limit >= 2 && p.dtype != DType::kFloat32;
}

inline Launcher* Choose(const Problem& p, Kernel requested,
                        [[maybe_unused]] const gpu::Device& device) {
  if (requested == Kernel::kFastest) requested = Fastest(p);
  if (requested == Kernel::kDirect || !p.IsAligned()) return sm80::MultiplyDirectly;
#ifdef HALFOPS_HAS_HOPPER
  if (requested == Kernel::kSm90 && FitsHopper(p, device)) return sm90::Multiply;
#endif
  return sm80::MultiplyPipelined;
}

inline Status Multiply(const Problem& p, Scratch scratch, Kernel requested, gpu::Stream stream) {
  gpu::Device device{};
  HALFOPS_RETURN_IF_ERROR(gpu::CurrentDevice(device));
  return Choose(p, requested, device)(p, scratch, device, stream);
}

}  // namespace halfops::ragged
