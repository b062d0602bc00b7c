// Products of two panels by the block's eight warps, each of which makes 32 rows and 16 columns.
//
// A float32 operand is split into two TF32 numbers, and three products of those give float32 accuracy.
#pragma once

#include "mamba3/portable/panel.cuh"

namespace mamba3::portable {

// The axis of a panel that a product sums over.
enum Over { kOverColumns, kOverRows };

template <class T>
constexpr int kDepth = 32 / sizeof(T);  // of one instruction

static_assert(kRows == 64 && kColumns == kRows && kChannels == kRows, "a panel is square, whichever of these it holds");
static_assert(kThreads / 32 == (kRows / 32) * (kColumns / 16), "the warps cover a panel");

__device__ __forceinline__ unsigned warp_row() { return threadIdx.x / 32 % 2 * 32; }
__device__ __forceinline__ unsigned warp_column() { return threadIdx.x / 64 * 16; }

// Sixteen rows of a left operand or sixteen columns of a right one, at the depths from `depth`.
template <class T>
struct Fragment {
  uint32_t words[4];

  template <Over kOver, bool kLeft>
  __device__ __forceinline__ void load(const Panel<T>& panel, unsigned first, int depth) {
    const unsigned lane = threadIdx.x % 32;
    if constexpr (kIsWide<T> && kOver == kOverRows) {  // ldmatrix transposes only 16-bit elements
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int deeper = kLeft ? i / 2 : i % 2, further = kLeft ? i % 2 : i / 2;
        words[i] = __float_as_uint(panel.at[depth + 4 * deeper + lane % 4][first + 8 * further + lane / 4]);
      }
    } else {
      const bool downwards_first = kLeft == (kOver == kOverColumns);
      const unsigned row = downwards_first ? lane % 16 : lane % 8 + lane / 16 * 8;
      const unsigned column = (downwards_first ? lane / 16 : lane / 8 % 2) * Panel<T>::kVector;
      const T* from = kOver == kOverColumns ? &panel.at[first + row][column] + depth
                                            : &panel.at[row][first + column] + depth * (kColumns + Panel<T>::kVector);
      ptx::load_matrices<kOver == kOverRows>(words, ptx::shared_address(from));
    }
  }

  __device__ __forceinline__ void split(float (&high)[4], float (&low)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = ptx::round_to_tf32(__uint_as_float(words[i]));
      low[i] = __uint_as_float(words[i]) - high[i];
    }
  }
};

// A thread has four rows and four columns. Element 4 i + j is in row(i) and column(j).
struct Accumulator {
  float blocks[2][2][4] = {};

  static __device__ __forceinline__ unsigned row(int i) { return warp_row() + threadIdx.x % 32 / 4 + 8 * i; }
  static __device__ __forceinline__ unsigned column(int j) {
    return warp_column() + threadIdx.x % 4 * 2 + j / 2 * 8 + j % 2;
  }

  __device__ __forceinline__ float& operator()(int i, int j) { return blocks[i / 2][j / 2][i % 2 * 2 + j % 2]; }
  __device__ __forceinline__ float operator()(int i, int j) const { return blocks[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  template <class Visit>
  static __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) visit(i / 4, i % 4);
  }

  template <class T>
  static __device__ __forceinline__ Accumulator load(const Panel<T>& panel) {
    Accumulator x;
    for_each([&](int i, int j) {
      if (j % 2) return;
      const float2 pair = load_pair(&panel.at[row(0)][column(0)] + offset<T>(i, j));
      x(i, j) = pair.x, x(i, j + 1) = pair.y;
    });
    return x;
  }

  template <class T>
  __device__ __forceinline__ void store(Panel<T>& panel) const {
    for_each([&](int i, int j) {
      if (j % 2 == 0) store_pair(&panel.at[row(0)][column(0)] + offset<T>(i, j), (*this)(i, j), (*this)(i, j + 1));
    });
  }

  template <class T>
  __device__ __forceinline__ void add(const Fragment<T> (&left)[2], const Fragment<T>& right, bool tf32) {
    if constexpr (kIsWide<T>) {
      float a[2][4], a_low[2][4], b[4], b_low[4];
      left[0].split(a[0], a_low[0]), left[1].split(a[1], a_low[1]), right.split(b, b_low);
      const auto add_all = [&](const float (&x)[2][4], const float (&y)[4]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) ptx::mma_tf32(blocks[i / 2][i % 2], x[i / 2], {y[i % 2 * 2], y[i % 2 * 2 + 1]});
      };
      if (!tf32) add_all(a_low, b), add_all(a, b_low);
      add_all(a, b);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::multiply_warp<std::is_same_v<T, bf16>>(blocks[i / 2][i % 2], left[i / 2].words, right.words[i % 2 * 2],
                                                    right.words[i % 2 * 2 + 1]);
      }
    }
  }

 private:
  template <class T>
  static constexpr int offset(int i, int j) {
    return 8 * i * (kColumns + Panel<T>::kVector) + j / 2 * 8;
  }
};

template <class T, Over kOver>
struct Term {
  Accumulator& sum;
  const Panel<T>& right;

  __device__ __forceinline__ void add(const Fragment<T> (&left)[2], int depth, bool tf32) const {
    Fragment<T> fragment;
    fragment.template load<kOver, false>(right, warp_column(), depth);
    sum.add(left, fragment, tf32);
  }
};

template <Over kOver, class T>
__device__ __forceinline__ Term<T, kOver> into(Accumulator& sum, const Panel<T>& right) {
  return {sum, right};
}

// For each term, sum += left right. Terms that share the left operand load it once.
template <Over kOver, class T, class... Terms>
__device__ __forceinline__ void multiply(bool tf32, const Panel<T>& left, Terms... terms) {
  constexpr int kUnrolled = kIsWide<T> ? 1 : 4;
#pragma unroll kUnrolled
  for (int depth = 0; depth < kColumns; depth += kDepth<T>) {
    Fragment<T> fragments[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) fragments[i].template load<kOver, true>(left, warp_row() + 16 * i, depth);
    (terms.add(fragments, depth, tf32), ...);
  }
}

}  // namespace mamba3::portable
