include(extension.cmake)
include(gpu/cuda.cmake)

file(GLOB sources CONFIGURE_DEPENDS */*.cc */*.cu)
halfops_add_extension(${sources})
target_link_libraries(_kernels PRIVATE halfops_vendor)
install(TARGETS _kernels LIBRARY DESTINATION jax_halfops)
