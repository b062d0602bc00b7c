// RMSNorm and LayerNorm over groups of channels, with a residual added first or a SiLU gate on either side.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"
#include "reduce/sum_parts.h"

namespace mamba3::norm {

// A group stays in the registers of one block.
constexpr int kMaxGroupSize = 8192;

constexpr int kPack = 4;

// (tokens, groups, group size): dense in the last axis, and aligned to whole packs.
using Groups = View<3>;

// Those of the residual stream are all float32 or all of y's type. There is no gate beside a residual stream.
struct Params {
  int64_t tokens;
  int groups, group_size;
  float true_size, eps;  // the former leaves out the zeros that fill the last pack
  bool norm_before_gate;
  bool centered;        // LayerNorm
  Groups weight, bias;  // one token. Both float32, or both of y's type
  Groups z, y;          // the backward reads the gradient of y here
};

struct ForwardParams : Params {
  Groups x;
  Groups residual, sum;  // the stream
};

struct BackwardParams : Params {
  Groups sum, dsum;  // the stream. Without one, `sum` is x
  Groups dx, dz;
  Groups dresidual;  // of the stream: dx again, where its type differs
  PartialSums sums;  // of the gradients of the weight and of the bias
};

int64_t count_parts(const Params& params, int sm_count);

cudaError_t launch_forward(const ForwardParams& params, bool starts_early, cudaStream_t stream);
cudaError_t launch_backward(const BackwardParams& params, cudaStream_t stream);

}  // namespace mamba3::norm
