// A strided tensor as a kernel sees it. No CUDA in here: the bindings fill these in.
#pragma once

#include <cstdint>

#include "common/dtype.h"

namespace mamba3 {

template <int kDims>
struct View {
  void* data = nullptr;        // null: the argument is absent
  int64_t stride[kDims] = {};  // in elements; 0 along an axis of length 1, so that it broadcasts
  Element element = Element::kFloat32;

  constexpr explicit operator bool() const { return data != nullptr; }

  // Axes left out at the end have index 0.
  template <class... Index>
  constexpr int64_t offset(Index... index) const {
    static_assert(sizeof...(index) <= kDims);
    int axis = 0;
    int64_t sum = 0;
    ((sum += static_cast<int64_t>(index) * stride[axis++]), ...);
    return sum;
  }

  template <class T, class... Index>
  constexpr T* at(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }
};

template <class Integer>
constexpr Integer ceil_div(Integer a, Integer b) {
  return a / b + (a % b != 0);
}

}  // namespace mamba3
