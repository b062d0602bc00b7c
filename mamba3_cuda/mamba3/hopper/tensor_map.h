// Describes Rows to TMA.
#pragma once

#include <cuda.h>

#include "mamba3/api.h"

namespace mamba3::hopper {

struct RowSizes {
  int ranks, heads, width;
};

// The map's axes are (channel, token, rank, head, batch), and its box is 64 channels of a tile's tokens at every rank.
// What a box has beyond the tensor is read as zeros, and is not stored.
// Absent rows leave `map` as it is.
cudaError_t describe_rows(CUtensorMap& map, const Rows& rows, const Shape& shape, RowSizes sizes);

}  // namespace mamba3::hopper
