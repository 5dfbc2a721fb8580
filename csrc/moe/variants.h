// The kernels of an expert layer's products, and the choice between them. On Hopper a product fuses
// the gate. Elsewhere it goes through memory to gate.cu, in buffers that the layer has anyway.
#pragma once

#include "moe/gate.h"
#include "moe/product.h"
#include "ragged/variants.h"

namespace halfops::moe {

using Instances = ragged::Sm90Instances;  // Both tiled kernels have each kind in each half type.

// The template arguments of a kernel that passes its weights through registers.
template <typename T, quantized::Format kFormat, bool kKMajor>
struct Unpacking {
  static bool Serves(const Product& x) {
    constexpr Kind kKind = kKMajor ? Kind::kTransposed : Kind::kPlain;
    return x.coding.format == kFormat && ragged::Instance<T, kKind>::Serves(x.p);
  }
};

// A format serves both half types and both passes.
template <quantized::Format... kFormats>
using UnpackingInstances =
    ragged::Instances<Unpacking<Half, kFormats, true>..., Unpacking<Half, kFormats, false>...,
                      Unpacking<BFloat16, kFormats, true>...,
                      Unpacking<BFloat16, kFormats, false>...>;
using QuantizedInstances = UnpackingInstances<quantized::Format::kFp8, quantized::Format::kInt8,
                                              quantized::Format::kInt4, quantized::Format::kMxfp4>;
using StreamingInstances = UnpackingInstances<quantized::Format::kHalves, quantized::Format::kFp8,
                                              quantized::Format::kInt8, quantized::Format::kInt4,
                                              quantized::Format::kMxfp4>;

// Where and how a call runs.
struct Site {
  Scratch scratch;
  gpu::Device device;
  gpu::Stream stream;
  // The direct one is an sm80 kernel as it serves arrays that do not start at a chunk.
  ragged::Kernel requested;

  bool IsAligned() const { return requested != ragged::Kernel::kDirect; }
};

inline constexpr int kMostUnsortedRows = 1024;

// A few rows need no sorting. Row r of the result is then that of the layer's r-th choice.
struct Choices {
  const int32_t* experts = nullptr;  // [m], or null if the rows are sorted.
  uint32_t per_row = 1;              // How many share a row of the operand.
  int32_t* places = nullptr;         // [m]. If given, it is filled as experts/launch.h has it.
};

namespace sm80 {
Status Multiply(const Product& product, const Site& site);
// Only unsorted rows may have a `gate`. It runs its forward pass, and keeps no z.
Status Stream(const Projections& projections, const Gate* gate, const Choices& choices,
              const Site& site);
}  // namespace sm80
namespace sm90 {
// With a `gate`, the product is z or G, and is not stored as such. Only z may be a pair.
Status Multiply(const Projections& projections, const Gate* gate, const Site& site);
// The same, but only for the forward pass of a gate, and then with K-major weights.
Status MultiplyQuantized(const Projections& projections, const Gate* gate, const Site& site);
}  // namespace sm90

#ifdef HALFOPS_HAS_HOPPER
inline bool RunsOnHopper(const Product& product, const Site& site) {
  const Problem& p = product.p;
  if (!ragged::FitsHopper(p, site.device)) return false;
  if (p.epilogue.dtype != p.dtype && !product.IsQuantized()) return false;
  if (site.requested != ragged::Kernel::kFastest) return site.requested == ragged::Kernel::kSm90;
  // Unpacking takes the time of a product with few rows, and the streaming kernel unpacks faster.
  if (product.IsQuantized() && p.m <= int64_t{24} * p.groups.count) return false;
  return (product.gathers_cotangent ? p.k : p.n) > 64;  // Else most of its tile would be empty.
}
#endif

inline Status Multiply(const Product& product, const Site& site) {
#ifdef HALFOPS_HAS_HOPPER
  if (RunsOnHopper(product, site)) {
    return (product.IsQuantized() ? sm90::MultiplyQuantized : sm90::Multiply)({product}, nullptr,
                                                                              site);
  }
#endif
  if (product.IsQuantized()) return sm80::Stream({product}, nullptr, {}, site);
  return sm80::Multiply(product, site);
}

// Either pass of `gate`, after the product that feeds it.
inline Status MultiplyAndGate(const Projections& projections, const Gate& gate, const Site& site) {
  Product product = projections.first;
#ifdef HALFOPS_HAS_HOPPER
  if (RunsOnHopper(product, site)) {
    if (!product.IsQuantized()) return sm90::Multiply(projections, &gate, site);
    if (product.p.kind == Kind::kTransposed && !gate.IsBackward()) {
      return sm90::MultiplyQuantized(projections, &gate, site);
    }
  }
#endif
  HALFOPS_RETURN_IF_ERROR(Multiply(product, site));
  if (projections.second_weights != nullptr) {
    product.p.weights.data = projections.second_weights;
    product.scales = projections.second_scales;
    product.p.epilogue = projections.second_epilogue;
    HALFOPS_RETURN_IF_ERROR(Multiply(product, site));
  }
  return RunGate(gate, product.p.dtype, product.p.m, site.IsAligned(), site.stream);
}

}  // namespace halfops::moe
