// What the step shares with the layer's step. Its own ops are in torch_binding.h.
#pragma once

#include <initializer_list>

#include "bindings/call.h"
#include "mamba3/step/step.h"

namespace mamba3::bindings {

// What every kind of step takes besides its inputs.
struct StepTargets {
  StateTensors pool;
  OptionalTensor y, slots, out_slots, seed, cu_seqlens, ring, positions;
  int64_t window, draft;  // of the ring
};

// Whether Python has checked this call or, on this thread, one like it: with the same integer settings, the same dtype,
// device and shape of each tensor, and the same strides of those that it writes.
bool is_known(bool is_checked, std::initializer_list<int64_t> settings, const std::vector<Tensor>& tensors,
              const StepTargets& targets);

// `params` lacks only the pool and the tensors that index it.
void launch_step(step::StepParams params, const StepTargets& targets);

}  // namespace mamba3::bindings
