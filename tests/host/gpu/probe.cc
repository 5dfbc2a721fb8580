#include "gpu/probe.h"

namespace halfops::gpu {

Status Probe(int /*ordinal*/) { return {}; }  // The kernels were built for this very processor.

}  // namespace halfops::gpu
