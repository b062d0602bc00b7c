// Conversions between float and the 16-bit types, and loads and stores whose element type is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/view.h"

namespace mamba3 {

using bf16 = __nv_bfloat16;
using f16 = __half;

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kTwoPi = 6.283185307179586f;
constexpr unsigned kAllLanes = 0xffffffffu;

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, bf16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

template <class T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
  const Pair product = __hmul2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ __forceinline__ float warp_sum(float x) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) x += __shfl_xor_sync(kAllLanes, x, mask);
  return x;
}

// Two neighbouring elements, aligned as a pair.
template <class T>
__device__ __forceinline__ float2 load_pair(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return *reinterpret_cast<const float2*>(from);
  } else {
    return unpack<T>(*reinterpret_cast<const uint32_t*>(from));
  }
}

template <class T>
__device__ __forceinline__ void store_pair(T* to, float low, float high) {
  if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<float2*>(to) = {low, high};
  } else {
    *reinterpret_cast<uint32_t*>(to) = pack<T>(low, high);
  }
}

// Calls `visit` with a typed pointer to an element of a floating-point view.
template <int kDims, class Visit>
__device__ __forceinline__ void with_element(const View<kDims>& view, int64_t offset, Visit visit) {
  if (view.element == Element::kFloat32) {
    visit(static_cast<float*>(view.data) + offset);
  } else if (view.element == Element::kBFloat16) {
    visit(static_cast<bf16*>(view.data) + offset);
  } else {
    visit(static_cast<f16*>(view.data) + offset);
  }
}

// The functions below serve side inputs, which are float32 or the kernel's own type T.
// `fetch` and `decode` are a load in two halves: only the second waits for memory.
template <class T, int kDims>
__device__ __forceinline__ uint32_t fetch(const View<kDims>& view, int64_t offset) {
  if (view.element == Element::kFloat32) return static_cast<const uint32_t*>(view.data)[offset];
  return static_cast<const uint16_t*>(view.data)[offset];
}

template <class T, int kDims>
__device__ __forceinline__ float decode(const View<kDims>& view, uint32_t bits) {
  const bool wide = view.element == Element::kFloat32;
  if constexpr (std::is_same_v<T, bf16>) return __uint_as_float(bits << (wide ? 0 : 16));
  return wide ? __uint_as_float(bits) : unpack<T>(bits).x;
}

template <class T, int kDims, class... Index>
__device__ __forceinline__ float load(const View<kDims>& view, Index... index) {
  return decode<T>(view, fetch<T>(view, view.offset(index...)));
}

template <class T, int kDims, class... Index>
__device__ __forceinline__ float load_or(float absent, const View<kDims>& view, Index... index) {
  return view ? load<T>(view, index...) : absent;
}

template <class T, int kDims, class... Index>
__device__ __forceinline__ void store(float value, const View<kDims>& view, Index... index) {
  if (view.element == Element::kFloat32) {
    *view.template at<float>(index...) = value;
  } else {
    *view.template at<T>(index...) = static_cast<T>(value);
  }
}

// For any floating-point view, where speed matters little. An absent view reads as `absent` and ignores writes.
template <int kDims, class... Index>
__device__ __forceinline__ float read_or(float absent, const View<kDims>& view, Index... index) {
  if (view) with_element(view, view.offset(index...), [&](const auto* from) { absent = static_cast<float>(*from); });
  return absent;
}

template <int kDims, class... Index>
__device__ __forceinline__ void write(float value, const View<kDims>& view, Index... index) {
  if (view) with_element(view, view.offset(index...), [&](auto* to) { *to = value; });
}

template <int kDims, class... Index>
__device__ __forceinline__ int64_t load_index(const View<kDims>& view, Index... index) {
  if (view.element == Element::kInt32) return *view.template at<int32_t>(index...);
  return *view.template at<int64_t>(index...);
}

}  // namespace mamba3
