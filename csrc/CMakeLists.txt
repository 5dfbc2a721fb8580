set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib_folder COMMAND_ERROR_IS_FATAL ANY)
set(HALFOPS_JAXLIB "${jaxlib_folder}" CACHE PATH "The jaxlib package that supplies the FFI headers")
file(STRINGS "${HALFOPS_JAXLIB}/version.py" jaxlib_version REGEX "^_version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" jaxlib_version "${jaxlib_version}")

include(gpu/cuda.cmake)

file(GLOB sources CONFIGURE_DEPENDS */*.cc */*.cu)
pybind11_add_module(_kernels NO_EXTRAS module.cc ${sources})
target_include_directories(_kernels PRIVATE .)
target_include_directories(_kernels SYSTEM PRIVATE "${HALFOPS_JAXLIB}/include")
target_compile_definitions(_kernels PRIVATE HALFOPS_JAXLIB_VERSION="${jaxlib_version}")
target_link_libraries(_kernels PRIVATE halfops_vendor)
install(TARGETS _kernels LIBRARY DESTINATION jax_halfops)
