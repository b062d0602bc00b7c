// How the clock reads its inputs, which have any strides, and are float32 or the kernel's own type.
#pragma once

#include "common/numeric.cuh"
#include "common/ptx_sm80.cuh"
#include "mamba3/api.h"

namespace mamba3::hopper {

// The tokens that one head sees from a tile's first to the end of the sequence.
struct Stretch {
  int row, head, token, remaining;
};

// The tokens of one head in a side input.
struct Timeline {
  template <int kDims>
  __device__ __forceinline__ Timeline(const View<kDims>& view, int token_axis, int64_t offset)
      : shift(view.element == Element::kFloat32 ? 2 : 1),
        pitch(uint32_t(view.stride[token_axis]) << shift),
        first(static_cast<const char*>(view.data) + (offset << shift)) {}

  // Of (B, H, S).
  __device__ __forceinline__ Timeline(const View<3>& view, const Stretch& tile)
      : Timeline(view, 2, view.offset(tile.row, tile.head)) {}

  __device__ __forceinline__ const char* operator[](uint32_t token) const { return ptx::displace(first, pitch, token); }
  __device__ __forceinline__ bool is_wide() const { return shift == 2; }

  int shift;
  uint32_t pitch;
  const char* first;
};

struct Timelines {
  Timeline adt, dt, trap, angle;

  __device__ __forceinline__ Timelines(const Inputs& in, const Stretch& tile, int own_angle)
      : adt(in.adt, tile),
        dt(in.dt, tile),
        trap(in.trap, tile),
        angle(in.angles, 1, in.angles.offset(tile.row, 0, tile.head, own_angle)) {}
};

// A thread's kCount neighbouring tokens of a Timeline, in two halves: `fetch` only starts the loads. Past the end of
// the sequence they are zero, so that those tokens neither decay, turn nor add.
template <class T, int kCount>
class Run {
 public:
  // `count` of them exist.
  __device__ __forceinline__ void fetch(const Timeline& line, int token, int count) {
    const auto fetch_as = [&]<class Bits>(Bits, uint32_t (&bits)[kCount], bool wanted) {
      // Each address comes from the last. ptxas would keep the multiples of the pitch in registers.
      const char* from = line[token];
#pragma unroll
      for (int i = 0; i < kCount; ++i, from = ptx::displace(from, line.pitch, 1))
        bits[i] = ptx::load_global_if<Bits>(wanted && i < count, from);
    };
    if constexpr (kBranches) {
      line.is_wide() ? fetch_as(uint32_t{}, bits_, true) : fetch_as(uint16_t{}, bits_, true);
    } else {
      fetch_as(uint32_t{}, bits_, line.is_wide()), fetch_as(uint16_t{}, narrow_bits_, !line.is_wide());
    }
  }

  // Of float32 tokens that are kPitch elements apart.
  template <int kPitch>
  __device__ __forceinline__ void fetch_floats(const Timeline& line, int token, int count) {
    const uint32_t* first = reinterpret_cast<const uint32_t*>(ptx::displace(line.first, token, kPitch * sizeof(float)));
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits_[i] = ptx::load_global_if<uint32_t>(i < count, first + i * kPitch);
  }

  __device__ __forceinline__ float fetched_float(int i) const { return __uint_as_float(bits_[i]); }

  template <int kDims>
  __device__ __forceinline__ float fetched(const View<kDims>& view, int i) const {
    return kBranches ? decode<T>(view, bits_[i])
                     : __uint_as_float(bits_[i] + __float_as_uint(unpack<T>(narrow_bits_[i]).x));
  }

 private:
  // Without a branch, each dtype has its own register. Given one, the second load would wait for the first.
  static constexpr bool kBranches = kCount > 1;

  uint32_t bits_[kCount], narrow_bits_[kCount] = {};
};

}  // namespace mamba3::hopper
