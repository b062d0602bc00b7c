// 64 x 64 matrices as four warps hold them, and their products. A warp has 16 rows, in blocks of 16 columns. Element i
// of a thread's 32 is in row 16 warp + g + 8 (i / 2 % 2) and column 8 (i / 4) + 2 c + i % 2.
#pragma once

#include "common/lanes.cuh"
#include "mamba3/algebra.cuh"
#include "mamba3/fragments/spec.h"

namespace mamba3::fragments {

constexpr int kBlocks = kRows / 16;  // along either side

struct Place {
  uint32_t thread = kept(threadIdx.x % kThreads), warp = uniform(threadIdx.x % kThreads / 32), lane = thread % 32;
  uint32_t g = lane / 4, c = lane % 4;
  // Where the lane points ldmatrix in a block: at its four 8 x 8 matrices in order, or with the middle two exchanged.
  uint32_t straight = 16 * lane, crossed = kept(16 * (lane / 8 % 2 * 16 + lane / 16 * 8 + lane % 8));
};

// With its address in a register. From sm_90 on, each use would otherwise read a special register.
template <class Memory>
__device__ __forceinline__ Memory& shared_memory() {
  extern __shared__ __align__(128) char dynamic_memory[];
#if __CUDA_ARCH__ < 900
  return *reinterpret_cast<Memory*>(dynamic_memory);
#else
  return *static_cast<Memory*>(__cvta_shared_to_generic(uniform(ptx::shared_address(dynamic_memory))));
#endif
}

// Of an array in global memory. Numbers of tiles and records fit 32 bits, so this is one instruction.
template <class Object>
__device__ __forceinline__ Object& element_at(const void* first, uint32_t index, uint32_t bytes_apart) {
  return *reinterpret_cast<Object*>(static_cast<char*>(const_cast<void*>(first)) + uint64_t{index} * bytes_apart);
}

// A thread's eight elements of a block, rounded. As it stands, it is a left operand.
struct alignas(16) Fragment {
  uint32_t words[4];

  template <class T>
  static __device__ __forceinline__ Fragment of(const float* x) {
    return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
  }

  // One block of the accumulator whose element i is element(i).
  template <class T, class Element>
  static __device__ __forceinline__ Fragment of(int block, Element element) {
    const auto word = [&](int k) { return pack<T>(element(8 * block + k), element(8 * block + k + 1)); };
    return {word(0), word(2), word(4), word(6)};
  }

  template <class T>
  __device__ __forceinline__ float get(int i) const {
    const float2 pair = unpack<T>(words[i / 2 % 4]);
    return i % 2 ? pair.y : pair.x;
  }
};

using Fragments = Fragment[kBlocks];
using Accumulator = float[8 * kBlocks];

// Block `block` of d += left right
template <class T>
__device__ __forceinline__ void multiply(float* d, int block, const Fragment& left, const Fragment& right) {
#pragma unroll
  for (int octet = 0; octet < 2; ++octet) {
    ptx::multiply_warp<std::is_same_v<T, bf16>>(*reinterpret_cast<float (*)[4]>(d + 8 * block + 4 * octet), left.words,
                                                right.words[2 * octet], right.words[2 * octet + 1]);
  }
}

// In shared or global memory. Each register of a warp's Fragment is one 8 x 8 matrix of 128 contiguous bytes, so stores
// fill whole lines, and ldmatrix meets no bank conflict without a swizzle. wgmma reads this layout too.
struct alignas(16) Tile {
  struct Band {
    uint32_t words[kBlocks][4][32];
  } bands[kWarps];

  __device__ __forceinline__ void store(int block, const Fragment& fragment, const Place& at) {
    store(at.warp, block, fragment, at);
  }
  __device__ __forceinline__ void store(int band, int block, const Fragment& fragment, const Place& at) {
#pragma unroll
    for (int i = 0; i < 4; ++i) bands[band].words[block][i][at.lane] = fragment.words[i];
  }

  // One block as an operand. "Over rows" is for a product that sums over this tile's rows.
  __device__ __forceinline__ Fragment left_over_columns(int band, int block, const Place& at) const {
    return load<false>(band, block, at.straight);
  }
  __device__ __forceinline__ Fragment left_over_rows(int band, int block, const Place& at) const {
    return load<true>(band, block, at.crossed);
  }
  __device__ __forceinline__ Fragment right_over_columns(int band, int block, const Place& at) const {
    return load<false>(band, block, at.crossed);
  }
  __device__ __forceinline__ Fragment right_over_rows(int band, int block, const Place& at) const {
    return load<true>(band, block, at.straight);
  }

 private:
  template <bool kTranspose>
  __device__ __forceinline__ Fragment load(int band, int block, uint32_t lane_offset) const {
    Fragment fragment;
    ptx::load_matrices<kTranspose>(fragment.words, ptx::shared_address(bands[band].words[block]) + lane_offset);
    return fragment;
  }
};
static_assert(sizeof(Tile) == kTileBytes);

// Starts a copy from global to shared memory, which kCopiers threads share. `index` tells them apart.
template <int kCopiers, class Object>
__device__ __forceinline__ void copy_async(Object& to, const Object& from, uint32_t index) {
  static_assert(sizeof(Object) % 16 == 0);
  constexpr int kVectors = sizeof(Object) / 16;
#pragma unroll
  for (int first = 0; first < kVectors; first += kCopiers) {
    if (first + kCopiers > kVectors && first + index >= kVectors) break;
    ptx::copy_async<16>(reinterpret_cast<uint4*>(&to) + index + first,
                        reinterpret_cast<const uint4*>(&from) + index + first);
  }
}

// Where the columns of an accumulator are the rows of a tile, they go through the tokens rank after rank. So the ranks
// of a token meet in one thread.
template <int R>
struct Columns {
  static_assert(R == 1 || R == 2 || R == 4 || R == 8, "a rank has whole octets of columns");
  static constexpr int kTokens = kRows / R, kOctets = kTokens / 8;
  static constexpr int kOwn = 2 * kOctets;   // a thread's tokens
  static constexpr int kPerRank = 2 * kOwn;  // its elements

  // Of element i: which of the thread's tokens, which rank, and which of its two rows.
  static constexpr int own(int i) { return i / 4 % kOctets * 2 + i % 2; }
  static constexpr int rank(int i) { return i / kPerRank; }
  static constexpr int half(int i) { return i / 2 % 2; }
  // The element of the first of those rows. The second's comes two later.
  static constexpr int index(int rank, int own) { return rank * kPerRank + own / 2 * 4 + own % 2; }
};

// Which token of the tile a thread's own one is.
constexpr int token_of(int own, int c) { return own / 2 * 8 + 2 * c + own % 2; }

// A number for each of the thread's tokens. Indexed like an accumulator.
template <int R>
struct TokenFactors {
  float own[Columns<R>::kOwn];

  __device__ __forceinline__ TokenFactors(const float* by_token, const Place& at) {
#pragma unroll
    for (int i = 0; i < Columns<R>::kOwn; i += 2) {
      const float2 pair = load_pair(by_token + 2 * at.c + token_of(i, 0));
      own[i] = pair.x, own[i + 1] = pair.y;
    }
  }

  __device__ __forceinline__ float operator[](int i) const { return own[Columns<R>::own(i)]; }
};

// A number for each rank and each of the thread's two rows. Indexed like an accumulator.
template <int R>
struct alignas(R == 1 ? 8 : 16) RowFactors {
  float by_rank[R][2];

  __device__ __forceinline__ float operator[](int i) const { return by_rank[Columns<R>::rank(i)][Columns<R>::half(i)]; }
};

// Those of all threads. Each warp reads only its own part.
template <int R>
struct alignas(16) RowTable {
  RowFactors<R> parts[kWarps][8];

  __device__ __forceinline__ RowFactors<R> own(const Place& at) const { return (&parts[0][0])[at.thread / 4]; }
};

// The sum over the four lanes that share a row.
__device__ __forceinline__ float row_sum(float x) { return lane_sum<1, 2>(x); }

}  // namespace mamba3::fragments
