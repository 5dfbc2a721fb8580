// The gradient of a bias: for each expert, the sum of its rows, each times its share. The rows may
// be gathered. An expert's rows are cut into equal parts, whose sums the caller adds.
#pragma once

#include "moe/variants.h"

namespace halfops::moe {

// `product` has the rows, of width k, and gives float32 [groups, parts, k]. Null shares are ones.
Status SumRows(const Product& product, const float* shares, int parts, const Site& site);

}  // namespace halfops::moe
