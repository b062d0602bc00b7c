// The card that an op runs on, and what to say when a launch on it fails.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>

#include "mamba3/plan.h"
#include "torch_binding.h"

namespace mamba3::bindings {

// While it lives, the tensor's card is the current one.
class OnCard {
 public:
  explicit OnCard(const Tensor& tensor);

  Device device;
  cudaStream_t stream;

 private:
  torch::stable::accelerator::DeviceGuard guard_;
};

// Call it while the card is still the current one.
void check_launch(const char* op, cudaError_t error);

}  // namespace mamba3::bindings
