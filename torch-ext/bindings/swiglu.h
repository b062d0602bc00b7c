#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

Tensor swiglu_forward(Tensor x);
Tensor swiglu_backward(Tensor dy, Tensor x);

}  // namespace mamba3::bindings
