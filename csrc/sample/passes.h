// The three ways in which a team reads its row. All but the first skip the spans whose best logit
// is too low to matter.
#pragma once

#include "sample/bins.h"

namespace halfops::sample {

struct Survey {
  Range all;       // Holds the logits above -inf. Its top is INT32_MAX if there is a NaN.
  float own_best;  // Of those that this thread read.
};

template <typename T>
struct Reader {
  Team team;
  Row<T> row;
  int spans;
  int span_length;  // A whole number of steps.

  template <typename Each>
  HALFOPS_DEVICE void ForEachSpan(Each each) const {
    for (int i = WarpIndex() * team.size + team.rank; i < spans; i += Warps() * team.size) each(i);
  }

  template <typename Each>
  HALFOPS_DEVICE void Read(int span, Each each) const {
    int start = span * span_length;
    do {
      each(row.Load(start + Lane() * kPerChunk<T>, gpu::kLanes * kPerChunk<T>));
      start += kStep<T>;
    } while (start < (span + 1) * span_length);
  }

  // Finds each span's best logit. If it `weighs`, it also sums each span's shares of that, which is
  // all that a draw with no filter needs. The order of those sums depends on n alone.
  HALFOPS_DEVICE Survey Look(bool weighs, const Softmax& softmax) const {
    float worst = INFINITY;
    float best = -INFINITY;
    bool has_nan = false;
    ForEachSpan([&](int span) {
      float top = -INFINITY;
      float shares = 0;
      Read(span, [&](const Handful<T>& handful) {
        const float earlier = top;
        handful.ForEach([&](float x) {
          top = fmaxf(top, x);
          has_nan |= x != x;
        });
        if (weighs) {
          const Softmax own = softmax.Below(top);
          float sum = 0;
          handful.ForEach([&](float x) { sum += own.Share(x); });
          shares = fmaf(shares, own.Share(earlier), sum);
        } else {  // An infinity becomes a NaN, which is ignored.
          handful.ForEach([&](float x) { worst = fminf(worst, fmaf(x, 0, x)); });
        }
      });
      best = fmaxf(best, top);
      const float span_top = ValueOf<T>(gpu::LaneMax(CodeOf<T>(top)));
      if (Lane() == 0) team.shared.span_maxima[span] = span_top;
      if (weighs) {
        shares = SumOfLanes<1>(shares * softmax.Below(span_top).Share(top), gpu::kLanes);
        if (Lane() == 0) team.shared.span_shares[span] = shares;
      }
    });
    team.Post({weighs ? CodeOf<T>(-INFINITY) + 1 : CodeOf<T>(worst),
               has_nan ? INT32_MAX : CodeOf<T>(best)});
    team.Sync();
    return {Decide(team.shared.hull, [&] { return team.PostedHull(); }), best};
  }

  // It goes backwards, to start with what the cache still holds.
  HALFOPS_DEVICE void Fill(const Histogram<T>& histogram, float low) const {
    const int last = (spans - 1 - team.rank) / team.size * team.size + team.rank;
    ForEachSpan([&](int i) {
      const int span = last + team.rank - i;
      if (team.shared.span_maxima[span] < low) return;
      Read(span, [&](const Handful<T>& handful) { histogram.Add(handful); });
    });
  }

  // With kWeighs, sums each span's mass above the range. With kLists, lists the logits in the range
  // and posts their hull; without, the range is empty.
  template <bool kLists, bool kWeighs>
  HALFOPS_DEVICE void Sweep(Range range, const Softmax& softmax) const {
    Shared& shared = team.shared;
    const float low = ValueOf<T>(range.low);
    const float high = ValueOf<T>(range.high);
    Range hull = kEmpty;
    if constexpr (kLists) {
      if (gpu::ThreadIndex() == 0) shared.listed = 0;
      gpu::SyncBlock();
    }
    // Members are rare, so they are read again, by one copy of this code.
    const auto list = [&](int index, int span) {
      const int code = CodeOf<T>(FromBits<T>(row.bits[index]));
      hull = Hull(hull, {code, code});
      const uint32_t i = gpu::AtomicAdd(&shared.listed, 1);
      if (i >= kMaxList) return;
      shared.listed_codes[i] = code;
      shared.listed_spans[i] = span;
    };
    ForEachSpan([&](int span) {
      const float top = shared.span_maxima[span];
      uint64_t total = 0;
      int first = span * span_length + Lane() * kPerChunk<T>;
      const auto add = [&](const Handful<T>& handful) {
        if (kWeighs && (!kLists || top > high)) {
          Mass sum;
          handful.ForEach([&](float x) { sum.Add(Mass::Of(softmax.ShareIf(x > high, x))); });
          total += sum.OfLanes().Whole();
        }
        if constexpr (kLists) {
          uint32_t members = 0;
          int place = 0;
          handful.ForEach([&](float x) { members |= uint32_t{x >= low && x <= high} << place++; });
          for (; members != 0; members &= members - 1) {
            const uint32_t i = gpu::TrailingZeros(members);
            list(first + i / kPerChunk<T> * gpu::kLanes * kPerChunk<T> + i % kPerChunk<T>, span);
          }
          first += kStep<T>;
        }
      };
      if (top >= low) Read(span, add);
      if (kWeighs && Lane() == 0) shared.span_masses.Set(span, total);
    });
    if constexpr (kLists) team.Post(hull);
  }
};

}  // namespace halfops::sample
