#if defined(CUDA_KERNEL)
#include "bindings/tensors.h"

#include <torch/csrc/stable/ops.h>

namespace mamba3::bindings {

Element element_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return Element::kFloat32;
    case ScalarType::BFloat16:
      return Element::kBFloat16;
    case ScalarType::Half:
      return Element::kFloat16;
    case ScalarType::Int:
      return Element::kInt32;
    case ScalarType::Long:
      return Element::kInt64;
    case ScalarType::Bool:
      return Element::kBool;
    default:
      throw std::invalid_argument("mamba3: no kernel takes a tensor of this dtype");
  }
}

DType dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  return type == ScalarType::BFloat16 ? DType::kBFloat16
         : type == ScalarType::Half   ? DType::kFloat16
         : type == ScalarType::Float  ? DType::kFloat32
                                      : DType::kFloat64;
}

Rows rows_of(const OptionalTensor& tensor) {
  return view_with_axes(tensor, {true, true, has_axes(tensor, 5), true, true});
}

bool has_aligned_rows(const Tensor& tensor, int elements) {
  if (tensor.numel() == 0) return true;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) {
    if (sizes[axis] > 1 && (strides[axis] == 0 || strides[axis] % elements != 0)) return false;
  }
  return strides.back() == 1 &&
         reinterpret_cast<uintptr_t>(tensor.data_ptr()) % (elements * tensor.element_size()) == 0;
}

Tensor compact_copy(const Tensor& tensor, std::optional<ScalarType> dtype) {
  Tensor copy = compact_like(tensor, dtype);
  torch::stable::copy_(copy, tensor);
  return copy;
}

Tensor with_aligned_rows(const Tensor& tensor, int elements) {
  return has_aligned_rows(tensor, elements) ? tensor : compact_copy(tensor);
}

}  // namespace mamba3::bindings
#endif
