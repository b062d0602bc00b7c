// One panel of a tile's q or k in shared memory: as it is copied, and then as Q' or K' in the same place.
//
// A copy must put a line of global memory into one row of 128 bytes. Scattered, each 16 bytes are a request of their
// own to L2, and a sweep takes half as long again. So a row of the tile is eight swizzled vectors of eight columns, and
// a band's 16 columns of N are two of them. Each 8 x 8 matrix of Q' takes the place of the one that it is made from, so
// a warp overwrites only what it has read itself.
#pragma once

#include "mamba3/fragments/clock.cuh"
#include "mamba3/fragments/kernels.h"

namespace mamba3::fragments {

struct alignas(128) KeyTile {
  static constexpr uint32_t kRowBytes = 128, kBlockBytes = 16 * kRowBytes;
  char bytes[kRows * kRowBytes];

  static constexpr uint32_t offset(uint32_t row, uint32_t in_row) { return kRowBytes * row + (in_row ^ row % 8 * 16); }
};
static_assert(sizeof(KeyTile) == kTileBytes);

// A warp's view of every KeyTile. The functions are those of Tile.
class KeyLayout {
 public:
  __device__ __forceinline__ KeyLayout(const Options& options, const Place& at)
      : band_bytes_(options.interleaved ? 32 : 16),
        half_bytes_(options.interleaved ? 16 : 64),
        straight_(kept(offset(at.lane / 8 % 2, at.lane / 16 * 8 + at.lane % 8))),
        crossed_(kept(offset(at.lane / 16, at.lane % 16))),
        word_(kept((offset(0, at.g) ^ at.warp * band_bytes_) + 4 * at.c)) {}

  // Keeps ptxas from holding each band's offsets in registers of their own, from ahead of a loop.
  __device__ __forceinline__ void renew() {
    straight_ = kept(straight_), crossed_ = kept(crossed_), word_ = kept(word_);
  }

  // Of what was copied: a right operand that sums over the band's 16 columns, which are not yet sorted into pairs.
  __device__ __forceinline__ Fragment as_copied(const KeyTile& tile, int band, int block) const {
    return load<false>(tile, band, block, straight_);
  }

  __device__ __forceinline__ void store(KeyTile& tile, int block, const Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      char* octet = tile.bytes + block * KeyTile::kBlockBytes + i / 2 * 8 * KeyTile::kRowBytes;
      *reinterpret_cast<uint32_t*>(octet + (word_ ^ i % 2 * half_bytes_)) = fragment.words[i];
    }
  }

  __device__ __forceinline__ Fragment left_over_rows(const KeyTile& tile, int band, int block) const {
    return load<true>(tile, band, block, crossed_);
  }
  __device__ __forceinline__ Fragment right_over_columns(const KeyTile& tile, int band, int block) const {
    return load<false>(tile, band, block, crossed_);
  }
  __device__ __forceinline__ Fragment right_over_rows(const KeyTile& tile, int band, int block) const {
    return load<true>(tile, band, block, straight_);
  }

  template <class T>
  __device__ __forceinline__ float element(const KeyTile& tile, uint32_t row, uint32_t column) const {
    const uint32_t vector = offset(row / 8 % 2, column / 8 * 8 + row % 8) ^ row / 16 * band_bytes_;
    return reinterpret_cast<const T*>(tile.bytes + vector)[column % 8];
  }

 private:
  // In the first band.
  __device__ __forceinline__ uint32_t offset(uint32_t half, uint32_t row) const {
    return KeyTile::offset(row, half * half_bytes_);
  }

  template <bool kTranspose>
  __device__ __forceinline__ Fragment load(const KeyTile& tile, int band, int block, uint32_t lane_offset) const {
    const uint32_t first = ptx::shared_address(tile.bytes) + block * KeyTile::kBlockBytes;
    Fragment fragment;
    ptx::load_matrices<kTranspose>(fragment.words, first + (lane_offset ^ band * band_bytes_));
    return fragment;
  }

  const uint32_t band_bytes_, half_bytes_;  // in a row, from one band to the next, and between a band's two vectors
  uint32_t straight_, crossed_, word_;
};

// Eight threads copy one row: 64 neighbouring columns, or 32 from each half of N.
template <int R>
class KeyCopier {
 public:
  __device__ __forceinline__ KeyCopier(const Rows& rows, const Shape& shape, const Options& options, int row, int group,
                                       const Place& at)
      : KeyCopier(rows, shape, options, first_of(rows, shape, options, row, group, at), at) {}

  __device__ __forceinline__ KeyCopier(const Rows& rows, const Shape& shape, const Options& options, const char* first,
                                       const Place& at)
      : rows_(rows),
        shape_(shape),
        panel_bytes_(sizeof(uint16_t) * (options.interleaved ? kColumns : kBlockAngles)),
        first_(first),
        pairs_(shape.d_state / 2 - (options.interleaved ? at.thread % 8 * 4 : at.thread % 4 * 8)) {}

  // Where the thread's first vector lies, in the first panel of a row's first tile.
  static __device__ __forceinline__ const char* first_of(const Rows& rows, const Shape& shape, const Options& options,
                                                         int row, int group, const Place& at) {
    const uint32_t vector = at.thread % 8, own = at.thread / 8;
    const int column =
        options.interleaved ? 8 * vector : vector % 4 * 8 + vector / 4 * whole_vectors(shape.d_state / 2);
    return reinterpret_cast<const char*>(rows.at<uint16_t>(row, own % kTokens, own / kTokens, group) + column);
  }

  // Starts the copies. Tokens past the end may be of the next sequence, NaNs and all, and become zero. So do the
  // columns and the ranks of padding.
  __device__ __forceinline__ void fill(KeyTile& to, int panel, const Stretch& tile, const Place& at) const {
    const uint32_t own = at.thread / 8;
    const int remaining = kBlockAngles * panel < pairs_ ? tile.remaining - own % kTokens : 0;
    const char* first = ptx::displace(first_ + panel * panel_bytes_, tile.token, 2 * rows_.stride[1]);
    char* place = to.bytes + KeyTile::offset(own, at.thread % 8 * 16);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int token = 16 * block % kTokens, rank = 16 * block / kTokens;
      const char* from = first + (token * rows_.stride[1] + rank * rows_.stride[2]) * sizeof(uint16_t);
      const bool exists = token < remaining && has_rank<R>(shape_, rank + own % 16 / kTokens);
      ptx::copy_async_or_zero<16>(place + block * KeyTile::kBlockBytes, from, exists);
    }
  }

 private:
  static constexpr int kTokens = Columns<R>::kTokens;

  const Rows& rows_;
  const Shape& shape_;
  const uint32_t panel_bytes_;
  const char* const first_;
  const int pairs_;  // from the thread's first one to the end of N
};

}  // namespace mamba3::fragments
