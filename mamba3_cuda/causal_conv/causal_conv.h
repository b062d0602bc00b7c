// The depthwise causal convolution of width W and dilation d:
//
//   y[t] = activation(bias + sum over k of weight[W - 1 - k] x[t - k d])
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"
#include "reduce/sum_parts.h"

namespace mamba3::conv {

constexpr int kUsualWidth = 4, kMaxWidth = 8;
static_assert(kMaxWidth < PartialSums::kMaxPlanes);

// Both float32 or both of the type of x, with any strides.
struct Filter {
  View<2> weight;  // (C, W)
  View<1> bias;    // (C,)
  int width, dilation;
  bool silu;
};

// Tokens and the (W - 1) d that came before them, which may be absent.
struct Signal {
  View<3> tokens;   // (B, C, L)
  View<3> history;  // (B, C, (W - 1) d)
};

// All signals have one type. Unless `channels_last`, their tokens are dense and there is no dilation.
struct Params {
  int64_t batch, channels;
  int seqlen;
  bool channels_last;
  Filter filter;
  View<2> seq_idx;  // (B, L). With a dilation, no two documents of a row may share a number
  Signal x, y;      // the backward reads the gradient of y here
  Signal dx;
  PartialSums sums;  // of the gradients of the weight k taps back in plane k, and of the bias in plane W
};

int64_t count_parts(const Params& params, int sm_count);

cudaError_t launch_forward(const Params& params, int sm_count, cudaStream_t stream);
cudaError_t launch_backward(const Params& params, int sm_count, cudaStream_t stream);

// Any strides.
struct UpdateParams {
  int64_t batch, channels, rows;
  int seqlen, state_length;
  Filter filter;
  View<3> x, y;       // (B, C, L)
  View<3> state;      // (rows, C, state_length), float32 or the type of x
  View<1> slots;      // the row of each sequence, if not its index. Outside [0, rows), the sequence is padding.
  View<1> positions;  // if given, the state is a ring, and the first token goes to this place in it
};

cudaError_t launch_update(const UpdateParams& params, cudaStream_t stream);

}  // namespace mamba3::conv
