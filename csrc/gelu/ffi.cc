#include "handler.h"

namespace halfops {

std::vector<Handler> GeluHandlers() { return {}; }

}  // namespace halfops
