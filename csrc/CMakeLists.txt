set(HALFOPS_PLATFORM cuda CACHE STRING "The GPUs to build for: cuda or rocm")
string(TOLOWER "${HALFOPS_PLATFORM}" platform)
if(NOT platform MATCHES "^(cuda|rocm)$")
  message(FATAL_ERROR "HALFOPS_PLATFORM is '${HALFOPS_PLATFORM}'; use cuda or rocm")
endif()

include(extension.cmake)
include(gpu/${platform}.cmake)

file(GLOB launchers CONFIGURE_DEPENDS */*.cu)
file(GLOB host_sources CONFIGURE_DEPENDS */*.cc)
set_source_files_properties(${launchers} PROPERTIES LANGUAGE ${kernel_language})
halfops_add_extension(${launchers} ${host_sources})
# Each object holds finished device code, so the C++ compiler can link them.
set_target_properties(_kernels PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(_kernels PRIVATE halfops_vendor)
install(TARGETS _kernels LIBRARY DESTINATION jax_halfops)
