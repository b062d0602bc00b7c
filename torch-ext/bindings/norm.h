// All tensors are (tokens, groups, group size), the parameters with one token. The size is a multiple of 4.
#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

// y and, if it has a dtype, the residual stream. If `centered`, this is LayerNorm.
std::vector<Tensor> rms_norm(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor z, OptionalTensor residual,
                             std::optional<torch::headeronly::ScalarType> stream_dtype, int64_t true_size, double eps,
                             bool norm_before_gate, bool centered);

// The gradients of x and of the weight; then of the bias and z, where given; then dx again in the dtype of `sum`.
std::vector<Tensor> rms_norm_backward(Tensor dy, OptionalTensor dsum, Tensor sum, Tensor weight, OptionalTensor bias,
                                      OptionalTensor z, bool wants_dresidual, int64_t true_size, double eps,
                                      bool norm_before_gate, bool centered);

}  // namespace mamba3::bindings
