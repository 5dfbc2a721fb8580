// Products with quantized weights on wgmma: a persistent, warp-specialised kernel. In each block,
// one producer warpgroup gathers the rows and has TMA load the weights. Two consumer warpgroups
// unpack and multiply (quantized_mainloop.h), and then run the gate or store.
#include "moe/sm90/gate_epilogue.h"
#include "moe/sm90/loader.h"
#include "moe/sm90/quantized_mainloop.h"
#include "moe/sm90/store.h"
#include "ragged/long_sum.h"

namespace halfops::moe::sm90 {
namespace unpacking {
namespace {

constexpr int kConsumerRegisters = 224;  // With fewer, the main loop would spill.

template <Format kFormat, bool kKMajor>
HALFOPS_DEVICE void LoadWeights(const Arguments& a, const Tile& tile, int k,
                                const Stage<kFormat, kKMajor>& stage, gpu::Mbarrier& full) {
  using S = Stage<kFormat, kKMajor>;
  constexpr int kInElement = 16 / S::kBits;  // Of the tensor maps.
  full.ArriveAndExpectBytes(sizeof(stage.weights));
#pragma unroll
  for (int i = 0; i < kConsumers * S::kBoxes; ++i) {
    const int consumer = i / S::kBoxes;
    const int half = i % S::kBoxes;
    const int column = a.columns.Start(tile.column + consumer * kConsumerColumns, half, kBoxWidth);
    const gpu::Coordinates at = kKMajor ? gpu::Coordinates{k / kInElement, column, tile.group}
                                        : gpu::Coordinates{column / kInElement, k, tile.group};
    gpu::TmaLoad(gpu::SharedAddress(stage.weights[consumer][half]), a.weights[half], at, full);
  }
}

// The producers end the work by sending an empty tile, which uses one pipeline stage.
template <typename Shared>
HALFOPS_DEVICE void Produce(const Arguments& a, Shared& shared) {
  const bool is_leader = ProducerThread() == 0;
  const bool is_first_warp = IsFirstProducerWarp();
  ragged::TileScheduler<kTiling> scheduler(a.product.p, a.schedule, a.product.p.kind);
  Position<Shared::kStages> at;
  Position<Shared::kStages> queue;
  for (uint32_t number = gpu::BlockIndex();; queue.Advance()) {
    if (is_first_warp) {
      const Tile tile = scheduler.At(number);
      if (is_leader) {
        const bool claims = a.schedule.counter != nullptr;
        number = a.schedule.workers + (claims ? gpu::AtomicAdd(a.schedule.counter, 1) : number);
        shared.tile_read[queue.index].Wait(queue.phase ^ 1);
        shared.tiles[queue.index] = tile;
      }
    }
    gpu::SyncWarpgroup(kConsumers);
    const Tile tile = shared.tiles[queue.index];
    gpu::SyncWarpgroup(
        kConsumers);  // For compute-sanitizer, which cannot follow cp.async's arrivals.
    if (tile.rows == 0) break;
    const RowGatherer gatherer(a.product, tile);
#pragma unroll 1
    for (int k = 0; k < a.product.p.k; k += kStageK) {
      shared.empty[at.index].Wait(at.phase ^ 1);
      if (is_first_warp && gpu::ElectLane()) {
        LoadWeights(a, tile, k, shared.stages[at.index], shared.full[at.index]);
      }
      gpu::SyncLanes();
      gatherer.Start(a.product.p.rows.data, k, shared.stages[at.index].rows);
      shared.relay.PassOn(at.index);
      at.Advance();
    }
    number = gpu::Shuffle(number, 0);
  }
  shared.empty[at.index].Wait(at.phase ^ 1);
  shared.relay.Stop(at.index, is_leader);
  if (is_leader) shared.full[at.index].Arrive();
}

// Where the weights are not K-major, a lane has four neighbouring columns of each of its rows, or
// gets them by an exchange with the next lane down.
template <typename Out, Format kFormat>
HALFOPS_DEVICE void StoreFours(const ragged::TileEpilogue& epilogue, int warp,
                               const Accumulators& accumulators) {
  constexpr bool kExchanges = quantized::BitsOf(kFormat) == 8;
  const bool is_odd = kExchanges && Lane() / 4 % 2 == 1;
  const int left = warp * kSlabSide + quantized::ColumnInSlab<kFormat, false>(is_odd, 0) / 4 * 4;
  float biases[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) biases[j] = epilogue.has_bias() ? epilogue.Bias(left + j) : 0;
#pragma unroll
  for (int i = 0; i < kBlockRows / 4; ++i) {
    if (i % 8 == 0 && 4 * i >= epilogue.rows()) break;
    float values[4];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      float& first = values[lower] = accumulators[0][i / 2][2 * lower + i % 2];
      float& second = values[2 + lower] = accumulators[1][i / 2][2 * lower + i % 2];
      if constexpr (kExchanges) {
        const float theirs = gpu::ShuffleXor(is_odd ? first : second, 4);
        first = is_odd ? theirs : first;
        second = is_odd ? second : theirs;
      }
      first += biases[lower];
      second += biases[2 + lower];
    }
    epilogue.StoreFour<Out>(i / 2 * 8 + Lane() % 4 * 2 + i % 2, left, values);
  }
}

template <typename T, Format kFormat, bool kKMajor>
HALFOPS_DEVICE void Consume(const Arguments& a, SharedStorage<T, kFormat, kKMajor>& shared,
                            int warp) {
  const Problem& p = a.product.p;
  const int consumer = warp / kWarpgroupWarps;
  Position<SharedStorage<T, kFormat, kKMajor>::kStages> at;
  Staging staging{shared.out[consumer], consumer};
  ragged::LongSum<kBlockRows / 8> totals[2];
  for (auto queue = at;; queue.Advance()) {
    shared.full[at.index].Wait(at.phase);
    Tile tile = shared.tiles[queue.index];
    tile.rows = gpu::Shuffle(tile.rows, 0);  // So the compiler knows that all lanes agree.
    shared.tile_read[queue.index].Arrive();
    gpu::SyncLanes();
    if (tile.rows == 0) break;
    Mainloop<T, kFormat, kKMajor> mainloop(a, shared, tile, consumer, warp % kWarpgroupWarps, at);
    if constexpr (kKMajor) PrefetchBiases(a.columns, tile, consumer);

    Accumulators accumulators = {};
    constexpr int kRun = ragged::kLongestWgmmaRun;
    for (int k = 0;; k += kRun) {
      mainloop.Run(tile.rows, k, std::min(k + kRun, p.k), accumulators);
      if (k + kRun >= p.k) break;
      totals[0].EndRun(k == 0, accumulators[0]);
      totals[1].EndRun(k == 0, accumulators[1]);
    }
    if (p.k > kRun) {
      totals[0].Finish(accumulators[0]);
      totals[1].Finish(accumulators[1]);
    }

    const ragged::TileEpilogue epilogue(p, p.kind, a.schedule, tile);
    if constexpr (kKMajor) {
      AddBiases(a.columns, tile, consumer, accumulators);
      if (a.has_gate) {
        GateEpilogue<T> gate(a.gate, tile, staging, accumulators);
        WithPasses<T>(a.gate.activation,
                      [&]<typename Passes>(Passes /*tag*/) { gate.template Forward<Passes>(); });
      } else {
        Store<T>(a.out, epilogue, consumer * kConsumerColumns, staging, accumulators[0]);
        Store<T>(a.out, epilogue, consumer * kConsumerColumns + kBoxWidth, staging,
                 accumulators[1]);
      }
    } else if (p.epilogue.dtype == DType::kFloat32) {
      StoreFours<float, kFormat>(epilogue, warp, accumulators);
    } else {
      StoreFours<T, kFormat>(epilogue, warp, accumulators);
    }
  }
  gpu::TmaStoreWait();
}

template <typename T, Format kFormat, bool kKMajor>
HALFOPS_KERNEL(kThreads, 1)
void UnpackingWgmmaKernel(const __grid_constant__ Arguments a) {
  auto& shared = gpu::AlignedSharedMemory<SharedStorage<T, kFormat, kKMajor>>();
  if (gpu::ThreadIndex() < shared.kStages) {
    shared.full[gpu::ThreadIndex()].Initialize(kArrivalsAtFull);
    shared.tile_read[gpu::ThreadIndex()].Initialize(kConsumerThreads);
    shared.empty[gpu::ThreadIndex()].Initialize(kConsumers * kWarpgroupWarps);
  }
  shared.relay.Initialize();
  gpu::FenceProxyAsync();
  gpu::SyncBlock();
  if (const int warp = WarpIndex(); IsConsumer(warp)) {
    gpu::AcquireRegisters<kConsumerRegisters>();
    ZeroUnusedRows(a.product.p, a.has_gate ? &a.gate : nullptr, a.schedule.workers);
    Consume(a, shared, warp);
  } else if (IsProducer(warp)) {
    gpu::ReleaseRegisters<kProducerRegisters<kConsumerRegisters>>();
    gpu::PrefetchTensorMap(a.weights[0]);
    Produce(a, shared);
  } else {
    gpu::ReleaseRegisters<kRelayRegisters>();
    shared.relay.Run(shared.full);
  }
}

}  // namespace
}  // namespace unpacking

Status MultiplyQuantized(const Projections& projections, const Gate* gate, const Site& site) {
  unpacking::Arguments a{};
  a.columns = Columns::Of(projections, gate);
  a.product = projections.first;
  a.has_gate = gate != nullptr;
  if (a.has_gate) a.gate = *gate;
  Problem& p = a.product.p;
  p.n = a.columns.Count();
  if (!a.has_gate)
    HALFOPS_RETURN_IF_ERROR(ragged::sm90::MapSliding(p.epilogue.out, p.m, p.n, a.out));
  HALFOPS_RETURN_IF_ERROR(
      ragged::sm90::PlanWorkers(p, unpacking::kTiling, {site.scratch.counter, {}},
                                site.device.multiprocessors, site.stream, a.schedule));
  return QuantizedInstances::Launch(
      a.product, [&]<typename T, quantized::Format kFormat, bool kKMajor>(
                     Unpacking<T, kFormat, kKMajor> /*tag*/) {
        using Shared = unpacking::SharedStorage<T, kFormat, kKMajor>;
        for (int half = 0; half < Shared::S::kBoxes; ++half) {
          HALFOPS_RETURN_IF_ERROR(MapWeights(
              a.product, a.columns, half, Shared::S::kRowChunks * kChunkHalves, a.weights[half]));
        }
        const gpu::Grid grid{a.schedule.workers, kThreads, sizeof(Shared) + gpu::kBoxAlignment};
        static_assert(sizeof(Shared) + gpu::kBoxAlignment <= gpu::kHopperSharedBytes);
        return gpu::Launch(unpacking::UnpackingWgmmaKernel<T, kFormat, kKMajor>, grid, site.stream,
                           a);
      });
}

}  // namespace halfops::moe::sm90
