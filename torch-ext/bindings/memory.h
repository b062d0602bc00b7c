// Every allocation of the bindings, so that running out of memory looks as it does in torch's own ops.
#pragma once

#include "torch_binding.h"

namespace mamba3::bindings {

using torch::headeronly::ScalarType;

std::vector<int64_t> compact_strides(torch::headeronly::IntHeaderOnlyArrayRef sizes);

// Compact, on the device of `like`, and of its dtype unless another is given.
Tensor empty(const Tensor& like, const std::vector<int64_t>& sizes, std::optional<ScalarType> dtype = std::nullopt);
Tensor compact_like(const Tensor& like, std::optional<ScalarType> dtype = std::nullopt);

// A view that starts `first` elements into `tensor`. It passes the dispatcher by, and nothing checks its bounds.
Tensor window(const Tensor& tensor, int64_t first, const std::vector<int64_t>& sizes,
              const std::vector<int64_t>& strides);

// Reaches Python as torch.OutOfMemoryError. Libraries that shrink a batch look for "CUDA out of memory." in it.
[[noreturn]] void throw_out_of_memory(const std::string& message);

}  // namespace mamba3::bindings
