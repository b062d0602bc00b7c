// An op that only allocates, as the bindings do. Their own ops need a card.
#include <torch/csrc/stable/library.h>

#include "bindings/memory.cpp"

torch::stable::Tensor allocate(torch::stable::Tensor like, int64_t count) {
  return mamba3::bindings::empty(like, {count});
}

STABLE_TORCH_LIBRARY(allocation_probe, m) { m.def("allocate(Tensor like, int count) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(allocation_probe, CPU, m) { m.impl("allocate", TORCH_BOX(&allocate)); }
