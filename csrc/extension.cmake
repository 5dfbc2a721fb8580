# What every build of the extension shares, whatever it runs on.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
# pip puts pybind11 in another folder than the build backend, where CMake would not look.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import pybind11; print(pybind11.get_cmake_dir(), end='')"
  OUTPUT_VARIABLE pybind11_folder COMMAND_ERROR_IS_FATAL ANY)
find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_folder}")

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib_folder COMMAND_ERROR_IS_FATAL ANY)
set(HALFOPS_JAXLIB "${jaxlib_folder}" CACHE PATH "The jaxlib package that supplies the FFI headers")
file(STRINGS "${HALFOPS_JAXLIB}/version.py" jaxlib_version REGEX "^_version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" jaxlib_version "${jaxlib_version}")

# Defines the target `_kernels`, from module.cc and the given sources.
function(halfops_add_extension)
  pybind11_add_module(_kernels NO_EXTRAS "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/module.cc" ${ARGN})
  target_include_directories(_kernels PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  target_include_directories(_kernels SYSTEM PRIVATE "${HALFOPS_JAXLIB}/include")
  target_compile_definitions(_kernels PRIVATE HALFOPS_JAXLIB_VERSION="${jaxlib_version}")
endfunction()
