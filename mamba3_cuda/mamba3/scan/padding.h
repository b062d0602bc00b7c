// Copying 16-bit rows to and from rows that are padded to whole vectors.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/view.h"

namespace mamba3::scan {

struct PaddingParams {
  View<5> rows;  // (B, S, R, G or H, parts x width), with any strides
  void* padded;  // compact: (B, S, R, G or H, parts, whole_vectors(width))
  int64_t batch, seqlen;
  int ranks, heads;
  int parts, width;  // a row has one part or two
  bool copies_back;  // from `padded` to `rows`. Otherwise the padding is zeroed
};

cudaError_t launch_padding(const PaddingParams& params, cudaStream_t stream);

}  // namespace mamba3::scan
