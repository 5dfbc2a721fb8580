// Finds a cut-off without sorting: the highest code at which the logits from the best down reach a
// count, or a share of the mass. A histogram narrows the range that holds it, until that is one
// code or has few enough logits to list. Most rows need one histogram.
#pragma once

#include <utility>

#include "sample/passes.h"

namespace halfops::sample {

// By count, the first bins cover logits this far below the best, so that a mask of -1e9 does not
// push all the rest into one.
inline constexpr float kCountedDistance = 64;

// With `kWeighs`, making a list also leaves each span's mass above it, for the draw.
template <typename T, bool kWeighs>
class Search {
 public:
  HALFOPS_DEVICE Search(const Reader<T>& reader, const Softmax& softmax, const Survey& survey)
      : reader_(reader), softmax_(softmax), best_(survey.all.high), own_best_(survey.own_best) {}

  // Whether the blocks' lists hold the logits from this code up, but for those in the masses.
  HALFOPS_DEVICE bool HasListed(int code) const {
    return code >= listed_.low && code <= listed_.high;
  }

  // Among the logits from `floor` up: by `count` if that is positive, else by `share`.
  HALFOPS_DEVICE int Cutoff(int floor, int count, float share) {
    by_mass_ = count <= 0;
    share_ = share;
    need_ = by_mass_ ? 0 : count;
    Range range{floor, best_};
    // The k-th of the threads' best logits is a floor, which for a small k leaves few to list.
    const int threads = gpu::ThreadCount() * reader_.team.size;
    bool peeks = !by_mass_ && count <= threads / 2 && count <= kMaxList / 2;
    while (!HasListed(range.low) || !HasListed(range.high)) {
      if (range.Width() == 0) return range.low;
      if (reader_.row.n > kMaxList && !Narrow(range, count, std::exchange(peeks, false))) continue;
      range = List(range);
    }
    return Select(range);
  }

 private:
  HALFOPS_DEVICE uint64_t NeedOf(uint64_t total) const {
    const double wanted = ceil(static_cast<double>(total) * share_);
    return std::min(std::max<uint64_t>(static_cast<uint64_t>(wanted), 1), total);
  }

  // By one histogram. Returns whether a list is worth trying.
  HALFOPS_DEVICE bool Narrow(Range& range, int count, bool peeks) {
    // Even bins could fail to divide what is left of a range, so they serve once.
    const bool is_first = peeks || need_ == 0 || (!by_mass_ && !has_counted_);
    has_counted_ = !peeks;
    const float distance = by_mass_ ? softmax_.Reach() : kCountedDistance;
    const Bins<T> bins =
        is_first ? Bins<T>::FromBest(range, distance, softmax_) : Bins<T>::ByCode(range);
    const Bin bin = FindBin(bins, peeks);
    const Crossing& crossing = bin.crossing;
    if (peeks) {
      if (crossing.index >= 0) range.low = bin.codes.low;
      return crossing.index >= 0 && crossing.before + crossing.weight <= kMaxList / 2;
    }
    need_ = bin.need - crossing.before;
    if (crossing.index < 0) {
      range.high = std::max(bins.range.low - 1, range.low);
      return false;
    }
    range = bin.codes;
    // A list from the best down also serves the search by mass that may follow.
    if (!by_mass_ && count - need_ + crossing.weight <= kMaxList) {
      range.high = best_;
      need_ = count;
    }
    return range.Width() > 0;
  }

  // Where the team's bins reach the need, which the first ones by mass also set.
  HALFOPS_DEVICE Bin FindBin(const Bins<T>& bins, bool peeks) {
    const Team& team = reader_.team;
    listed_ = kEmpty;  // The bins overwrite the candidates.
    if (std::exchange(has_shared_, true)) team.Sync();
    const Histogram<T> histogram(team, bins, softmax_, by_mass_);
    if (peeks) {
      histogram.Add(own_best_);
    } else {
      reader_.Fill(histogram, ValueOf<T>(bins.range.low));
    }
    histogram.Finish();
    const auto over_team = [&](auto get) {
      uint64_t sum = 0;
#pragma unroll 8
      for (int block = 0; block < team.size; ++block) sum += get(team.Of(block));
      return sum;
    };
    return Decide(team.shared.bin, [&] {
      uint64_t need = need_;
      const Crossing stretch = Cross(
          kBins / kStretch,
          [&](int i) { return over_team([&](auto& x) { return x.stretches[i]; }); },
          [&](uint64_t total) {
            if (need == 0) need = NeedOf(total);
            return need - 1;
          });
      if (stretch.index < 0) return Bin{stretch, kEmpty, need};
      const int first = stretch.index * kStretch;
      const Crossing within = Cross(
          kStretch, [&](int i) { return over_team([&](auto& x) { return x.bins[first + i]; }); },
          [&](uint64_t /*total*/) { return need - 1 - stretch.before; });
      const int index = first + within.index;
      return Bin{{stretch.before + within.before, within.weight, index},
                 bins.Codes(index, softmax_),
                 need};
    });
  }

  // Makes the logits in the range the candidates, if they fit. Returns what is left of the range.
  HALFOPS_DEVICE Range List(Range range) {
    const Team& team = reader_.team;
    reader_.template Sweep<true, kWeighs>(range, softmax_);
    team.Sync();
    // The last warps fetch a block's list each, while the first finds the hull.
    const uint32_t own = Lane() < team.size ? team.Of(Lane()).listed : 0;
    length_ = static_cast<int>(gpu::LaneSum(own));
    if (length_ <= kMaxList) {
      Candidates& candidates = team.shared.candidates;
      for (int block = Warps() - 1 - WarpIndex(); block < team.size; block += Warps()) {
        const uint32_t count = gpu::Shuffle(own, block);
        const uint32_t first = gpu::LaneSum(Lane() < block ? own : 0);
        for (uint32_t i = Lane(); i < count; i += gpu::kLanes) {
          const int code = team.Of(block).listed_codes[i];
          candidates.codes[first + i] = code;
          candidates.masses[first + i] = Mass::Of(softmax_.Share(ValueOf<T>(code)));
        }
      }
      listed_ = range;
    }
    return Decide(team.shared.hull, [&] { return team.PostedHull(); });
  }

  // The candidates above a code.
  struct Split {
    uint64_t weight;
    Range gap;  // From the highest of the rest to the lowest of these.
  };

  HALFOPS_DEVICE Split SplitAt(int code) const {
    const Candidates& candidates = reader_.team.shared.candidates;
    Mass sum;
    Range nearest = kEmpty;
#pragma unroll 2
    for (int i = Lane(); i < length_; i += gpu::kLanes) {
      const int other = candidates.codes[i];
      const Mass weight = by_mass_ ? candidates.masses[i] : Mass{0, 1};
      sum.Add(other > code ? weight : Mass{});
      nearest = Hull(nearest, other > code ? Range{other, INT32_MIN} : Range{INT32_MAX, other});
    }
    nearest = HullOfLanes(nearest);
    return {sum.OfLanes().Whole(), {nearest.high, nearest.low}};
  }

  // In each round, every warp splits the candidates at a code of its own, which bounds the answer.
  HALFOPS_DEVICE int Select(Range range) const {
    Range* bounds = reader_.team.shared.warp_bounds;
    const uint64_t need = need_ == 0 ? NeedOf(SplitAt(range.low - 1).weight) : need_;
    const int warp = WarpIndex();
    const int shift = 32 - gpu::LeadingZeros(2 * Warps() - 1);
    while (range.low < range.high) {
      const uint32_t offset = uint64_t{range.Width()} * (2 * warp + 1) >> shift;
      const Split split = SplitAt(static_cast<int>(range.low + offset));
      range = split.weight >= need ? Range{split.gap.high, range.high}
                                   : Range{range.low, split.gap.low};
      if (Lane() == 0) bounds[warp] = range;
      gpu::SyncBlock();
      if (Lane() < Warps()) range = bounds[Lane()];
      range = {gpu::LaneMax(range.low), ~gpu::LaneMax(~range.high)};
      gpu::SyncBlock();
    }
    return range.low;
  }

  const Reader<T>& reader_;
  Softmax softmax_;
  int best_;
  float own_best_;
  Range listed_ = kEmpty;  // The range of the last sweep, if it left a whole list.
  int length_ = 0;
  bool has_shared_ = false;  // Bins or a list, which the other blocks may still be reading.
  bool has_counted_ = false;
  bool by_mass_ = false;
  float share_ = 1;
  uint64_t need_ = 0;  // The weight still to find within the range, or 0 until it is known.
};

}  // namespace halfops::sample
