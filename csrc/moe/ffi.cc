// The custom calls of moe. Each takes the groups' sizes first, gives its scratch first, and has the
// attribute `kernel`, which is numbered as ragged::Kernel. An optional operand is left out by
// passing an empty array. m is the number of rows, and `tokens` gives each of them its row in `x`.
// `coding` describes the weights, and call.h says which operands they then are.
#include "gpu/mma.h"

#if HALFOPS_HAS_MMA
#include "moe/call.h"
#include "moe/sum_rows.h"

namespace halfops::moe {
namespace {

// out[m, n] = x[tokens] weights + bias
ffi::Error GatheredProduct(gpu::Stream stream, Integers sizes, ffi::RemainingArgs operands,
                           ffi::Result<ffi::AnyBuffer> scratch, ffi::RemainingRets results,
                           int32_t kernel, bool transposed, CodingNumbers coding) {
  Call call(sizes, operands, results);
  const Product product = call.GatheredProduct(transposed, coding);
  return call.Run(*scratch, kernel, stream,
                  [&](const Site& site) { return Multiply(product, site); });
}

// The same, and after it the forward pass of the gate. The operands of a pair go on with its second
// weights and bias. The results are z, in two arrays for a pair, and then A.
ffi::Error Activate(gpu::Stream stream, Integers sizes, ffi::RemainingArgs operands,
                    ffi::Result<ffi::AnyBuffer> scratch, ffi::RemainingRets results, int32_t kernel,
                    bool transposed, CodingNumbers coding, int32_t arrangement, int32_t activation,
                    bool keeps_z) {
  Call call(sizes, operands, results);
  Projections projections{call.GatheredProduct(transposed, coding)};
  const Problem& p = projections.first.p;
  Gate gate = call.GateOf(arrangement, activation);
  if (gate.arrangement == Arrangement::kPair) {
    call.TakeSecondWeights(coding, projections);
    projections.second_epilogue.out = call.Result(p.dtype, {p.m, p.n});
  }
  gate.hidden = p.n / Joined(gate.arrangement);
  call.Require(p.n % (kUnitColumns * Joined(gate.arrangement)) == 0);
  gate.z = PreActivation::Of(gate.arrangement, gate.hidden, p.epilogue.out,
                             projections.second_epilogue.out);
  gate.out = call.Result(p.dtype, {p.m, gate.hidden});
  gate.keeps_z = keeps_z;
  return call.Run(*scratch, kernel, stream,
                  [&](const Site& site) { return MultiplyAndGate(projections, gate, site); });
}

// G as a gathered product, and after it the backward pass of the gate. The further operands are the
// optional shares, and z. The results are s * A, the parts of the gradient of s, and that of z.
ffi::Error ActivateBackward(gpu::Stream stream, Integers sizes, ffi::RemainingArgs operands,
                            ffi::Result<ffi::AnyBuffer> scratch, ffi::RemainingRets results,
                            int32_t kernel, bool transposed, CodingNumbers coding,
                            int32_t arrangement, int32_t activation) {
  Call call(sizes, operands, results);
  const Product product = call.GatheredProduct(transposed, coding);
  const Problem& p = product.p;
  Gate gate = call.GateOf(arrangement, activation);
  gate.hidden = p.n;
  gate.out = p.epilogue.out;
  gate.shares = static_cast<const float*>(call.Optional(ffi::F32, {p.m}));
  gate.parts = static_cast<float*>(call.Result(DType::kFloat32, {p.m, gate.CountParts()}));
  void* z[2] = {};
  void* dz[2] = {};
  const int64_t width = int64_t{p.n} * Joined(gate.arrangement);
  call.Require(width <= ragged::kMaxSide);
  for (int i = 0; i < (gate.arrangement == Arrangement::kPair ? 2 : 1); ++i) {
    z[i] = call.Operand(p.dtype, {p.m, width});
    dz[i] = call.Result(p.dtype, {p.m, width});
  }
  return call.Run(*scratch, kernel, stream, [&](const Site& site) {
    gate.z = PreActivation::Of(gate.arrangement, gate.hidden, z[0], z[1]);
    gate.dz = PreActivation::Of(gate.arrangement, gate.hidden, dz[0], dz[1]);
    return MultiplyAndGate({product}, gate, site);
  });
}

// out[m, n] = rows weights + second_rows second_weights, with the operands in that order.
ffi::Error SumOfProducts(gpu::Stream stream, Integers sizes, ffi::RemainingArgs operands,
                         ffi::Result<ffi::AnyBuffer> scratch, ffi::RemainingRets results,
                         int32_t kernel, bool transposed) {
  Call call(sizes, operands, results);
  Product product{
      call.ProblemOf(transposed ? Kind::kTransposed : Kind::kPlain, call.OperandSide(0))};
  Problem& p = product.p;
  p.rows.data = call.Operand(p.dtype, {p.m, p.k});
  p.weights.data = call.Matrices(p);
  product.second_rows = call.Operand(p.dtype, {p.m, p.k});
  product.second_weights = call.Matrices(p);
  p.epilogue.out = call.Result(p.dtype, {p.m, p.n});
  return call.Run(*scratch, kernel, stream,
                  [&](const Site& site) { return Multiply(product, site); });
}

// out[g, k, n] = rows' cotangent, of which one is gathered. The operands are the tokens and those
// two, and the result has their dtype or float32.
ffi::Error WeightGradient(gpu::Stream stream, Integers sizes, ffi::RemainingArgs operands,
                          ffi::Result<ffi::AnyBuffer> scratch, ffi::RemainingRets results,
                          int32_t kernel, bool gathers_cotangent) {
  Call call(sizes, operands, results);
  Product product = call.Gathering(Kind::kWeightGradient);
  Problem& p = product.p;
  product.gathers_cotangent = gathers_cotangent;
  p.rows.data = call.Operand(p.dtype, {gathers_cotangent ? p.m : call.OperandSide(0), p.k});
  p.cotangent.data = call.Operand(p.dtype, {gathers_cotangent ? call.OperandSide(0) : p.m, p.n});
  if (call.ResultIsFloat32()) p.epilogue.dtype = DType::kFloat32;
  p.epilogue.out = call.Result(p.epilogue.dtype, {p.groups.count, p.k, p.n});
  return call.Run(*scratch, kernel, stream,
                  [&](const Site& site) { return Multiply(product, site); });
}

// The gradient of a bias, in parts: out[g, parts, k]. The operands are the tokens, the optional
// shares, and the rows or what they are gathered from.
ffi::Error BiasGradient(gpu::Stream stream, Integers sizes, ffi::RemainingArgs operands,
                        ffi::Result<ffi::AnyBuffer> scratch, ffi::RemainingRets results,
                        int32_t kernel, bool gathers) {
  Call call(sizes, operands, results);
  const int m = call.OperandSide(0);
  const auto* tokens = static_cast<const int32_t*>(call.Optional(ffi::S32, {m}));
  const auto* shares = static_cast<const float*>(call.Optional(ffi::F32, {m}));
  Product product{call.ProblemOf(Kind::kWeightGradient, m), gathers ? tokens : nullptr};
  Problem& p = product.p;
  p.rows.data = call.Operand(p.dtype, {gathers ? call.OperandSide(0) : m, p.k});
  const int parts = call.ResultSide(1);
  p.epilogue.out = call.Result(DType::kFloat32, {p.groups.count, parts, p.k});
  return call.Run(*scratch, kernel, stream,
                  [&](const Site& site) { return SumRows(product, shares, parts, site); });
}

// What ragged_dot does with quantized weights. The operands are the consecutive numbers of the
// groups that take part, the rows, the weights and the optional bias. The result has the rows'
// dtype or float32.
ffi::Error QuantizedProduct(gpu::Stream stream, Integers sizes, ffi::RemainingArgs operands,
                            ffi::Result<ffi::AnyBuffer> scratch, ffi::RemainingRets results,
                            int32_t kernel, bool transposed, CodingNumbers coding) {
  Call call(sizes, operands, results);
  const int count = call.OperandSide(0);
  const auto* offset = static_cast<const int32_t*>(call.Optional(ffi::S32, {count}));
  Product product{
      call.ProblemOf(transposed ? Kind::kTransposed : Kind::kPlain, call.OperandSide(0))};
  Problem& p = product.p;
  call.Require(count <= p.groups.listed);
  p.groups.count = count;
  if (count < p.groups.listed) p.groups.offset = offset;
  p.rows.data = call.Operand(p.dtype, {p.m, p.k});
  call.TakeWeights(coding, product);
  if (call.ResultIsFloat32()) p.epilogue.dtype = DType::kFloat32;
  p.epilogue.out = call.Result(p.epilogue.dtype, {p.m, p.n});
  return call.Run(*scratch, kernel, stream,
                  [&](const Site& site) { return Multiply(product, site); });
}

auto Bind() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<gpu::Stream>>()
      .Arg<Integers>()
      .RemainingArgs()
      .Ret<ffi::AnyBuffer>()
      .RemainingRets()
      .Attr<int32_t>("kernel");
}

auto BindProduct() { return Bind().Attr<bool>("transposed").Attr<CodingNumbers>("coding"); }

auto BindGate() { return BindProduct().Attr<int32_t>("arrangement").Attr<int32_t>("activation"); }

HALFOPS_CUSTOM_CALL(jax_halfops_moe_product_v1, GatheredProduct, BindProduct());
HALFOPS_CUSTOM_CALL(jax_halfops_quantized_product_v1, QuantizedProduct, BindProduct());
HALFOPS_CUSTOM_CALL(jax_halfops_moe_activate_v1, Activate, BindGate().Attr<bool>("keeps_z"));
HALFOPS_CUSTOM_CALL(jax_halfops_moe_activate_backward_v1, ActivateBackward, BindGate());
HALFOPS_CUSTOM_CALL(jax_halfops_moe_sum_of_products_v1, SumOfProducts,
                    Bind().Attr<bool>("transposed"));
HALFOPS_CUSTOM_CALL(jax_halfops_moe_bias_gradient_v1, BiasGradient, Bind().Attr<bool>("gathers"));
HALFOPS_CUSTOM_CALL(jax_halfops_moe_weight_gradient_v1, WeightGradient,
                    Bind().Attr<bool>("gathers_cotangent"));

}  // namespace
}  // namespace halfops::moe
#endif
