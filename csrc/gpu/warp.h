// A thread's place among the warps of its block.
#pragma once

#include "gpu/vendor.h"

namespace halfops::gpu {

// Through a shuffle, from which the compiler learns that branches on it keep the warp together.
HALFOPS_DEVICE int WarpIndex() { return Shuffle(ThreadIndex() / kLanes, 0); }

}  // namespace halfops::gpu
