#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

Tensor multiply_few(Tensor x, Tensor weight, bool is_gated);

}  // namespace mamba3::bindings
