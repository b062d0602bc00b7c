// Making Q' and K', a panel at a time. Rows are along N and columns are the tile's rows, and a thread's two rows are
// one rotary pair. So a thread has one angle and makes its own cos and sin, and a bias is two numbers for each rank.
// The sweeps and the gradient kernel both use this, and so get the same bits.
#pragma once

#include "mamba3/fragments/key_tile.cuh"
#include "mamba3/scan/schedule.h"

namespace mamba3::fragments {

enum Side { kQuerySide, kKeySide };

// The pair that a thread has in a panel, and the columns of N that its two rows are. Those of padding come after N.
constexpr int angle_of(int panel, uint32_t thread) { return kBlockAngles * panel + thread / 4; }

__device__ __forceinline__ int column_of(const Shape& shape, const Options& options, int angle, int half) {
  const int2 columns = pair_columns(angle, shape.d_state, options.interleaved || 2 * angle >= shape.d_state);
  return half ? columns.y : columns.x;
}

// Calls visit(low, high) with the two elements of each of the thread's pairs.
template <class Visit>
__device__ __forceinline__ void for_each_pair(Visit visit) {
#pragma unroll
  for (int i = 0; i < 16; ++i) visit(i / 2 * 4 + i % 2, i / 2 * 4 + i % 2 + 2);
}

// The rates of one panel's shared angles over a tile, as arrange.cu lays them out: by octet of tokens, and thread.
__device__ __forceinline__ float2* arranged_rates(const Arranged& arranged, int turned_panels, uint32_t tile, int panel,
                                                  int tokens) {
  return &element_at<float2>(arranged.rates, tile * turned_panels + panel, sizeof(float) * kBlockAngles * tokens);
}

// A strand's parameters, as arrange.cu lays them out: float32, with the absent ones filled in.
template <int R>
struct Weights {
  RowTable<R> biases[kMostPanels][2];  // by Side
  RowTable<R> mimo_v, mimo_z;
  RowTable<R> out;   // mimo_o norm_weight
  RowTable<1> skip;  // D

  static __device__ __forceinline__ const Weights& of(const Arranged& arranged, const Shape& shape, int head,
                                                      int slice) {
    static_assert(sizeof(Weights) == sizeof(float) * weight_count(R));
    return reinterpret_cast<const Weights*>(arranged.weights)[head * slices(shape) + slice];
  }
};

// The radians per unit of dt of one angle, at a thread's kOwn tokens.
template <class T, int kOwn>
__device__ __forceinline__ void read_rates(float (&rates)[kOwn], const Shape& shape, const Inputs& in,
                                           const Options& options, const Stretch& tile, int angle, int c) {
  const int remaining = angle < shape.angles ? tile.remaining - 2 * c : 0, size = bytes_of(in.angles.element);
  // Seldom called from a loop, which must not keep parts of these in registers.
  const int64_t offset =
      in.angles.offset(ptx::opaque(tile.row), ptx::opaque(tile.token) + 2 * c, ptx::opaque(tile.head), angle);
  const char* first = static_cast<const char*>(in.angles.data) + offset * size;
  const uint32_t token_bytes = ptx::opaque(in.angles.stride[1] * size);
  uint32_t bits[kOwn];
  const auto fetch_as = [&]<class Bits>(Bits) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int token = token_of(i, 0);
      bits[i] = ptx::load_global_if<Bits>(token < remaining, ptx::displace(first, token_bytes, token));
    }
  };
  size == 4 ? fetch_as(uint32_t{}) : fetch_as(uint16_t{});
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const float given = decode<T>(in.angles, bits[i]);
    rates[i] = options.squash_angles ? kTwoPi * squashed_rate(given) : given;
  }
}

// Replaces x with `start` plus the sum of x over the tile's earlier tokens, and with kInclusive its own. Returns
// `start` plus the sum over all of them.
template <bool kInclusive, int kOwn>
__device__ __forceinline__ float sum_along_tokens(float (&x)[kOwn], float start, const Place& at) {
#pragma unroll
  for (int i = 0; i < kOwn; i += 2) {
    const float two = x[i] + x[i + 1], near = __shfl_xor_sync(kAllLanes, two, 1);
    const float four = two + near, far = __shfl_xor_sync(kAllLanes, four, 2);
    float before = start;
    if (at.c & 1) before += near;
    if (at.c & 2) before += far;
    x[i + 1] = before + (kInclusive ? two : x[i]);
    x[i] = kInclusive ? before + x[i] : before;
    start += four + far;
  }
  return start;
}

// The thread's angle at each of its tokens, in radians. Between tiles a phase is in turns, and wrapped.
template <int R>
struct Phases {
  float radians[Columns<R>::kOwn];

  // Returns the phase at the tile's end.
  __device__ __forceinline__ float advance(float start, const float (&rates)[Columns<R>::kOwn], const float* dt,
                                           const Place& at) {
    const TokenFactors<R> steps(dt, at);
#pragma unroll
    for (int i = 0; i < Columns<R>::kOwn; ++i) radians[i] = __fmul_rn(rates[i], steps.own[i]);
    return wrap(plain_rate(sum_along_tokens<true>(radians, __fmul_rn(start, kTwoPi), at)));
  }

  // (cos, sin) for element i of an accumulator.
  __device__ __forceinline__ float2 operator[](int i) const {
    return {__cosf(radians[Columns<R>::own(i)]), __sinf(radians[Columns<R>::own(i)])};
  }
};

// The left operand that sorts a band's 16 columns, as they are copied, into the rows of its pairs.
template <class T>
__device__ __forceinline__ Fragment sorting_matrix(const Options& options, const Place& at) {
  Fragment matrix;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t half = i % 2, column = 2 * at.c + i / 2 * 8;
    const uint32_t source = options.interleaved ? 2 * at.g + half : 8 * half + at.g;
    matrix.words[i] = kept(pack<T>(source == column, source == column + 1));
  }
  return matrix;
}

// In place of the Phases of a panel without angles.
struct Unturned {};

// Makes a block of a warp's 16 rows of Q' or K', not yet turned, from what KeyCopier left. One product with the sorting
// matrix transposes it, sorts it, widens it and adds the bias, in place of sixteen other instructions.
template <class T, int R>
__device__ __forceinline__ void widen_keys(float* x, Fragment copied, int block, Fragment sorting,
                                           const RowFactors<R>& bias) {
  // Adding zero makes a copy that ptxas keeps in a register of its own. It would otherwise copy all four for each
  // product.
#pragma unroll
  for (int k = 0; k < 8; ++k) x[k] = k % 2 ? __fadd_rn(bias[8 * block + k], 0) : bias[8 * block + k];
  multiply<T>(x, 0, sorting, copied);
}

// Makes a warp's 16 rows of Q' and K'.
template <class T, int R, class Turns>
__device__ __forceinline__ void make_keys(Fragments (&keys)[2], const KeyTile (&raw)[2], const KeyLayout& layout,
                                          Fragment sorting, const RowTable<R> (&biases)[2], const Turns& phases,
                                          const Place& at) {
  const RowFactors<R> bias[2] = {biases[kQuerySide].own(at), biases[kKeySide].own(at)};
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float x[8];
      widen_keys<T>(x, layout.as_copied(raw[side], at.warp, block), block, sorting, bias[side]);
      if constexpr (!std::is_same_v<Turns, Unturned>) {
#pragma unroll
        for (int k = 0; k < 8; k += 4) {
          rotate(x[k], x[k + 2], phases[8 * block + k]);
          rotate(x[k + 1], x[k + 3], phases[8 * block + k + 1]);
        }
      }
      keys[side][block] = Fragment::of<T>(x);
    }
  }
}

}  // namespace mamba3::fragments
