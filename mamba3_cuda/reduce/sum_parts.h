// The second half of a repeatable gradient: adding up, in a fixed order, the sums that many blocks left behind.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace mamba3 {

struct PartialSums {
  static constexpr int kMaxPlanes = 9;

  float* data;  // (parts, planes, columns)
  int64_t parts, columns;
  int planes;
  View<1> totals[kMaxPlanes];  // where each plane's sum goes, in any floating type. It is skipped if this is absent

  constexpr int64_t size() const { return parts * planes * columns; }
  constexpr float* at(int64_t part, int plane, int64_t column) const {
    return data + (part * planes + plane) * columns + column;
  }
};

// May overwrite the parts.
cudaError_t launch_sum_parts(const PartialSums& sums, cudaStream_t stream);

}  // namespace mamba3
