// The cross-entropy of each row of logits. The row is then overwritten by its gradient, if that is wanted.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace mamba3::cross_entropy {

// Rows start at multiples of this many elements, and the last one is padded to one too.
constexpr int kAlignment = 8;

struct Params {
  int64_t rows;
  int vocabulary;
  View<2> logits;
  View<1> labels;  // int64. One that is neither a token nor `ignore_index` gives NaN
  View<1> scales;  // float32: a factor for each row's gradient. If absent, the logits are left as they are
  View<1> losses;  // float32
  int64_t ignore_index;
};

cudaError_t launch_rows(const Params& params, cudaStream_t stream);

}  // namespace mamba3::cross_entropy
