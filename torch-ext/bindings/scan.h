// The scan for other bindings, which hold its tensors by name. The ops in torch_binding.h say what each returns.
#pragma once

#include "bindings/call.h"

namespace mamba3::bindings {

std::vector<Tensor> run_scan_forward(CallTensors call, const std::string& path, const Options& options,
                                     bool return_state, int64_t checkpoint_bytes);

struct PrefillTargets {
  OptionalTensor slots, has_state, out_slots, y;
};

// `call.state` is the pool. Returns y, or a tensor of no elements if `targets` has one to write.
Tensor run_scan_prefill(CallTensors call, const std::string& path, const Options& options, PrefillTargets targets);

// Fills in the tensors that `gradients` has. Those of v, z and the angles may have any strides; the others are compact.
void run_scan_backward(CallTensors call, const std::string& path, Options options, Tensor dy, StateTensors dfinal,
                       CallTensors gradients, OptionalTensor checkpoints);

}  // namespace mamba3::bindings
