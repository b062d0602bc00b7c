// The layer's decode step, from `in_proj`'s output to `out_proj`'s input.
#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

// `tensors` holds the projection, (B, width) or (B, S, width), and then the tensors of a Mixer in their order.
void layer_step(std::vector<Tensor> tensors, int64_t headdim, int64_t ngroups, int64_t num_angles, bool is_mimo,
                bool has_norm, bool softplus_rate, double B_eps, double C_eps, double norm_eps, double A_floor,
                Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots, OptionalTensor out_slots,
                OptionalTensor seed, OptionalTensor cu_seqlens, OptionalTensor ring, OptionalTensor positions,
                int64_t window, int64_t draft);

// The same for unchecked arguments: false, with nothing done, unless `layer_step` has had their like on this thread.
bool repeat_layer_step(std::vector<Tensor> tensors, int64_t headdim, int64_t ngroups, int64_t num_angles, bool is_mimo,
                       bool has_norm, bool softplus_rate, double B_eps, double C_eps, double norm_eps, double A_floor,
                       Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots,
                       OptionalTensor out_slots, OptionalTensor seed, OptionalTensor cu_seqlens, OptionalTensor ring,
                       OptionalTensor positions, int64_t window, int64_t draft);

}  // namespace mamba3::bindings
