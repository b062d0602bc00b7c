// Ops that only allocate or view, as the bindings do. Their own ops need a card.
#include <torch/csrc/stable/library.h>

#include "bindings/memory.cpp"

torch::stable::Tensor allocate(torch::stable::Tensor like, int64_t count) {
  return mamba3::bindings::empty(like, {count}, like.scalar_type());
}

torch::stable::Tensor second_column(torch::stable::Tensor matrix) {
  return mamba3::bindings::window(matrix, 1, {matrix.size(0)}, {matrix.stride(0)});
}

STABLE_TORCH_LIBRARY(allocation_probe, m) {
  m.def("allocate(Tensor like, int count) -> Tensor");
  m.def("second_column(Tensor(a) matrix) -> Tensor(a)");
}

STABLE_TORCH_LIBRARY_IMPL(allocation_probe, CPU, m) {
  m.impl("allocate", TORCH_BOX(&allocate));
  m.impl("second_column", TORCH_BOX(&second_column));
}
