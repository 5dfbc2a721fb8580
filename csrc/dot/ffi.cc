#include "handler.h"

namespace halfops {

std::vector<Handler> DotHandlers() { return {}; }

}  // namespace halfops
