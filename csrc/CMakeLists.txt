set(HALFOPS_PLATFORM cuda CACHE STRING "The GPUs to build for: cuda or rocm")
string(TOLOWER "${HALFOPS_PLATFORM}" platform)
if(NOT platform MATCHES "^(cuda|rocm)$")
  message(FATAL_ERROR "HALFOPS_PLATFORM is '${HALFOPS_PLATFORM}'; use cuda or rocm")
endif()

include(extension.cmake)
include(gpu/${platform}.cmake)

file(GLOB launchers CONFIGURE_DEPENDS */*.cu */sm80/*.cu)
file(GLOB host_sources CONFIGURE_DEPENDS */*.cc)
set_source_files_properties(${launchers} PROPERTIES LANGUAGE ${kernel_language})
halfops_add_extension(${launchers} ${host_sources})
# Each object holds finished device code, so the C++ compiler can link them.
set_target_properties(_kernels PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(_kernels PRIVATE halfops_vendor)

# Parsing the headers takes three seconds a file, so files share translation units. An op's files
# reuse each other's private names, so each unit takes at most one file from an op.
set_target_properties(_kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(launcher IN LISTS launchers)
  file(RELATIVE_PATH op "${CMAKE_CURRENT_SOURCE_DIR}" "${launcher}")
  string(REGEX REPLACE "/.*" "" op "${op}")
  math(EXPR files_of_${op} "${files_of_${op}} + 1")
  set_source_files_properties("${launcher}" PROPERTIES UNITY_GROUP kernels${files_of_${op}})
endforeach()
file(GLOB handlers */ffi.cc blas/blas.cc module.cc)
set_source_files_properties(${handlers} PROPERTIES UNITY_GROUP handlers)

# No other chip has the instructions of these kernels, so the chosen architectures do not apply.
if(platform STREQUAL "cuda" AND NOT skips_hopper)
  file(GLOB hopper_launchers CONFIGURE_DEPENDS */sm90/*.cu)
  add_library(halfops_hopper OBJECT ${hopper_launchers})
  set_target_properties(halfops_hopper PROPERTIES
    CUDA_ARCHITECTURES 90a-real CUDA_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
  target_include_directories(halfops_hopper PRIVATE .)
  target_link_libraries(halfops_hopper PRIVATE halfops_vendor)
  target_link_libraries(_kernels PRIVATE halfops_hopper)
  target_compile_definitions(_kernels PRIVATE HALFOPS_HAS_HOPPER)
endif()
install(TARGETS _kernels LIBRARY DESTINATION jax_halfops)
