// Between torch's tensors and the kernels' views. The Python layer has checked shapes, dtypes and devices.
#pragma once

#include <algorithm>
#include <optional>

#include "bindings/memory.h"
#include "mamba3/api.h"

namespace mamba3::bindings {

Element element_of(const Tensor& tensor);
DType dtype_of(const Tensor& tensor);

template <int kDims>
View<kDims> view_of(const OptionalTensor& tensor) {
  if (!tensor) return {};
  STD_TORCH_CHECK(tensor->dim() == kDims, "mamba3: expected a tensor of ", kDims, " axes, got ", tensor->dim());
  View<kDims> view{.data = tensor->data_ptr(), .element = element_of(*tensor)};
  const auto sizes = tensor->sizes(), strides = tensor->strides();
  for (int axis = 0; axis < kDims; ++axis) view.stride[axis] = sizes[axis] == 1 ? 0 : strides[axis];
  return view;
}

// The tensor's axes become those of the view for which `has_axis` holds. The others broadcast.
template <int kDims>
View<kDims> view_with_axes(const OptionalTensor& tensor, const bool (&has_axis)[kDims]) {
  if (!tensor) return {};
  const auto sizes = tensor->sizes(), strides = tensor->strides();
  STD_TORCH_CHECK(std::ssize(sizes) == std::ranges::count(has_axis, true), "mamba3: a tensor has the wrong axes");
  View<kDims> view{.data = tensor->data_ptr(), .element = element_of(*tensor)};
  for (int axis = 0, own = 0; axis < kDims; own += has_axis[axis++]) {
    if (has_axis[axis] && sizes[own] != 1) view.stride[axis] = strides[own];
  }
  return view;
}

inline bool has_axes(const OptionalTensor& tensor, int count) { return tensor && tensor->dim() == count; }

// A tensor of four axes gains a rank axis of length 1.
Rows rows_of(const OptionalTensor& tensor);

// Whether the last axis is dense, and each row starts at a multiple of `elements`.
bool has_aligned_rows(const Tensor& tensor, int elements);

Tensor compact_copy(const Tensor& tensor, std::optional<ScalarType> dtype = std::nullopt);

// The tensor itself if its rows are aligned, and otherwise a compact copy.
Tensor with_aligned_rows(const Tensor& tensor, int elements);

}  // namespace mamba3::bindings
