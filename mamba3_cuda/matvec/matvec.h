// y = x W' for the few tokens of a decode step, whose time is that of reading W.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace mamba3::matvec {

constexpr int kMaxTokens = 8;
constexpr int kPack = 8;  // elements that `depth` and the addresses of x and W are multiples of

// All compact, and of one 16-bit type.
struct Params {
  int tokens, depth, width;  // x is (tokens, depth) and y is (tokens, width)
  bool is_gated;             // W has 2 width rows, and y is the SwiGLU of their products
  Element element;
  const void *x, *weight;
  void* y;
};

cudaError_t launch_matvec(const Params& params, int sm_count, bool starts_early, cudaStream_t stream);

}  // namespace mamba3::matvec
