// The vendor's runtime under neutral names. Kernels and launchers reach the GPU through this file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <string>

#include "gpu/status.h"
#include "gpu/types.h"

#ifdef __CUDACC__
#include "gpu/cuda_intrinsics.h"
#endif

namespace halfops::gpu {

inline constexpr const char* kPlatform = "CUDA";  // As XLA's FFI registry spells it.
inline constexpr int kLanes = 32;

using Stream = cudaStream_t;

inline Status Check(cudaError_t error) {
  return error == cudaSuccess ? Status() : Status::Error(cudaGetErrorString(error));
}

// Describes the device on which XLA runs the calling handler.
inline Status CurrentDevice(Device& device) {
  int ordinal = 0;
  HALFOPS_RETURN_IF_ERROR(Check(cudaGetDevice(&ordinal)));
  HALFOPS_RETURN_IF_ERROR(Check(
      cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal)));
  return Check(cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                      ordinal));
}

#ifdef __CUDACC__
// Queues `kernel(arguments)`. An empty grid is no error.
template <typename Arguments>
Status Launch(void (*kernel)(Arguments), Grid grid, Stream stream, Arguments arguments) {
  constexpr size_t kSharedWithoutOptIn = size_t{48} << 10;
  if (grid.blocks == 0) return {};
  if (grid.blocks > INT32_MAX) {
    return Status::Error(std::to_string(grid.blocks) +
                         " blocks exceed one launch; split the input");
  }
  const auto* entry = reinterpret_cast<const void*>(kernel);
  if (grid.shared_bytes > kSharedWithoutOptIn) {
    // The limit belongs to the kernel, not the launch, so threads must all set the same one.
    Device device{};
    HALFOPS_RETURN_IF_ERROR(CurrentDevice(device));
    HALFOPS_RETURN_IF_ERROR(Check(cudaFuncSetAttribute(
        entry, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes)));
  }
  void* pointers[] = {&arguments};
  return Check(cudaLaunchKernel(entry, dim3(static_cast<unsigned>(grid.blocks)), dim3(grid.threads),
                                pointers, grid.shared_bytes, stream));
}
#endif

}  // namespace halfops::gpu
