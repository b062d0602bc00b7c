// y = value silu(gate), where the value and the gate are the halves of a row of x.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace mamba3::swiglu {

// All compact, and of one type.
struct Params {
  int64_t rows, width;  // of y
  Element element;
  const void* x;
  void* y;   // the backward reads the gradient of y here
  void* dx;  // null in the forward
};

cudaError_t launch_swiglu(const Params& params, bool starts_early, cudaStream_t stream);

}  // namespace mamba3::swiglu
