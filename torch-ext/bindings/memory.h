// Every allocation of the bindings, so that running out of memory looks as it does in torch's own ops.
#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

using torch::headeronly::ScalarType;

// Compact, on the device of `like`, and of its dtype unless another is given.
Tensor empty(const Tensor& like, const std::vector<int64_t>& sizes, std::optional<ScalarType> dtype = std::nullopt);
Tensor compact_like(const Tensor& like, std::optional<ScalarType> dtype = std::nullopt);

// Reaches Python as torch.OutOfMemoryError. Libraries that shrink a batch look for "CUDA out of memory." in it.
[[noreturn]] void throw_out_of_memory(const std::string& message);

}  // namespace mamba3::bindings
