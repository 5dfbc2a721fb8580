# Enables HIP, defines `halfops_vendor` and sets `kernel_language`. The compiler is the one named by
# HIPCXX or CMAKE_HIP_COMPILER, else the clang++ of the ROCm in ROCM_PATH or /opt/rocm.

if(DEFINED ENV{HIPCXX})
  set(CMAKE_HIP_COMPILER "$ENV{HIPCXX}" CACHE FILEPATH "ROCm's clang++")
endif()
find_program(CMAKE_HIP_COMPILER clang++ REQUIRED
  HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES lib/llvm/bin llvm/bin)

if(NOT DEFINED CMAKE_HIP_ARCHITECTURES)
  set(CMAKE_HIP_ARCHITECTURES gfx90a gfx942)
endif()
set(CMAKE_HIP_STANDARD 20)
enable_language(HIP)
set(kernel_language HIP)

find_library(HALFOPS_AMDHIP amdhip64 HINTS "${CMAKE_HIP_COMPILER_ROCM_ROOT}" PATH_SUFFIXES lib REQUIRED)
find_library(HALFOPS_HIPBLAS hipblas HINTS "${CMAKE_HIP_COMPILER_ROCM_ROOT}" PATH_SUFFIXES lib REQUIRED)

add_library(halfops_vendor INTERFACE)
target_include_directories(halfops_vendor SYSTEM INTERFACE "${CMAKE_HIP_COMPILER_ROCM_ROOT}/include")
# HIPBLAS_V2 gives ROCm 6 the signatures of ROCm 7.
target_compile_definitions(halfops_vendor INTERFACE HALFOPS_ROCM __HIP_PLATFORM_AMD__ HIPBLAS_V2)
# hipBLAS brings rocBLAS with it.
target_link_libraries(halfops_vendor INTERFACE "${HALFOPS_HIPBLAS}" "${HALFOPS_AMDHIP}")
# No wheel supplies these libraries, so the extension remembers where they are.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
