// Reads the operands and results of one of moe's custom calls in order, and checks each. After the
// first that is wrong, it goes on with null pointers, and Run reports the error.
#pragma once

#include <optional>
#include <utility>

#include "handler.h"
#include "moe/variants.h"

namespace halfops::moe {

using Integers = ffi::BufferR1<ffi::S32>;
// The format of some matrices, and the shifts of their blocks along the rows and the columns.
using CodingNumbers = ffi::Span<const int32_t>;

// How many of the gate and the up projection one array of z holds.
constexpr int Joined(Arrangement x) {
  return x == Arrangement::kHalves || x == Arrangement::kInterleaved ? 2 : 1;
}

class Call {
 public:
  using Shape = std::initializer_list<int64_t>;

  Call(const int32_t* sizes, int64_t groups, const ffi::RemainingArgs& operands,
       const ffi::RemainingRets& results)
      : operands_(operands), results_(results) {
    groups_ = {sizes, nullptr, Side(groups), Side(groups)};
  }
  Call(const Integers& sizes, const ffi::RemainingArgs& operands, const ffi::RemainingRets& results)
      : Call(sizes.typed_data(), sizes.dimensions()[0], operands, results) {}

  void AllowHalfBiases() { takes_half_biases_ = true; }
  void Require(bool condition) { is_valid_ = is_valid_ && condition; }

  void* Operand(DType dtype, Shape shape) { return Checked(TakeOperand(), dtype, shape); }
  void* Result(DType dtype, Shape shape) {
    const auto result = NextResult();
    ++taken_results_;
    return Checked(result, dtype, shape);
  }

  void* Optional(ffi::DataType type, Shape shape) {
    const auto x = TakeOperand();
    if (x && x->element_count() == 0) return nullptr;
    Require(x && x->element_type() == type && HasShape(*x, shape));
    return is_valid_ && x ? x->untyped_data() : nullptr;
  }

  int OperandSide(int axis) { return Side(NextOperand(), axis); }
  int ResultSide(int axis) { return Side(NextResult(), axis); }
  bool ResultIsFloat32() const {
    const auto result = NextResult();
    return result && result->element_type() == ffi::F32;
  }

  // Without its pointers. The next operand gives the dtype and k, and the next result gives n.
  Problem ProblemOf(Kind kind, int m) {
    const auto rows = NextOperand();
    const std::optional<DType> dtype = rows ? ToDType(rows->element_type()) : std::nullopt;
    Problem p{};
    p.kind = kind;
    p.dtype = p.epilogue.dtype = dtype.value_or(DType::kFloat32);
    p.groups = groups_;
    p.m = m;
    p.k = Side(rows, 1);
    p.n = Side(NextResult(), kind == Kind::kWeightGradient ? 2 : 1);
    Require(p.dtype != DType::kFloat32 && (p.k | p.n) % kUnitColumns == 0);
    return p;
  }

  // Takes the tokens.
  Product Gathering(Kind kind) {
    const int m = OperandSide(0);
    const auto* tokens = static_cast<const int32_t*>(Optional(ffi::S32, {m}));
    return {ProblemOf(kind, m), tokens};
  }

  const void* Matrices(const Problem& p) {
    if (p.kind == Kind::kTransposed) return Operand(p.dtype, {p.groups.count, p.n, p.k});
    return Operand(p.dtype, {p.groups.count, p.k, p.n});
  }

  // Takes the weights and the optional bias. Quantized weights are three operands: their values in
  // any shape, their optional scales, and their optional zero points.
  void TakeWeights(CodingNumbers numbers, Product& x) {
    Require(numbers.size() == 3);
    if (is_valid_ && numbers[0] != static_cast<int>(quantized::Format::kHalves)) {
      TakeQuantized(numbers, x);
    } else {
      x.p.weights.data = Matrices(x.p);
    }
    x.has_half_bias = takes_half_biases_ && ToDType(NextType()) == x.p.dtype;
    const ffi::DataType type = x.has_half_bias ? NextType() : ffi::F32;
    x.p.epilogue.bias = static_cast<const float*>(Optional(type, {x.p.groups.count, x.p.n}));
  }

  // The same for the up projection of a pair.
  void TakeSecondWeights(CodingNumbers numbers, Projections& x) {
    Product second = x.first;
    TakeWeights(numbers, second);
    Require(x.first.p.n <= ragged::kMaxSide / 2 && second.coding == x.first.coding);
    Require((second.p.epilogue.bias == nullptr) == (x.first.p.epilogue.bias == nullptr));
    Require((second.scales.scales == nullptr) == (x.first.scales.scales == nullptr));
    Require((second.scales.zeros == nullptr) == (x.first.scales.zeros == nullptr));
    Require(second.has_half_bias == x.first.has_half_bias);
    x.second_weights = second.p.weights.data;
    x.second_scales = second.scales;
    x.second_epilogue = second.p.epilogue;
  }

  // Takes the tokens, x, the weights, the optional bias, and the result.
  Product GatheredProduct(bool transposed, CodingNumbers coding) {
    Product product = Gathering(transposed ? Kind::kTransposed : Kind::kPlain);
    Problem& p = product.p;
    p.rows.data = Operand(p.dtype, {OperandSide(0), p.k});
    TakeWeights(coding, product);
    p.epilogue.out = Result(p.dtype, {p.m, p.n});
    return product;
  }

  // Without its sizes and pointers.
  Gate GateOf(int32_t arrangement, int32_t activation) {
    Require(arrangement >= 0 && arrangement <= static_cast<int>(Arrangement::kPair));
    Require(activation >= 0 && activation <= static_cast<int>(Activation::kGptOss));
    return {
        static_cast<Arrangement>(arrangement), static_cast<Activation>(activation), 0, {}, nullptr};
  }

  // Calls `launch(site)` if all was well.
  ffi::Error Run(const ffi::AnyBuffer& scratch, int32_t kernel, gpu::Stream stream, auto launch) {
    Require(taken_operands_ == operands_.size() && taken_results_ == results_.size());
    Require(kernel >= 0 && kernel <= static_cast<int>(ragged::Kernel::kSm90));
    if (!is_valid_ || scratch.size_bytes() < Scratch::kCounterBytes) {
      return InvalidArgument("moe",
                             "takes halves in rows of whole 16 bytes, with shapes that agree "
                             "and sides from 1 to 2^30");
    }
    Site site{Scratch::In(scratch.untyped_data(), scratch.size_bytes()),
              {},
              stream,
              is_aligned_ ? static_cast<ragged::Kernel>(kernel) : ragged::Kernel::kDirect};
    const Status status = gpu::CurrentDevice(site.device);
    return ToError("moe", status.ok() ? launch(site) : status);
  }

 private:
  using Buffer = std::optional<ffi::AnyBuffer>;

  void TakeQuantized(CodingNumbers numbers, Product& x) {
    using quantized::Format;
    using quantized::ScaleType;
    using quantized::ZeroType;
    const auto is_shift = [](int shift) {
      return shift >= 0 && shift <= quantized::kWholeSideShift;
    };
    Require(numbers[0] > 0 && numbers[0] <= static_cast<int>(Format::kMxfp4));
    Require(is_shift(numbers[1]) && is_shift(numbers[2]) &&
            numbers[2] >= quantized::kShortestBlockShift);
    if (!is_valid_) return;
    const bool is_k_major = x.p.kind == Kind::kTransposed;
    const int64_t groups = x.p.groups.count;
    const int64_t rows = is_k_major ? x.p.n : x.p.k;
    const int64_t columns = is_k_major ? x.p.k : x.p.n;
    quantized::Coding& coding = x.coding = {static_cast<Format>(numbers[0])};
    coding.row_shift = numbers[1];
    coding.column_shift = numbers[2];
    coding.scale_rows = static_cast<int>(CeilDiv(rows, 1 << coding.row_shift));
    coding.scale_columns = static_cast<int>(CeilDiv(columns, 1 << coding.column_shift));

    const Buffer values = TakeOperand();
    const int64_t row_bits = columns * quantized::BitsOf(coding.format);
    Require(values && row_bits % 128 == 0 && values->size_bytes() % groups == 0 &&
            std::cmp_equal(values->size_bytes() / groups, row_bits / 8 * rows));
    x.p.weights.data = Address(values);

    const Shape shape = {groups, coding.scale_rows, coding.scale_columns};
    ffi::DataType type = NextType();
    if (coding.format == Format::kMxfp4) {
      coding.scale_type = ScaleType::kE8m0;
      x.scales.scales = Optional(type == ffi::U8 ? type : ffi::F8E8M0FNU, shape);
      Require(x.scales.scales != nullptr);
    } else {
      if (type == ffi::BF16) coding.scale_type = ScaleType::kBFloat16;
      if (type == ffi::F16) coding.scale_type = ScaleType::kFloat16;
      x.scales.scales = Optional(coding.scale_type == ScaleType::kFloat32 ? ffi::F32 : type, shape);
    }
    if (x.scales.scales == nullptr) coding.scale_type = ScaleType::kFloat32;
    type = NextType();
    if (type == ffi::S8) coding.zero_type = ZeroType::kInt8;
    if (type == ffi::U8) coding.zero_type = ZeroType::kUint8;
    x.scales.zeros = Optional(coding.zero_type == ZeroType::kInt32 ? ffi::S32 : type, shape);
    Require(x.scales.zeros == nullptr || coding.format == Format::kInt4);
  }

  ffi::DataType NextType() const {
    const Buffer x = NextOperand();
    return x ? x->element_type() : ffi::DataType::INVALID;
  }

  Buffer NextOperand() const {
    const auto x = operands_.get<ffi::AnyBuffer>(taken_operands_);
    return x.has_value() ? Buffer(*x) : std::nullopt;
  }
  Buffer TakeOperand() {
    const Buffer x = NextOperand();
    ++taken_operands_;
    return x;
  }
  Buffer NextResult() const {
    auto x = results_.get<ffi::AnyBuffer>(taken_results_);
    return x.has_value() ? Buffer(**x) : std::nullopt;
  }

  int Side(const Buffer& x, size_t axis) {
    return Side(x && axis < x->dimensions().size() ? x->dimensions()[axis] : 0);
  }
  int Side(int64_t size) {
    Require(size >= 1 && size <= ragged::kMaxSide);
    return is_valid_ ? static_cast<int>(size) : 1;
  }

  void* Checked(const Buffer& x, DType dtype, Shape shape) {
    Require(x && ToDType(x->element_type()) == dtype && HasShape(*x, shape));
    return Address(x);
  }

  void* Address(const Buffer& x) {
    void* data = x ? x->untyped_data() : nullptr;
    is_aligned_ = is_aligned_ && reinterpret_cast<uintptr_t>(data) % sizeof(gpu::Chunk) == 0;
    return is_valid_ ? data : nullptr;
  }

  const ffi::RemainingArgs& operands_;
  const ffi::RemainingRets& results_;
  ragged::Groups groups_{};
  size_t taken_operands_ = 0;
  size_t taken_results_ = 0;
  bool takes_half_biases_ = false;
  bool is_valid_ = true;
  bool is_aligned_ = true;
};

}  // namespace halfops::moe
