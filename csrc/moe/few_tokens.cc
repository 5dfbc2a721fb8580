// The forward pass of a whole layer on a few tokens, as one custom call of three launches: both
// products on the streaming kernel, which needs no sorted rows, and the sum of each token's rows.
#include "gpu/mma.h"

#if HALFOPS_HAS_MMA
#include "experts/launch.h"
#include "moe/call.h"

namespace halfops::moe {
namespace {

// The operands are the choices, the optional router weights, x, and the weights and optional bias
// of each projection. The results are A, the rows and the places, which are all scratch, and y.
ffi::Error FewTokens(gpu::Stream stream, ffi::BufferR2<ffi::S32> choices,
                     ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> scratch,
                     ffi::RemainingRets results, int32_t kernel, bool transposed, int32_t groups,
                     CodingNumbers up_coding, CodingNumbers down_coding, int32_t arrangement,
                     int32_t activation) {
  const int64_t tokens = choices.dimensions()[0];
  const int64_t per_token = choices.dimensions()[1];
  if (tokens * per_token < 1 || tokens * per_token > kMostUnsortedRows) {
    return InvalidArgument("moe", "got too many choices for its kernel for few tokens, or none");
  }
  const auto m = static_cast<int>(tokens * per_token);
  Call call(nullptr, groups, operands, results);
  call.AllowHalfBiases();  // Casting them would take as long as a small kernel.
  auto* weights = static_cast<float*>(call.Optional(ffi::F32, {tokens, per_token}));
  Gate gate = call.GateOf(arrangement, activation);
  Projections up{{call.ProblemOf(transposed ? Kind::kTransposed : Kind::kPlain, m)}};
  Problem& p = up.first.p;
  gate.hidden = p.n;
  gate.out = call.Result(p.dtype, {m, gate.hidden});
  Product down{p};
  std::swap(down.p.k, down.p.n);
  down.p.rows.data = gate.out;
  down.p.epilogue.out = call.Result(p.dtype, {m, p.k});
  call.Require(p.n <= ragged::kMaxSide / 2);
  p.n = std::min(p.n, ragged::kMaxSide / 2) * Joined(gate.arrangement);
  p.rows.data = call.Operand(p.dtype, {tokens, p.k});
  call.TakeWeights(up_coding, up.first);
  if (gate.arrangement == Arrangement::kPair) call.TakeSecondWeights(up_coding, up);
  call.TakeWeights(down_coding, down);
  call.Require(transposed || !up.first.IsQuantized());  // Such slabs could not be split.
  // The places are int32, in a buffer of float32.
  auto* places = static_cast<int32_t*>(call.Result(DType::kFloat32, {m}));
  void* y = call.Result(p.dtype, {tokens, p.k});
  return call.Run(*scratch, kernel, stream, [&](const Site& site) {
    const int32_t* chosen = choices.typed_data();
    HALFOPS_RETURN_IF_ERROR(
        sm80::Stream(up, &gate, {chosen, static_cast<uint32_t>(per_token), places}, site));
    HALFOPS_RETURN_IF_ERROR(sm80::Stream({down}, nullptr, {chosen}, site));
    const experts::Moving sum{y,
                              down.p.epilogue.out,
                              weights,
                              places,
                              1,
                              static_cast<int>(tokens),
                              static_cast<int>(per_token),
                              p.k};
    return experts::Run(experts::Move::kToTokens, p.dtype, sum, stream);
  });
}

HALFOPS_CUSTOM_CALL(jax_halfops_moe_few_tokens_v1, FewTokens,
                    ffi::Ffi::Bind()
                        .Ctx<ffi::PlatformStream<gpu::Stream>>()
                        .Arg<ffi::BufferR2<ffi::S32>>()
                        .RemainingArgs()
                        .Ret<ffi::AnyBuffer>()
                        .RemainingRets()
                        .Attr<int32_t>("kernel")
                        .Attr<bool>("transposed")
                        .Attr<int32_t>("groups")
                        .Attr<CodingNumbers>("up_coding")
                        .Attr<CodingNumbers>("down_coding")
                        .Attr<int32_t>("arrangement")
                        .Attr<int32_t>("activation"));

}  // namespace
}  // namespace halfops::moe
#endif
