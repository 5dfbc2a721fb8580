// BLAS has no host version, so products have no handlers here.
#include "handler.h"

namespace halfops {

std::vector<Handler> DotHandlers() { return {}; }

}  // namespace halfops
