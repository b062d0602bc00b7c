// Tiles of 16-bit elements in shared memory, and the ways that warps move them into registers and back.
#pragma once

#include "common/lanes.cuh"
#include "common/wgmma.cuh"
#include "mamba3/hopper/spec.h"

namespace mamba3::hopper {

using wgmma::Dense;

constexpr int kGroupThreads = 128, kGroupWarps = kGroupThreads / 32;
static_assert(kRows == 16 * kGroupWarps && kChannels == kRows, "either is the 64 rows of a wgmma accumulator");

// Of a struct in shared memory.
template <class Struct>
__device__ __forceinline__ Struct uniform_copy(const Struct& from) {
  static_assert(alignof(Struct) == 8);
  uint32_t words[sizeof(Struct) / 4];
#pragma unroll
  for (int i = 0; i < sizeof(Struct) / 4; i += 2) ptx::load_shared<2>(words + i, ptx::shared_address(&from) + 4 * i);
#pragma unroll
  for (uint32_t& word : words) word = uniform(word);
  Struct copy;
  memcpy(&copy, words, sizeof(Struct));
  return copy;
}

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return *static_cast<Shared*>(__cvta_shared_to_generic(uniform(ptx::shared_address(memory))));
}

// A thread's place in its warpgroup. In an accumulator it holds rows 16 warp + g + 8 h and columns 8 j + 2 c + e.
struct Place {
  uint32_t thread = kept(threadIdx.x) % kGroupThreads, warp = uniform(threadIdx.x / 32 % 4), lane = thread % 32;
  uint32_t g = lane / 4, c = lane % 4;
};

// A barrier for each buffer of a ring, through which use number `turn` of the ring goes.
template <int kStages>
struct Ring {
  ptx::Barrier barriers[kStages];

  __device__ __forceinline__ void init_for_warps(int warps) {
    for (ptx::Barrier& barrier : barriers) barrier.init_for_warps(warps);
  }
  __device__ __forceinline__ void init_for_copies(int threads) {
    for (ptx::Barrier& barrier : barriers) barrier.init_for_copies(threads);
  }

  __device__ __forceinline__ ptx::Barrier& operator[](uint32_t turn) { return barriers[turn % kStages]; }
  __device__ __forceinline__ void wait(uint32_t turn) { (*this)[turn].wait(turn / kStages % 2); }

  __device__ __forceinline__ bool test(uint32_t turn) { return (*this)[turn].test(turn / kStages % 2); }

  // Waits for the use `back` turns before, if there was one.
  template <int kBack>
  __device__ __forceinline__ void wait_before(uint32_t turn) {
    static_assert(kBack <= kStages, "further back, the parity could be that of a later use");
    wait(turn + 2 * kStages - kBack);
  }
};

// Panels of 64 columns, each with the 128-byte swizzle: what TMA writes.
template <int kHeight, int kWidth = 64>
struct alignas(1024) Tile {
  static_assert(kHeight % 8 == 0 && kWidth % 64 == 0, "the swizzle repeats after 8 rows of 128 bytes");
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

  // Where this lane points ldmatrix or stmatrix so that four registers are the first 16 columns of an accumulator...
  static __device__ __forceinline__ uint32_t fragment(const Place& at) {
    return kept(offset(16 * at.warp + at.lane % 16, at.lane / 16 * 8));
  }
  // ...and how that moves on to the columns from 16 `block`.
  __device__ __forceinline__ uint32_t at_block(uint32_t fragment, uint32_t block) const {
    return address() + block / 4 * kPanelBytes + (fragment ^ block % 4 * 32);
  }

  // The same for their transposing forms, and an accumulator whose columns are this tile's rows.
  static __device__ __forceinline__ uint32_t transposed_fragment(const Place& at) {
    return kept(offset(at.lane / 16 * 8 + at.lane % 8, 16 * at.warp + (at.lane & 8)));
  }
  __device__ __forceinline__ uint32_t at_row(uint32_t fragment, int row) const {
    return address() + row * kRowBytes + fragment;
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

  __device__ __forceinline__ auto over_rows(int step) const {
    return wgmma::describe<Dense::kOuter>(address(), 2 * step * kBandBytes, kBandBytes, kBlockBytes, false);
  }

  static __device__ __forceinline__ uint32_t fragment(const Place& at) {
    return kept((2 * at.warp + at.lane / 8 % 2) * kBandBytes + at.lane / 16 * kBlockBytes + at.lane % 8 * 16);
  }
  __device__ __forceinline__ uint32_t at_block(uint32_t fragment, int block) const {
    return address() + 2 * block * kBlockBytes + fragment;
  }

  static __device__ __forceinline__ uint32_t transposed_fragment(const Place& at) {
    return kept(at.lane / 16 * kBandBytes + (2 * at.warp + at.lane / 8 % 2) * kBlockBytes + at.lane % 8 * 16);
  }
  __device__ __forceinline__ uint32_t at_row(uint32_t fragment, int row) const {
    return address() + row / 8 * kBandBytes + fragment;
  }

  // `slot` is the lane's place in each block.
  template <int kFirst = 0, int kEnd = kWidth / 4>
  __device__ __forceinline__ void store(const Place& at, uint32_t slot, const uint32_t (&packed)[kWidth / 4]) {
    uint32_t* first = &words[2 * at.warp][0][slot];
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) first[(i % 2 * kBandBytes + i / 2 * kBlockBytes) / 4] = packed[i];
  }
};

template <class T, int kCount>
__device__ __forceinline__ void pack_all(uint32_t (&packed)[kCount], const float (&values)[2 * kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) packed[i] = pack<T>(values[2 * i], values[2 * i + 1]);
}

// The sum over the four lanes that share a row of an accumulator.
__device__ __forceinline__ float row_sum(float x) {
  reduce_scatter<1, 2, 1>(&x, 0);
  return x;
}

}  // namespace mamba3::hopper
