#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

// y is (B, C, L), and compact with either the channels or the tokens innermost. A dilation needs the former.
Tensor causal_conv(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor history, OptionalTensor seq_idx,
                   bool silu, bool channels_last, int64_t dilation);

// The gradients of x, laid out as y, and of the weight; then those of the bias and of the history, where given.
std::vector<Tensor> causal_conv_backward(Tensor dy, Tensor x, Tensor weight, OptionalTensor bias,
                                         OptionalTensor history, OptionalTensor seq_idx, bool silu, bool channels_last,
                                         int64_t dilation);

// x is (B, C, L), and y too, with the channels innermost.
Tensor causal_conv_update(Tensor x, Tensor state, Tensor weight, OptionalTensor bias, bool silu,
                          OptionalTensor positions, OptionalTensor slots, int64_t dilation);

}  // namespace mamba3::bindings
