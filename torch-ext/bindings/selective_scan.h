// The functions behind the ops of Mamba-1's scan and of the Mamba-1 and Mamba-2 step.
#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

// y, the last state and the checkpoints. B and C are each (batch, G, N, L) or a constant (dim, N).
std::tuple<Tensor, Tensor, Tensor> selective_forward(Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C,
                                                     OptionalTensor D, OptionalTensor z, OptionalTensor delta_bias,
                                                     OptionalTensor initial_state, bool delta_softplus,
                                                     bool keep_checkpoints, OptionalTensor seq_idx,
                                                     OptionalTensor cu_seqlens);

// A gradient for each input that is present.
std::vector<Tensor> selective_backward(Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, OptionalTensor D,
                                       OptionalTensor z, OptionalTensor delta_bias, OptionalTensor initial_state,
                                       bool delta_softplus, Tensor checkpoints, Tensor dy, OptionalTensor dlast,
                                       OptionalTensor seq_idx, OptionalTensor cu_seqlens);

// The tensors have the axes that the caller of `selective_state_update` gave them.
Tensor selective_update(Tensor state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, OptionalTensor D,
                        OptionalTensor z, OptionalTensor dt_bias, bool dt_softplus, OptionalTensor state_batch_indices);

}  // namespace mamba3::bindings
