// The streaming kernel's main loop for K-major quantized weights, which is how checkpoints decode.
// A warp is slow to issue whatever a branch cuts off, so each stage is one straight run of code.
//
// A stage is four chunks of each stored row. Lane 4 g + t copies chunk t of its rows g, g + 8,
// g + 16 and g + 24, and later unpacks those same chunks. A chunk lies within one block, so the
// lane also loads its own four scales. A sum's terms may come in any order, so the lane simply
// takes the values of the other operand that face its chunk, a *piece* of eight at a time:
//
//     k             0               32              64              96             128
//     weights       |     t = 0     |     t = 1     |     t = 2     |     t = 3     |   in 4 bits
//     their pieces  | 0 | 1 | 2 | 3 | 0 | 1 | 2 | 3 | 0 | 1 | 2 | 3 | 0 | 1 | 2 | 3 |
#pragma once

#include "moe/sm80/streaming_copiers.h"
#include "quantized/lane_scales.h"
#include "ragged/long_sum.h"

namespace halfops::moe::sm80::streaming {

template <typename T, Format kFormat>
class ChunkLoop {
  static constexpr int kBits = quantized::BitsOf(kFormat);
  using Stage = ChunkStage<kBits>;
  // With more, the first stage of a block waits longer behind the later ones of others.
  static constexpr int kStages = kBits == 4 ? 2 : 3;

 public:
  static constexpr int kStageK = Stage::kK;
  using Storage = Stage[kStages];

  static HALFOPS_DEVICE void Run(const Arguments& a, const Pass& pass, int /*warp*/,
                                 Storage& stages, Accumulators& accumulators) {
    ChunkLoop loop(a, pass, stages);
    ragged::LongSum<2 * kEights> totals;
    int runs = 0;
    // Whatever happens only now and then stays out here, so that the inner loops have no branch.
#pragma unroll 1
    while (loop.done_ < a.split_k) {
      if (loop.done_ == (runs + 1) * ragged::kLongestMmaRun)
        totals.EndRun(runs++ == 0, accumulators);
      int end = std::min(a.split_k, (runs + 1) * ragged::kLongestMmaRun);
      if constexpr (!kRenewsScales)
        end = loop.scales_.MoveTo(loop.k_begin_ + loop.done_, loop.k_begin_ + end) - loop.k_begin_;
      loop.RunTo(end, a.is_aligned, pass.count, accumulators);
    }
    gpu::AwaitCopies();  // Those past the end write zeros.
    if (runs > 0) totals.Finish(accumulators);
  }

 private:
  static constexpr bool kRenewsScales = kFormat == Format::kMxfp4;  // At every stage.

  HALFOPS_DEVICE ChunkLoop(const Arguments& a, const Pass& pass, Storage& stages)
      : stages_(stages),
        k_begin_(pass.split * a.split_k),
        length_(std::min(a.product.p.k - OwnK(), a.split_k)),
        weights_(a, pass, OwnK()),
        rows_(a, pass),
        scales_(a.product.coding, pass.group,
                {a.columns.ScalesOfHalf(pass.left, 0, kHalfColumns, 0),
                 a.columns.ScalesOfHalf(pass.left, 1, kHalfColumns, 0)},
                k_begin_),
        own_rows_(Stage::RowOffset(pass.split * a.RowsAtOnce() + Lane() / 4,
                                   Lane() % 4 * Stage::kPieces)) {
#pragma unroll 1
    for (; done_ < 0; done_ += kStageK) a.is_aligned ? Refill<true>() : Refill<false>();
  }

  HALFOPS_DEVICE int OwnK() const { return k_begin_ + Lane() % 4 * Stage::kCodes; }

  // A lane's weights go to registers at once, which frees their place. So they are copied one
  // stage further ahead than the rows.
  template <bool kAligned>
  HALFOPS_DEVICE void Refill() {
    const int ahead = done_ + (kStages - 1) * kStageK;
    rows_.template Start<kAligned>(stages_[previous_], ahead);
    gpu::CommitCopies();
    weights_.template Start<kAligned>(stages_[current_], ahead + kStageK, length_);
    gpu::CommitCopies();
    previous_ = current_;
    current_ = current_ == kStages - 1 ? 0 : current_ + 1;
  }

  // With the fewest eights that cover `count` rows. Only the last copy serves misaligned arrays.
  template <int kUsed = 1>
  HALFOPS_DEVICE void RunTo(int end, bool is_aligned, int count, Accumulators& accumulators) {
    if constexpr (kUsed < kEights) {
      if (count > 8 * kUsed || !is_aligned)
        return RunTo<kUsed + 1>(end, is_aligned, count, accumulators);
    }
#pragma unroll 1
    do {
      const Stage& stage = stages_[current_];
      quantized::Factors factors[4];
      if constexpr (kRenewsScales) scales_.Renew();
      scales_.At(OwnK() + done_, done_ < length_, factors);
      gpu::AwaitCommitted<2 * kStages - 3>();
      gpu::SyncBlock();
      Chunk codes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[i] = stage.weights[i][gpu::ThreadIndex()];
      kUsed < kEights || is_aligned ? Refill<true>() : Refill<false>();
      Multiply<kUsed>(codes, factors, stage, own_rows_, accumulators);
      done_ += kStageK;
    } while (done_ < end);
  }

  // The four pairs of a piece of weights.
  static HALFOPS_DEVICE Chunk Unpack(const Chunk& codes, int piece,
                                     const quantized::Factors& factors) {
    if constexpr (kBits == 4) {
      return quantized::DequantizeWord<T, kFormat>(codes.word[piece], factors);
    } else {
      Chunk pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t word = codes.word[2 * piece + i / 2];
        const uint32_t two = kFormat == Format::kFp8
                                 ? gpu::HalfOfWord(word, i % 2)
                                 : gpu::PermuteBytes(word, 0, 0x100 + i % 2 * 0x202);
        pairs.word[i] = quantized::Dequantize<T, kFormat>(two, factors);
      }
      return pairs;
    }
  }

  // A piece of a row, paired like the weights.
  static HALFOPS_DEVICE Chunk Paired(const Chunk& x) {
    Chunk pairs = x;
#pragma unroll
    for (int i = 0; i < 4 && kBits == 4; ++i) {
      pairs.word[i] =
          gpu::PermuteBytes(x.word[i / 2], x.word[2 + i / 2], i % 2 == 0 ? 0x5410 : 0x7632);
    }
    return pairs;
  }

  template <int kUsed>
  static HALFOPS_DEVICE void Multiply(const Chunk (&codes)[4],
                                      const quantized::Factors (&factors)[4], const Stage& stage,
                                      uint32_t own, Accumulators& accumulators) {
#pragma unroll
    for (int piece = 0; piece < Stage::kPieces; ++piece) {
      Chunk pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = Unpack(codes[i], piece, factors[i]);
#pragma unroll
      for (int eight = 0; eight < kUsed; ++eight) {
        // The last copy may have more eights than a split has slots, so there they wrap around.
        const uint32_t down = 8 * eight * sizeof(stage.rows[0]);
        const uint32_t first = own ^ piece * kChunkBytes;
        const char* from = reinterpret_cast<const char*>(stage.rows) +
                           (kUsed == kEights ? first ^ down : first + down);
        const Chunk x = Paired(*reinterpret_cast<const Chunk*>(from));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int word = j / 2 * 2;
          const Chunk& top = pairs[j % 2 * 2];
          const Chunk& bottom = pairs[j % 2 * 2 + 1];
          gpu::MultiplyAdd(
              T{}, {{top.word[word], bottom.word[word], top.word[word + 1], bottom.word[word + 1]}},
              x.word[word], x.word[word + 1], accumulators[2 * eight + j % 2]);
        }
      }
    }
  }

  Storage& stages_;
  int k_begin_;  // Of this warp's split.
  int length_;   // How many of its values of k lie from this lane's first chunk on.
  WeightCopier<kBits> weights_;
  RowCopier<kBits> rows_;
  quantized::LaneScales<T, kFormat> scales_;
  uint32_t own_rows_;
  int done_ = -kStages * kStageK;
  int current_ = 0;
  int previous_ = kStages - 1;
};

}  // namespace halfops::moe::sm80::streaming
