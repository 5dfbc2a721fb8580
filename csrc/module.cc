// The Python module: a table of XLA FFI handlers, and what they were built for.
#include <gpu/vendor.h>  // From the include path, as in the folders below this one.
#include <pybind11/pybind11.h>

#include <future>

#include "handler.h"

#ifdef HALFOPS_LOADS_CUBLAS
#include "blas/cuda_library.h"
#endif

namespace py = pybind11;

PYBIND11_MODULE(_kernels, module) {
  py::dict handlers;
  for (const halfops::Handler& handler : halfops::handlers) {
    py::dict stages;
    stages["execute"] = py::capsule(reinterpret_cast<void*>(handler.execute));
    if (handler.initialize != nullptr) {
      stages["initialize"] = py::capsule(reinterpret_cast<void*>(handler.initialize));
    }
    handlers[handler.name] = stages;
  }
  module.attr("handlers") = handlers;
  module.def("probe", [](int ordinal) {  // On another thread, so the caller keeps its device.
    return std::async(std::launch::async, halfops::gpu::Probe, ordinal).get().message();
  });
#ifdef HALFOPS_LOADS_CUBLAS
  module.def("load_cublas", halfops::gpu::blas::Load);
#endif
  module.attr("platform") = halfops::gpu::kPlatform;
  module.attr("ffi_version") = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("jaxlib_version") = HALFOPS_JAXLIB_VERSION;
}
