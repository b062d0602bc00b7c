// Where the sequences of a call lie. A dense batch and packed input look the same from here on.
#pragma once

#include "common/numeric.cuh"
#include "mamba3/api.h"

namespace mamba3 {

struct Sequence {
  int index;
  int row;         // of the batch
  int begin, end;  // tokens

  __device__ __forceinline__ int length() const { return end - begin; }
};

struct Sequences {
  const Shape& shape;
  const View<1>& cu_seqlens;

  // Clamped, so that no value in cu_seqlens can lead outside the tensors.
  __device__ __forceinline__ int bound(int index) const {
    return static_cast<int>(min(max(load_index(cu_seqlens, index), int64_t{0}), shape.seqlen));
  }

  __device__ __forceinline__ Sequence operator[](int index) const {
    if (!shape.packed) return {index, index, 0, static_cast<int>(shape.seqlen)};
    const int begin = bound(index);
    return {index, 0, begin, max(begin, bound(index + 1))};
  }

  // The last packed sequence that satisfies `holds(index, begin)`, or the first if none does. There must be one.
  template <class Predicate>
  __device__ __forceinline__ Sequence last_where(Predicate holds) const {
    int low = 0, high = static_cast<int>(shape.sequences);
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      (holds(middle, bound(middle)) ? low : high) = middle;
    }
    return (*this)[low];
  }
};

}  // namespace mamba3
