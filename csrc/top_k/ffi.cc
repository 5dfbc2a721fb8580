#include "handler.h"

namespace halfops {

std::vector<Handler> TopKHandlers() { return {}; }

}  // namespace halfops
