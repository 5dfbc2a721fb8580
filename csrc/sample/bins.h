// A histogram of logits: its bins, and how a block fills its own copy of them.
#pragma once

#include "sample/row.h"
#include "sample/team.h"

namespace halfops::sample {

// kBins ranges of codes, from the highest down.
template <typename T>
struct Bins {
  Range range;
  float per_depth;  // Unless zero, bins are even in value, and start at the best logit.
  int shift;        // Else they are even in code.

  HALFOPS_DEVICE static Bins ByCode(Range range) {
    return {range, 0, 32 - gpu::LeadingZeros(range.Width() / kBins)};
  }

  // Down to `distance` below it, or a little further. The codes of floats crowd around zero, where
  // logits do not.
  HALFOPS_DEVICE static Bins FromBest(Range range, float distance, const Softmax& softmax) {
    const float low = fmaxf(ValueOf<T>(range.high) - distance, ValueOf<T>(range.low));
    range.low = std::max(CodeOf<T>(low) - 1, range.low);
    const float per_depth = (kBins - 1) * gpu::FastReciprocal(softmax.Depth(ValueOf<T>(range.low)));
    const bool is_usable = range.Width() >= kBins && per_depth >= FLT_MIN && per_depth <= 0x1p100F;
    return is_usable ? Bins{range, per_depth, 0} : ByCode(range);
  }

  HALFOPS_DEVICE bool HoldOneCode() const { return per_depth == 0 && shift == 0; }

  HALFOPS_DEVICE int ByValue(float x, const Softmax& softmax) const {
    return IntegerOf(fmaf(softmax.Depth(x), per_depth, kRounder));
  }
  HALFOPS_DEVICE int ByCodeOf(float x) const {
    return static_cast<int>(Range{CodeOf<T>(x), range.high}.Width() >> shift);
  }

  // A whole warp calls it.
  HALFOPS_DEVICE Range Codes(int bin, const Softmax& softmax) const {
    if (per_depth == 0) {
      const int64_t high = range.high - (int64_t{bin} << shift);
      return {static_cast<int>(std::max<int64_t>(high - (1 << shift) + 1, range.low)),
              static_cast<int>(high)};
    }
    LowestCode own(range);
    LowestCode above(range);
    while (own.width > 0 || above.width > 0) {  // Each hides the other's latency.
      own.Round([&](int code) { return ByValue(ValueOf<T>(code), softmax) <= bin; });
      above.Round([&](int code) { return ByValue(ValueOf<T>(code), softmax) < bin; });
    }
    return {own.low, bin == 0 ? range.high : above.low - 1};
  }
};

// The whole team makes one, adds logits, and finishes it. Each may then read the others' bins.
template <typename T>
class Histogram {
 public:
  HALFOPS_DEVICE Histogram(const Team& team, const Bins<T>& bins, const Softmax& softmax,
                           bool by_mass)
      : team_(team),
        bins_(bins),
        softmax_(softmax),
        by_mass_(by_mass),
        low_(ValueOf<T>(bins.range.low)),
        high_(ValueOf<T>(bins.range.high)) {
    for (int i = gpu::ThreadIndex(); i < kBins; i += gpu::ThreadCount()) team.shared.bins.Set(i, 0);
    gpu::SyncBlock();
  }

  HALFOPS_DEVICE void Add(float x) const {
    if (x < low_ || x > high_) return;
    Sums<kBins>& sums = team_.shared.bins;
    const int bin = bins_.per_depth == 0 ? bins_.ByCodeOf(x) : bins_.ByValue(x, softmax_);
    if (Counts()) {
      gpu::AtomicAdd(&sums.low[bin], 1);
    } else {
      sums.Add(bin, softmax_.MassOf(x));
    }
  }

  // The same, with the choices made once.
  HALFOPS_DEVICE void Add(const Handful<T>& handful) const {
    Sums<kBins>& sums = team_.shared.bins;
    if (bins_.per_depth == 0 && Counts()) {
      handful.ForEach([&](float x) {
        if (x >= low_ && x <= high_) gpu::AtomicAdd(&sums.low[bins_.ByCodeOf(x)], 1);
      });
    } else if (bins_.per_depth == 0) {
      handful.ForEach([&](float x) { Add(x); });
    } else if (Counts()) {
      handful.ForEach([&](float x) {
        if (x >= low_) gpu::AtomicAdd(&sums.low[bins_.ByValue(x, softmax_)], 1);
      });
    } else {
      handful.ForEachChunk([&](const auto& logits) { WeighByValue(logits); });
    }
  }

  HALFOPS_DEVICE void Finish() const {
    Sums<kBins>& sums = team_.shared.bins;
    gpu::SyncBlock();
    // Neighbouring lanes sum a stretch.
    constexpr int kRun = 4;
    constexpr int kRuns = kStretch / kRun;
    for (int run = gpu::ThreadIndex(); run < kBins / kRun; run += gpu::ThreadCount()) {
      uint64_t sum = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int bin = run * kRun + (i + run / kRuns) % kRun;  // Staggered, to use every bank.
        if (by_mass_ && bins_.HoldOneCode() && sums.low[bin] != 0) {
          sums.Set(bin, sums.low[bin] * softmax_.MassOf(ValueOf<T>(bins_.range.high - bin)));
        }
        sum += sums[bin];
      }
#pragma unroll
      for (int distance = 1; distance < kRuns; distance *= 2) sum += gpu::ShuffleXor(sum, distance);
      if (run % kRuns == 0) team_.shared.stretches[run / kRuns] = sum;
    }
    team_.Sync();
  }

 private:
  // Counts suit many ties, since the hardware merges equal increments.
  HALFOPS_DEVICE bool Counts() const { return !by_mass_ || bins_.HoldOneCode(); }

  // A branch would wait for each atomic in turn, so a logit outside adds nothing to some bin.
  HALFOPS_DEVICE void WeighByValue(const float (&logits)[kPerChunk<T>]) const {
    Sums<kBins>& sums = team_.shared.bins;
    int bin[kPerChunk<T>];
    uint64_t mass[kPerChunk<T>];
    uint32_t earlier[kPerChunk<T>];
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      float place = kRounder + static_cast<float>(Lane());
      float exponent = -INFINITY;
      if (logits[i] >= low_) {
        const float depth = softmax_.Depth(logits[i]);
        place = fmaf(depth, bins_.per_depth, kRounder);
        exponent = softmax_.ExponentAt(depth);
      }
      bin[i] = IntegerOf(place);
      mass[i] = WholeMass(gpu::FastExp2(exponent));
    }
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) earlier[i] = sums.AddLow(bin[i], mass[i]);
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) sums.Carry(bin[i], mass[i], earlier[i]);
  }

  const Team& team_;
  Bins<T> bins_;
  Softmax softmax_;
  bool by_mass_;
  float low_, high_;
};

}  // namespace halfops::sample
