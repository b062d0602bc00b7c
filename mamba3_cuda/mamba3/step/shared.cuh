// The block's shared memory: copying the small inputs into it, and reading them there.
#pragma once

#include "mamba3/step/place.cuh"

namespace mamba3::step {

extern __shared__ __align__(kVectorBytes) char shared[];

__device__ __forceinline__ Sums& sums() { return *reinterpret_cast<Sums*>(shared); }

__device__ __forceinline__ Operands& operands(const Program& p, unsigned rank, unsigned panel) {
  return reinterpret_cast<Operands*>(shared + sizeof(Sums))[rank / kGroupRanks * p.geometry.panels + panel];
}

// A warp takes a copy at a time. They have landed after ptx::wait_for_copies and a barrier.
__device__ __forceinline__ void start_copies(const Program& p, const Head& at, const Slot& slot, unsigned token) {
  const unsigned warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  const unsigned begin = token ? p.token_copies_begin : 0, end = token ? p.token_copies_end : p.copy_count;
#pragma unroll 1
  for (unsigned index = begin + warp; index < end; index += blockDim.x / 32) {
    const Copy copy = p.copies[index];
    const char* start = copy.data + (copy.by_slot ? slot.index : at.batch) * copy.sequence_stride +
                        (copy.by_group ? at.group : at.head) * copy.head_stride + token * copy.token_stride;
#pragma unroll 1
    for (unsigned piece = threadIdx.x % 32; piece < copy.count; piece += 32) {
      const auto each_row = [&](auto move) {
        const char* from = start + piece * copy.piece_stride;
        char* to = shared + copy.to + piece * copy.piece_bytes;
        unsigned left = copy.rows;
#pragma unroll 1
        do {
          move(to, from);
          from += copy.row_stride, to += copy.pitch;
        } while (--left);
      };
      if (copy.piece_bytes == kVectorBytes) {
        each_row(ptx::copy_async<kVectorBytes>);
      } else if (copy.piece_bytes == 4) {
        each_row(ptx::copy_async<4>);
      } else {
        // No asynchronous copy is this small.
        each_row([](void* to, const void* from) { *static_cast<uint16_t*>(to) = *static_cast<const uint16_t*>(from); });
      }
    }
  }
}

// An input in shared memory, which is float32 or T.
template <class T>
class Landed {
 public:
  __device__ __forceinline__ Landed(const Program& p, Input input)
      : start_(shared + p.landings[input].offset),
        bytes_(input >= kQ && input <= kV ? sizeof(T) : p.landings[input].element_bytes) {}

  __device__ __forceinline__ explicit operator bool() const { return bytes_ != 0; }

  __device__ __forceinline__ float get_or(float absent, unsigned index) const {
    const char* from = start_ + index * bytes_;
    if (bytes_ == 4) absent = *reinterpret_cast<const float*>(from);
    if (sizeof(T) == 2 && bytes_ == 2) absent = static_cast<float>(*reinterpret_cast<const T*>(from));
    return absent;
  }

  __device__ __forceinline__ float operator[](unsigned index) const { return get_or(0.f, index); }

  __device__ __forceinline__ void set(unsigned index, float value) const { put(start_ + index * bytes_, value); }

  // Stores in the input's dtype, anywhere.
  __device__ __forceinline__ void put(void* to, float value) const {
    if (sizeof(T) == 4 || bytes_ == 4) {
      *static_cast<float*>(to) = value;
    } else {
      *static_cast<T*>(to) = static_cast<T>(value);
    }
  }

  __device__ __forceinline__ int bytes() const { return bytes_; }

 private:
  char* const start_;
  const int bytes_;
};

}  // namespace mamba3::step
