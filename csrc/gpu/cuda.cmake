# Enables CUDA, defines `halfops_vendor` and sets `kernel_language`. The toolkit is the one named by
# CUDACXX or CMAKE_CUDA_COMPILER, else NVIDIA's wheels in the build's Python, else the one on PATH.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';', end='')"
  OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
if(DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" CACHE FILEPATH "nvcc")
endif()
find_program(CMAKE_CUDA_COMPILER nvcc REQUIRED
  HINTS ${python_path} PATHS /usr/local/cuda PATH_SUFFIXES nvidia/cu13/bin bin)

# The wheels keep their libraries in lib/, where nvcc does not look.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH cuda_bin)
cmake_path(GET cuda_bin PARENT_PATH cuda_root)
set(ENV{LIBRARY_PATH} "${cuda_root}/lib:$ENV{LIBRARY_PATH}")
# glibc 2.42 and CUDA 13.0 declare rsqrt differently, which nvcc forgives only in system headers.
# /usr/include holds those already, and naming it again would break libstdc++'s #include_next.
if(NOT cuda_root STREQUAL "/usr")
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -isystem \"${cuda_root}/include\"")
endif()

execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_text)
string(REGEX MATCH "V([0-9]+\\.[0-9.]+)" nvcc_text "${nvcc_text}")
set(nvcc_version "${CMAKE_MATCH_1}")
if(nvcc_version VERSION_LESS 12.8 OR nvcc_version VERSION_GREATER_EQUAL 14)
  message(FATAL_ERROR "jax_halfops needs CUDA 12.8 to 13, but ${CMAKE_CUDA_COMPILER} is "
    "'${nvcc_version}'. Unset CUDACXX and build with isolation, or point it at such a toolkit.")
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  include("${CMAKE_CURRENT_LIST_DIR}/architectures.cmake")
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set(kernel_language CUDA)

add_library(halfops_vendor INTERFACE)
target_include_directories(halfops_vendor SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(halfops_vendor INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --threads=0>)
target_link_directories(halfops_vendor INTERFACE "${cuda_root}/lib")
target_link_libraries(halfops_vendor INTERFACE ${CMAKE_DL_LIBS})
