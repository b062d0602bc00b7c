#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

// Fills in `losses`. With `scales`, each row of `logits` becomes its gradient times that row's scale.
void cross_entropy_rows(Tensor logits, Tensor labels, OptionalTensor scales, Tensor losses, int64_t ignore_index);

}  // namespace mamba3::bindings
