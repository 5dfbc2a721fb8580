// An expert layer's products on wgmma: a persistent, warp-specialised kernel. In each block, one
// producer warpgroup fills a pipeline (loader.h), and two consumer warpgroups multiply (mainloop.h)
// and then run the gate (gate_epilogue.h) or store (store.h). pipeline.h shows how they share a
// tile.
#include <utility>

#include "moe/sm90/gate_epilogue.h"
#include "moe/sm90/loader.h"
#include "moe/sm90/mainloop.h"
#include "moe/sm90/store.h"
#include "ragged/long_sum.h"

namespace halfops::moe::sm90 {
namespace {

constexpr int kConsumerRegisters = 216;  // With more, the producers would spill.

struct Storage {
  SharedStorage pipeline;
  Relay<ragged::sm90::kStages> relay;
};
constexpr int kSharedBytes = sizeof(Storage) + gpu::kBoxAlignment;
static_assert(kSharedBytes <= gpu::kHopperSharedBytes);

template <typename T, Kind kKind>
HALFOPS_DEVICE void Finish(const Arguments& a, const Tile& own, Staging& staging,
                           const Accumulators& accumulators) {
  constexpr bool kIsGradient = kKind == Kind::kWeightGradient;
  if constexpr (!kIsGradient) {
    if (a.has_gate) {
      GateEpilogue<T> epilogue(a.gate, own, staging, accumulators);
      return WithPasses<T>(a.gate.activation, [&]<typename Passes>(Passes /*tag*/) {
        a.gate.IsBackward() ? epilogue.template Backward<Passes>()
                            : epilogue.template Forward<Passes>();
      });
    }
  }
  const ragged::TileEpilogue epilogue(a.product.p, kKind, a.schedule, own);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int left = (2 * staging.consumer + half) * kBoxWidth;
    if (kIsGradient && a.product.gathers_cotangent) {
      StoreSwapped<T>(a, own, left, staging, accumulators[half]);
    } else {
      Store<T>(a.out, epilogue, left, staging, accumulators[half]);
    }
  }
}

template <typename T, Kind kKind>
HALFOPS_DEVICE void Consume(const Arguments& a, SharedStorage& shared, int consumer) {
  constexpr bool kIsGradient = kKind == Kind::kWeightGradient;
  PipelineState stage;
  Staging staging{shared.out[consumer], consumer};
  ragged::LongSum<kBlockRows / 8> totals[2];
  for (PipelineState queue;; ++queue.count) {
    const auto [tile, term_steps] = ragged::sm90::TakeTile(shared, queue, stage);
    if (tile.rows == 0) break;
    const Tile own = OwnPart<kKind>(tile);
    if constexpr (!kIsGradient) PrefetchBiases(a.columns, own, consumer);

    Accumulators accumulators = {};
    constexpr int kRunSteps = ragged::kLongestWgmmaRun / kStageK;
    const int steps = term_steps * (kIsGradient ? 1 : a.CountTerms());
    for (int step = 0;; step += kRunSteps) {
      const int run = std::min(steps - step, int{kRunSteps});
      Mainloop<T, kKind>(shared, consumer, own.rows, run, step > 0, stage, accumulators);
      if (step + run == steps) break;
      totals[0].EndRun(step == 0, accumulators[0]);
      totals[1].EndRun(step == 0, accumulators[1]);
    }
    if (steps > kRunSteps) {
      totals[0].Finish(accumulators[0]);
      totals[1].Finish(accumulators[1]);
    }
    if constexpr (!kIsGradient) AddBiases(a.columns, own, consumer, accumulators);
    Finish<T, kKind>(a, own, staging, accumulators);
  }
  gpu::TmaStoreWait();
}

template <typename T, Kind kKind>
__cluster_dims__(kClusterBlocks, 1, 1)
    HALFOPS_KERNEL(kThreads, 1) void GatheringWgmmaKernel(const __grid_constant__ Arguments a) {
  SharedStorage& shared = ragged::sm90::InitializeStorage(kArrivalsAtFull);
  auto& relay = gpu::AlignedSharedMemory<Storage>().relay;
  relay.Initialize();
  gpu::SyncCluster();
  if (const int warp = WarpIndex(); IsConsumer(warp)) {
    gpu::AcquireRegisters<kConsumerRegisters>();
    if constexpr (kKind != Kind::kWeightGradient) {
      ZeroUnusedRows(a.product.p, a.has_gate ? &a.gate : nullptr,
                     a.schedule.workers * kClusterBlocks);
    }
    Consume<T, kKind>(a, shared, warp / kWarpgroupWarps);
  } else if (IsProducer(warp)) {
    gpu::ReleaseRegisters<kProducerRegisters<kConsumerRegisters>>();
    gpu::PrefetchTensorMap(a.weights[0]);
    ragged::TileScheduler<kTiling<kKind>> scheduler(a.product.p, a.schedule, kKind);
    Produce<kKind>(a, shared, relay, scheduler);
  } else {
    gpu::ReleaseRegisters<kRelayRegisters>();
    relay.Run(shared.full);
  }
  gpu::SyncCluster();  // The other block may still arrive at our barriers.
}

Status DescribeProjections(const Projections& projections, Arguments& a) {
  Problem& p = a.product.p;
  a.columns = Columns::Of(projections, a.has_gate && !a.gate.IsBackward() ? &a.gate : nullptr);
  if (a.product.second_weights != nullptr) a.columns.sources[1].values = a.product.second_weights;
  for (int i = 0; i < (a.columns.are_split || a.product.second_weights != nullptr ? 2 : 1); ++i) {
    HALFOPS_RETURN_IF_ERROR(MapWeights(a.product, a.columns, i, kBoxWidth, a.weights[i]));
  }
  p.n = a.columns.Count();
  return a.has_gate ? Status() : ragged::sm90::MapSliding(p.epilogue.out, p.m, p.n, a.out);
}

Status DescribeWeightGradient(Arguments& a) {
  Problem& p = a.product.p;
  if (a.product.gathers_cotangent) {
    HALFOPS_RETURN_IF_ERROR(
        ragged::sm90::MapStack(p.epilogue.out, p.groups.count, p.k, p.n, kBoxWidth, a.out));
    std::swap(p.rows, p.cotangent);
    std::swap(p.k, p.n);
  } else {
    const int64_t rows = int64_t{p.groups.count} * p.k;
    HALFOPS_RETURN_IF_ERROR(ragged::sm90::MapSliding(p.epilogue.out, rows, p.n, a.out));
  }
  return ragged::sm90::MapSliding(p.cotangent.data, p.m, p.n, a.weights[0]);
}

}  // namespace

Status Multiply(const Projections& projections, const Gate* gate, const Site& site) {
  Arguments a{};
  a.product = projections.first;
  a.has_gate = gate != nullptr;
  if (a.has_gate) a.gate = *gate;
  const Problem& p = a.product.p;
  Scratch scratch = site.scratch;
  if (p.kind == Kind::kWeightGradient) {
    HALFOPS_RETURN_IF_ERROR(DescribeWeightGradient(a));
  } else {
    HALFOPS_RETURN_IF_ERROR(DescribeProjections(projections, a));
    scratch.slots = {};  // The gate needs whole sums, and a part cannot span two products.
  }
  return Instances::Launch(p, [&]<typename T, Kind kKind>(ragged::Instance<T, kKind> /*tag*/) {
    HALFOPS_RETURN_IF_ERROR(ragged::sm90::PlanClusters(p, kTiling<kKind>, scratch, site.device,
                                                       site.stream, a.schedule));
    const gpu::Grid grid{int64_t{a.schedule.workers} * kClusterBlocks, kThreads, kSharedBytes};
    HALFOPS_RETURN_IF_ERROR(gpu::Launch(GatheringWgmmaKernel<T, kKind>, grid, site.stream, a));
    return ragged::SumParts(p, a.schedule, site.device, site.stream);
  });
}

}  // namespace halfops::moe::sm90
