// Panels of 64 x 64 elements in shared memory, and filling them from global memory.
#pragma once

#include "mamba3/portable/cursor.cuh"

namespace mamba3::portable {

extern __shared__ __align__(16) char dynamic_shared[];

// The padding moves each row on by four banks, which keeps ldmatrix free of conflicts.
template <class T>
struct alignas(16) Panel {
  static constexpr int kVector = 16 / sizeof(T);
  T at[kRows][kColumns + kVector];
};

// A row of a tile. Its rank is R or more if the row is one that the tile leaves empty.
struct TileRow {
  unsigned index, rank, token;

  // Multiplies in place of a division, so that the compiler can afford to do it again instead of keeping the result.
  __device__ __forceinline__ TileRow(unsigned row, const Tiling& tiling)
      : index(row), rank(row * tiling.per_token >> 16), token(row - rank * tiling.tokens) {}
};

// A thread's part in moving a panel: eight columns of kOwn rows, which have the same rank. With four rows, each half of
// the block covers a panel.
template <int kOwn>
class StripeOf {
  static_assert(kColumns == 8 * 8 && kThreads / 8 * kOwn % kRows == 0, "the block covers whole panels");
  static_assert(4 % kOwn == 0, "a rank has a multiple of four rows");

 public:
  __device__ __forceinline__ explicit StripeOf(const Tiling& tiling) : row(threadIdx.x / 8 * kOwn % kRows, tiling) {}

  static __device__ __forceinline__ unsigned column() { return threadIdx.x % 8 * 8; }

  // Starts filling a panel with `ranks` rows for each token. All beyond those, the sequence or the width is zero.
  template <class T>
  __device__ __forceinline__ void fill(Panel<T>& panel, const Cursor& cursor, Step step, unsigned ranks,
                                       unsigned first_column, int columns_left) const {
    copy(panel, cursor.at<const T>(step.index, row.token, row.rank) + first_column, cursor.token_bytes,
         row.rank < ranks ? step.remaining - static_cast<int>(row.token) : 0, columns_left, cursor.is_aligned);
  }

  template <class T>
  __device__ __forceinline__ void fill_channels(Panel<T>& panel, const Cursor& cursor, Step step, unsigned ranks,
                                                unsigned slice = 0) const {
    const unsigned channel = kChannels * slice + column();
    fill(panel, cursor, step, ranks, channel, cursor.width - static_cast<int>(channel));
  }

  // Calls into L2 what `fill_channels` will read.
  template <class T>
  __device__ __forceinline__ void prefetch(const Cursor& cursor, Step step, unsigned ranks) const {
    const int token = row.token + threadIdx.x % kOwn;
    if (row.rank < ranks && token < step.remaining && static_cast<int>(column()) < cursor.width) {
      ptx::prefetch(cursor.at<T>(step.index, token, row.rank) + column());
    }
  }

  // From and to a record, which is a panel without its padding.
  template <class T>
  __device__ __forceinline__ void restore(Panel<T>& panel, const T* record) const {
    copy(panel, record + row.index * kColumns + column(), kColumns * sizeof(T), kOwn, 8, true);
  }

  template <class T>
  __device__ __forceinline__ void record(T* record, const Panel<T>& panel) const {
#pragma unroll
    for (int i = 0; i < 8 * kOwn; i += Panel<T>::kVector) {
      *reinterpret_cast<uint4*>(record + (row.index + i / 8) * kColumns + column() + i % 8) =
          *reinterpret_cast<const uint4*>(&panel.at[row.index + i / 8][column() + i % 8]);
    }
  }

  const TileRow row;

 private:
  template <class T>
  __device__ __forceinline__ void copy(Panel<T>& panel, const T* from, uint32_t row_bytes, int rows, int columns,
                                       bool is_aligned) const {
    const auto below = [&](int down) {
      return reinterpret_cast<const T*>(reinterpret_cast<const char*>(from) + uint64_t{row_bytes} * down);
    };
    if (is_aligned) [[likely]] {
#pragma unroll
      for (int i = 0; i < 8 * kOwn; i += Panel<T>::kVector) {
        ptx::copy_async_or_zero<16>(&panel.at[row.index + i / 8][column() + i % 8], below(i / 8) + i % 8,
                                    i / 8 < rows && i % 8 < columns);
      }
      return;
    }
#pragma unroll 1
    for (int down = 0; down < kOwn; ++down) {
      float x[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = down < rows && i < columns ? static_cast<float>(below(down)[i]) : 0.f;
      store_eight(&panel.at[row.index + down][column()], x);
    }
  }
};

using Stripe = StripeOf<2>;
using KeyStripe = StripeOf<4>;

}  // namespace mamba3::portable
