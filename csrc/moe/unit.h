// Both passes of gate.h on one unit. This is plain code, which every kernel shares.
#pragma once

#include "device/activation.h"
#include "device/packed.h"
#include "moe/access.h"
#include "moe/gate.h"

namespace halfops::moe {

// A unit of the pre-activation, as it lies in memory.
struct Unit {
  Chunk first, second;
};

// A layer with no gate passes for one whose up projection is all ones.
template <typename T>
HALFOPS_DEVICE Chunk Ones() {
  const uint32_t pair = gpu::RoundPair(T{}, 1.0F, 1.0F);
  return {{pair, pair, pair, pair}};
}

template <typename T, bool kAligned = true>
HALFOPS_DEVICE Unit LoadUnit(const Gate& gate, int64_t row, int column) {
  const int64_t offset = gate.z.Offset(row, column);
  return {LoadHalves<kAligned>(gate.z.chunks[0] + offset),
          gate.HasGate() ? LoadHalves<kAligned>(gate.z.chunks[1] + offset) : Ones<T>()};
}

template <bool kAligned = true>
HALFOPS_DEVICE void StoreUnit(const Gate& gate, const PreActivation& to, int64_t row, int column,
                              const Unit& unit) {
  const int64_t offset = to.Offset(row, column);
  StoreHalves<kAligned>(to.chunks[0] + offset, unit.first);
  if (gate.HasGate()) StoreHalves<kAligned>(to.chunks[1] + offset, unit.second);
}

// Selectors of PermuteBytes, for the low halves of two words and for their high halves.
inline constexpr uint32_t kLowHalves = 0x5410;
inline constexpr uint32_t kHighHalves = 0x7632;

// With the gate in the first chunk, and the up projection in the second.
HALFOPS_DEVICE Unit Separated(const Gate& gate, const Unit& unit) {
  if (gate.arrangement != Arrangement::kInterleaved) return unit;
  Unit result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Chunk& from = i < 2 ? unit.first : unit.second;
    const int word = i % 2 * 2;
    result.first.word[i] = gpu::PermuteBytes(from.word[word], from.word[word + 1], kLowHalves);
    result.second.word[i] = gpu::PermuteBytes(from.word[word], from.word[word + 1], kHighHalves);
  }
  return result;
}

// The inverse of Separated.
HALFOPS_DEVICE Unit Arranged(const Gate& gate, const Unit& unit) {
  if (gate.arrangement != Arrangement::kInterleaved) return unit;
  Unit result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Chunk& to = i < 2 ? result.first : result.second;
    const int word = i % 2 * 2;
    to.word[word] = gpu::PermuteBytes(unit.first.word[i], unit.second.word[i], kLowHalves);
    to.word[word + 1] = gpu::PermuteBytes(unit.first.word[i], unit.second.word[i], kHighHalves);
  }
  return result;
}

template <typename T, bool kAligned, typename OnGate, typename OnUp>
struct UnitPasses {
  static HALFOPS_DEVICE float Activate(float gate, float up) {
    return OnGate::At(gate).value * OnUp::At(up).value;
  }

  static HALFOPS_DEVICE void Forward(const Gate& gate, int64_t row, int column, const Unit& z) {
    const Unit x = Separated(gate, z);
    float activated[kUnitColumns];
#pragma unroll
    for (int i = 0; i < kUnitColumns; ++i) {
      activated[i] = Activate(Unpack<T>(x.first, i), Unpack<T>(x.second, i));
    }
    StoreOut(gate, row, column, activated);
  }

  // `product` is the unit's part of G. Returns its part of the sum of G * A.
  static HALFOPS_DEVICE float Backward(const Gate& gate, int64_t row, int column, const Unit& z,
                                       const Chunk& product, float share) {
    const Unit x = Separated(gate, z);
    Unit dz;
    float weighted[kUnitColumns];
    float sum = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float of_gate[2];
      float of_up[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int i = 2 * word + half;
        const ValueAndSlope f = OnGate::At(Unpack<T>(x.first, i));
        const ValueAndSlope g = OnUp::At(Unpack<T>(x.second, i));
        const float unweighted = Unpack<T>(product, i);
        const float activated = f.value * g.value;
        const float cotangent = share * unweighted;
        of_gate[half] = cotangent * (f.slope * g.value);
        of_up[half] = cotangent * (f.value * g.slope);
        weighted[i] = share * activated;
        sum = fmaf(unweighted, activated, sum);
      }
      dz.first.word[word] = gpu::RoundPair(T{}, of_gate[0], of_gate[1]);
      dz.second.word[word] = gpu::RoundPair(T{}, of_up[0], of_up[1]);
    }
    StoreUnit<kAligned>(gate, gate.dz, row, column, Arranged(gate, dz));
    StoreOut(gate, row, column, weighted);
    return sum;
  }

 private:
  static HALFOPS_DEVICE void StoreOut(const Gate& gate, int64_t row, int column,
                                      const float (&values)[kUnitColumns]) {
    Chunk rounded;
    StorePacked(reinterpret_cast<T*>(&rounded), values);
    StoreHalves<kAligned>(static_cast<T*>(gate.out) + row * gate.hidden + column, rounded);
  }
};

// Calls `function(passes)` with the UnitPasses of an activation.
template <typename T, bool kAligned = true>
HALFOPS_DEVICE void WithPasses(Activation activation, auto function) {
  if (activation == Activation::kSilu) return function(UnitPasses<T, kAligned, Silu, Identity>{});
  if (activation == Activation::kGelu)
    return function(UnitPasses<T, kAligned, TanhGelu, Identity>{});
  function(UnitPasses<T, kAligned, GptOssGate, GptOssUp>{});
}

}  // namespace halfops::moe
