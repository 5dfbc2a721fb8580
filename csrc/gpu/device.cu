// What we ask the runtime about a device, and what its errors mean for a user.
#include <map>
#include <string>

#include "gpu/device.h"
#include "gpu/status.h"
#include "gpu/types.h"
#include "gpu/vendor.h"

namespace halfops::gpu {
namespace {

#ifdef HALFOPS_ROCM
constexpr auto kMultiprocessorsAttribute = hipDeviceAttributeMultiprocessorCount;
constexpr auto kSharedBytesAttribute = hipDeviceAttributeMaxSharedMemoryPerBlock;
constexpr auto kGenerationAttribute = hipDeviceAttributeComputeCapabilityMajor;
constexpr auto kNoDeviceCode = hipErrorNoBinaryForGpu;
constexpr const char* kGetDeviceCode =
    "; on an Instinct GPU, reinstall with `-C cmake.define.CMAKE_HIP_ARCHITECTURES=` and the gfx "
    "name that `rocminfo` gives; GPUs of 32 lanes can only use implementation='xla'";
constexpr const char* kGetDriver = "; install the driver of the ROCm that built jax_halfops";
#else
constexpr auto kMultiprocessorsAttribute = cudaDevAttrMultiProcessorCount;
constexpr auto kSharedBytesAttribute = cudaDevAttrMaxSharedMemoryPerBlockOptin;
constexpr auto kGenerationAttribute = cudaDevAttrComputeCapabilityMajor;
constexpr auto kNoDeviceCode = cudaErrorNoKernelImageForDevice;
constexpr const char* kGetDeviceCode =
    "; on compute capability 8.0 or later, reinstall on this machine, and leave "
    "CMAKE_CUDA_ARCHITECTURES and CUDAARCHS unset; older GPUs can only use implementation='xla'";
constexpr const char* kGetDriver =
    CUDART_VERSION < 13000
        ? "; install an NVIDIA driver for CUDA 12, version 525 or later"
        : "; install an NVIDIA driver for CUDA 13, version 580 or later, or reinstall from source "
          "with CUDACXX naming the nvcc of CUDA 12.8 or 12.9";
#endif

// It has code for the same architectures as every other kernel.
HALFOPS_KERNEL(kLanes, 1) void ProbeKernel() {}

Status ReadKernelAttributes(HALFOPS_RUNTIME(FuncAttributes) & attributes) {
  return Check(
      HALFOPS_RUNTIME(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(ProbeKernel)));
}

#ifndef HALFOPS_ROCM
// A block that takes all the shared memory has a multiprocessor to itself, so the answer holds for
// any kernel. No call here touches a stream, so all are legal during stream capture.
Status ReadClusterLimit(int ordinal, int& blocks) {
  int supported = 0;
  HALFOPS_RETURN_IF_ERROR(
      Check(cudaDeviceGetAttribute(&supported, cudaDevAttrClusterLaunch, ordinal)));
  blocks = 1;
  if (supported == 0) return {};
  int bytes = 0;
  HALFOPS_RETURN_IF_ERROR(Check(cudaDeviceGetAttribute(&bytes, kSharedBytesAttribute, ordinal)));
  const auto* kernel = reinterpret_cast<const void*>(ProbeKernel);
  HALFOPS_RETURN_IF_ERROR(
      Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes)));
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(8);
  config.blockDim = dim3(kLanes);
  config.dynamicSmemBytes = bytes;
  return Check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config));
}
#endif

Status Read(int ordinal, Attribute attribute, int& value) {
  const auto read = [&](auto name) {
    return Check(HALFOPS_RUNTIME(DeviceGetAttribute)(&value, name, ordinal));
  };
  if (attribute == Attribute::kMultiprocessors) return read(kMultiprocessorsAttribute);
  if (attribute == Attribute::kSharedBytes) return read(kSharedBytesAttribute);
  if (attribute == Attribute::kGeneration) return read(kGenerationAttribute);
#ifdef HALFOPS_ROCM
  value = 0;  // AMD has neither MPS nor clusters.
#else
  if (attribute == Attribute::kUnderMps) return read(cudaDevAttrMpsEnabled);
  if (attribute == Attribute::kClusterLimit) return ReadClusterLimit(ordinal, value);
  cudaFuncAttributes attributes{};
  HALFOPS_RETURN_IF_ERROR(ReadKernelAttributes(attributes));
  value = attributes.ptxVersion;
#endif
  return {};
}

}  // namespace

Status Check(HALFOPS_RUNTIME(Error_t) error) {
  if (error == HALFOPS_RUNTIME(Success)) return {};
  std::string message = HALFOPS_RUNTIME(GetErrorString)(error);
  if (error == kNoDeviceCode || error == HALFOPS_RUNTIME(ErrorInvalidDeviceFunction)) {
    message += kGetDeviceCode;
  }
#ifdef HALFOPS_ROCM
  if (error == hipErrorInvalidImage) message += kGetDeviceCode;  // As ROCm 7 may report it.
#else
  if (error == cudaErrorUnsupportedPtxVersion) {
    message += "; upgrade the driver, or reinstall with this GPU in CMAKE_CUDA_ARCHITECTURES";
  }
#endif
  if (error == HALFOPS_RUNTIME(ErrorInsufficientDriver)) message += kGetDriver;
  return Status::Error(message);
}

Status CurrentDevice(Device& device) {
  // Each thread asks about each device once. A shared cache would need a lock, and a query that
  // loads a module may wait for a collective that waits for another thread.
  thread_local std::map<int, Device> known;
  int ordinal = 0;
  HALFOPS_RETURN_IF_ERROR(Check(HALFOPS_RUNTIME(GetDevice)(&ordinal)));
  if (const auto found = known.find(ordinal); found != known.end()) {
    device = found->second;
    return {};
  }
  HALFOPS_RETURN_IF_ERROR(DescribeDevice(
      [ordinal](Attribute attribute, int& value) { return Read(ordinal, attribute, value); },
      device));
  known.emplace(ordinal, device);
  return {};
}

Status Probe(int ordinal) {
  HALFOPS_RETURN_IF_ERROR(Check(HALFOPS_RUNTIME(SetDevice)(ordinal)));
#if defined(__NVCC__) && \
    __CUDACC_VER_MAJOR__ * 100000 + __CUDACC_VER_MINOR__ * 1000 + __CUDACC_VER_BUILD__ < 1302086
  // Fault 6111901 of docs/vendor_faults.md.
  Device device{};
  HALFOPS_RETURN_IF_ERROR(CurrentDevice(device));
  if (device.generation >= 10) {
    return Status::Error(
        "an nvcc before CUDA 13.2.2 built them, which can miscompile for this GPU; reinstall with "
        "build isolation, or with a later toolkit");
  }
#endif
  HALFOPS_RUNTIME(FuncAttributes) attributes{};
  return ReadKernelAttributes(attributes);
}

}  // namespace halfops::gpu
