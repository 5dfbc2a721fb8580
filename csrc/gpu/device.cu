// What we ask the runtime about a device, and what its errors mean for a user.
#include <string>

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
    "; on compute capability 8.0 or later, reinstall without narrowing CMAKE_CUDA_ARCHITECTURES or "
    "CUDAARCHS; older GPUs can only use implementation='xla'";
constexpr const char* kGetDriver =
    CUDART_VERSION < 13000
        ? "; install an NVIDIA driver for CUDA 12, version 525 or later"
        : "; install an NVIDIA driver for CUDA 13, version 580 or later, or reinstall from source "
          "with CUDACXX naming the nvcc of CUDA 12.8 or 12.9";
#endif

// It has code for the same architectures as every other kernel.
HALFOPS_KERNEL(kLanes, 1) void ProbeKernel() {}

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
  int ordinal = 0;
  HALFOPS_RETURN_IF_ERROR(Check(HALFOPS_RUNTIME(GetDevice)(&ordinal)));
  const auto read = [ordinal](auto attribute, int& value) {
    return Check(HALFOPS_RUNTIME(DeviceGetAttribute)(&value, attribute, ordinal));
  };
  HALFOPS_RETURN_IF_ERROR(read(kMultiprocessorsAttribute, device.multiprocessors));
  HALFOPS_RETURN_IF_ERROR(read(kGenerationAttribute, device.generation));
#ifndef HALFOPS_ROCM
  HALFOPS_RETURN_IF_ERROR(read(cudaDevAttrMpsEnabled, device.under_mps));
#endif
  return read(kSharedBytesAttribute, device.shared_bytes);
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
  return Check(
      HALFOPS_RUNTIME(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(ProbeKernel)));
}

}  // namespace halfops::gpu
