// The layer between its two projections. Each op is the scan's op of the same name, with y of shape (B, S, H, P).
// The bits of `present` say which of the projection, the tensors of Mixer and the initial state are in `tensors`.
#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

std::vector<Tensor> layer_forward(std::vector<Tensor> tensors, int64_t present, OptionalTensor starts,
                                  OptionalTensor cu_seqlens, std::string path, bool tf32, int64_t headdim,
                                  int64_t ngroups, int64_t num_angles, double B_eps, double C_eps, double norm_eps,
                                  double A_floor, bool softplus_A, bool return_state, bool batch_invariant,
                                  int64_t checkpoint_bytes);

std::vector<Tensor> layer_backward(std::vector<Tensor> tensors, int64_t present, OptionalTensor starts,
                                   OptionalTensor cu_seqlens, std::string path, bool tf32, int64_t headdim,
                                   int64_t ngroups, int64_t num_angles, double B_eps, double C_eps, double norm_eps,
                                   double A_floor, bool softplus_A, int64_t wanted, Tensor dy, OptionalTensor dangle,
                                   OptionalTensor dssm, OptionalTensor dk, OptionalTensor dv,
                                   OptionalTensor checkpoints);

Tensor layer_prefill(std::vector<Tensor> tensors, int64_t present, OptionalTensor starts, OptionalTensor cu_seqlens,
                     std::string path, bool tf32, int64_t headdim, int64_t ngroups, int64_t num_angles, double B_eps,
                     double C_eps, double norm_eps, double A_floor, bool softplus_A, Tensor angle, Tensor ssm, Tensor k,
                     Tensor v, OptionalTensor slots, OptionalTensor has_state, OptionalTensor out_slots,
                     OptionalTensor y, bool batch_invariant);

}  // namespace mamba3::bindings
