#pragma once

#include "gpu/status.h"

namespace halfops::gpu {

// Why our kernels cannot run on a device, with the cure. It launches nothing.
Status Probe(int ordinal);

}  // namespace halfops::gpu
