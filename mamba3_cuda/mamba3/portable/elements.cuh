// The three types that the portable kernels compute in, and runs of four of their elements.
#pragma once

#include "common/lanes.cuh"
#include "mamba3/algebra.cuh"
#include "mamba3/portable/spec.h"

namespace mamba3::portable {

template <class T>
constexpr bool kIsWide = std::is_same_v<T, float>;

template <class T>
#if defined(__CUDA_ARCH__)
constexpr int kResidentBlocks = resident_blocks(__CUDA_ARCH__, sizeof(T));
#else
constexpr int kResidentBlocks = 1;
#endif

// What a side input or an output is if it is not float32. The float32 kernels also serve a widened bfloat16 call.
template <class T>
using Narrow = std::conditional_t<kIsWide<T>, bf16, T>;

// Four neighbouring elements, aligned as a whole.
template <class T>
__device__ __forceinline__ void load_four(float* to, const T* from) {
  if constexpr (kIsWide<T>) {
    const float4 x = *reinterpret_cast<const float4*>(from);
    to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
  } else {
    const uint2 words = *reinterpret_cast<const uint2*>(from);
    const float2 low = unpack<T>(words.x), high = unpack<T>(words.y);
    to[0] = low.x, to[1] = low.y, to[2] = high.x, to[3] = high.y;
  }
}

template <class T>
__device__ __forceinline__ void store_four(T* to, const float* x) {
  if constexpr (kIsWide<T>) {
    *reinterpret_cast<float4*>(to) = {x[0], x[1], x[2], x[3]};
  } else {
    *reinterpret_cast<uint2*>(to) = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3])};
  }
}

template <class T>
__device__ __forceinline__ void load_eight(float* to, const T* from) {
  if constexpr (kIsWide<T>) {
    load_four(to, from), load_four(to + 4, from + 4);
  } else {
    const uint4 words = *reinterpret_cast<const uint4*>(from);
    const float2 pairs[4] = {unpack<T>(words.x), unpack<T>(words.y), unpack<T>(words.z), unpack<T>(words.w)};
#pragma unroll
    for (int i = 0; i < 4; ++i) to[2 * i] = pairs[i].x, to[2 * i + 1] = pairs[i].y;
  }
}

template <class T>
__device__ __forceinline__ void store_eight(T* to, const float* x) {
  if constexpr (kIsWide<T>) {
    store_four(to, x), store_four(to + 4, x + 4);
  } else {
    *reinterpret_cast<uint4*>(to) = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]),
                                     pack<T>(x[6], x[7])};
  }
}

// As accurate as T needs.
template <class T>
__device__ __forceinline__ float gate_sigmoid(float x) {
  return kIsWide<T> ? sigmoid(x) : coarse_sigmoid(x);
}

template <class T>
__device__ __forceinline__ float gate_silu(float x) {
  return kIsWide<T> ? silu(x) : coarse_silu(x);
}

// The factor of an RMSNorm. Rows past a sequence's end are all zero, even if eps is.
__device__ __forceinline__ float norm_factor(float squares, int headdim, float eps) {
  return rsqrtf(__fdividef(squares, headdim) + fmaxf(eps, 1e-30f));
}

}  // namespace mamba3::portable
