// Tiles of 16-bit elements in shared memory, and the ways that warps move them into registers and back.
#pragma once

#include "common/wgmma.cuh"
#include "mamba3/hopper/schedule.h"

namespace mamba3::hopper {

using wgmma::Dense;

constexpr int kGroupThreads = 128;

// A thread's place in its warpgroup. In an accumulator it holds rows 16 warp + g + 8 h and columns 8 j + 2 c + e.
struct Place {
  int thread, warp, lane, g, c;

  __device__ __forceinline__ Place()
      : thread(threadIdx.x % kGroupThreads),
        warp(__shfl_sync(kAllLanes, thread / 32, 0)),  // the shuffle tells the compiler that it is uniform
        lane(thread % 32),
        g(lane / 4),
        c(lane % 4) {}
};

// A position in a ring of buffers, and the parity that its barriers are waited on with.
template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// Panels of 64 columns, each with the 128-byte swizzle: what TMA writes.
template <int kHeight, int kWidth = 64>
struct alignas(1024) Tile {
  static constexpr int kRowBytes = 128;
  static constexpr int kPanelBytes = kHeight * kRowBytes;
  static constexpr int kPanels = kWidth / 64;
  char bytes[kPanels * kPanelBytes];

  __device__ __forceinline__ uint32_t address() const { return ptx::shared_address(bytes); }

  static __device__ __forceinline__ uint32_t offset(int row, int column) {
    const unsigned r = row, x = column;
    return x / 64 * kPanelBytes + r * kRowBytes + (x % 64 * 2 ^ r % 8 * 16);
  }

  // Operands for step `step` of a product that sums over this tile's columns, or over its rows.
  __device__ __forceinline__ auto over_columns(int step) const {
    return wgmma::describe<Dense::kInner>(address(), step / 4 * kPanelBytes + step % 4 * 32, 16, 8 * kRowBytes, true);
  }
  __device__ __forceinline__ auto over_rows(int step) const {
    return wgmma::describe<Dense::kOuter>(address(), step * 16 * kRowBytes, kPanelBytes, 8 * kRowBytes, true);
  }

  // Where this lane points ldmatrix or stmatrix so that four registers are columns 16 block.. of an accumulator...
  __device__ __forceinline__ uint32_t fragment(const Place& at, int block) const {
    return address() + offset(16 * at.warp + at.lane % 16, 16 * block + at.lane / 16 * 8);
  }
  // ...or, with their transposing forms, of an accumulator whose columns are this tile's rows from `first_row` on.
  template <int kCount = 16>
  __device__ __forceinline__ uint32_t transposed_fragment(const Place& at, int first_row) const {
    return address() + first_row * kRowBytes +
           offset((at.lane / 16 * 8 + at.lane % 8) % kCount, 16 * at.warp + (at.lane & 8));
  }
};

// 64 rows in unswizzled 8 x 8 blocks. Each block is one packed register of a warp's accumulator, so accumulators go to
// global memory in whole lines without passing through shared memory, and come back as wgmma operands.
template <int kWidth>
struct alignas(128) BlockTile {
  static constexpr int kBlockBytes = 128;
  static constexpr int kBandBytes = kWidth / 8 * kBlockBytes;  // eight rows
  uint32_t words[8][kWidth / 8][32];

  __device__ __forceinline__ uint32_t address() const { return ptx::shared_address(words); }

  __device__ __forceinline__ auto over_columns(int step) const {
    return wgmma::describe<Dense::kInner>(address(), 2 * step * kBlockBytes, kBlockBytes, kBandBytes, false);
  }
  __device__ __forceinline__ auto over_rows(int step) const {
    return wgmma::describe<Dense::kOuter>(address(), 2 * step * kBandBytes, kBandBytes, kBlockBytes, false);
  }

  __device__ __forceinline__ uint32_t fragment(const Place& at, int block) const {
    return address() + (2 * at.warp + at.lane / 8 % 2) * kBandBytes + (2 * block + at.lane / 16) * kBlockBytes +
           at.lane % 8 * 16;
  }

  __device__ __forceinline__ void store(const Place& at, const uint32_t (&packed)[kWidth / 4]) {
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) words[2 * at.warp + i % 2][i / 2][at.lane] = packed[i];
  }
};

template <class T, int kCount>
__device__ __forceinline__ void pack_all(uint32_t (&packed)[kCount], const float (&values)[2 * kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) packed[i] = pack<T>(values[2 * i], values[2 * i + 1]);
}

// Sums `x` over the lanes that differ in the bits from kTop down to kBottom, and deals the sums out among those lanes in
// order: x[0], x[1].. become this lane's share. With too few to go round, the lanes that differ in the last bits get
// copies.
template <int kCount, int kTop = 16, int kBottom = 4>
__device__ __forceinline__ void reduce_scatter(float* x, int lane) {
  if constexpr (kTop >= kBottom) {
    if constexpr (kCount == 1) {
      x[0] += __shfl_xor_sync(kAllLanes, x[0], kTop);
    } else {
      const bool upper = lane & kTop;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float kept = upper ? x[i + kCount / 2] : x[i], sent = upper ? x[i] : x[i + kCount / 2];
        x[i] = kept + __shfl_xor_sync(kAllLanes, sent, kTop);
      }
    }
    reduce_scatter<(kCount + 1) / 2, kTop / 2, kBottom>(x, lane);
  }
}

// The sum over the four lanes that share a row of an accumulator.
__device__ __forceinline__ float row_sum(float x) {
  reduce_scatter<1, 2, 1>(&x, 0);
  return x;
}

}  // namespace mamba3::hopper
