// A warp's traffic in v, z, y and their gradients. It holds them transposed, as accumulators whose rows are its 16
// channels. No other warp touches those, so none of this needs a barrier.
#pragma once

#include "mamba3/fragments/clock.cuh"

namespace mamba3::fragments {

// Where a strand's channels start in a row of a tensor.
__device__ __forceinline__ char* start_of_strand(const Rows& rows, int row, int head, int slice) {
  return reinterpret_cast<char*>(rows.at<uint16_t>(row, 0, 0, head) + kChannels * slice);
}

// Where a lane finds its eight channels in a tensor. Two lanes share a token, and a warp moves 16 tokens at once.
class ChannelCursor {
 public:
  // `width` counts the head's channels from the strand's first. Those after them are padding.
  __device__ __forceinline__ ChannelCursor(const Rows& rows, char* strand, const Place& at, int width = kChannels)
      : rows_(rows),
        first_(strand + 32 * at.warp + 16 * (at.lane % 2)),
        own_token_(at.lane / 2),
        exists_(static_cast<int>(16 * at.warp + 8 * (at.lane % 2)) < width) {}

  // How many of a tile's tokens there are from the lane's first on. Padding has none.
  template <int kTokens>
  __device__ __forceinline__ int count(const Stretch& tile) const {
    return exists_ ? min(tile.remaining, kTokens) - own_token_ : 0;
  }

  __device__ __forceinline__ char* at(int token, int rank = 0) const {
    const char* line = first_ + rank * rows_.stride[2] * sizeof(uint16_t);
    return const_cast<char*>(ptx::displace(line, token + own_token_, 2 * rows_.stride[1]));
  }

  // Calls a later tile into L2. Each warp takes 16 tokens, whose channels share a line with the other warps'.
  template <int kTokens>
  __device__ __forceinline__ void prefetch(const Stretch& tile, const Place& place) const {
    if (static_cast<int>(place.thread / 2) < min(tile.remaining, kTokens))
      ptx::prefetch(at(tile.token + 16 * place.warp));
  }

 private:
  const Rows& rows_;
  const char* first_;
  const int own_token_;
  const bool exists_;
};

// One rank's worth of an accumulator, rounded. Indexed like an accumulator, so that each rank sees the same numbers.
template <class T, int R>
struct TokenValues {
  Fragment blocks[ceil_div(Columns<R>::kTokens, 16)];

  __device__ __forceinline__ float operator[](int i) const {
    return blocks[i % Columns<R>::kPerRank / 8].template get<T>(i % Columns<R>::kPerRank);
  }
};

// A warp's channels of a tile's tokens in shared memory, 32 bytes to a token.
template <int R>
class alignas(16) TokenBand {
 public:
  static constexpr int kTokens = Columns<R>::kTokens;

  // Starts the copies. Tokens past the end may be of the next sequence, NaNs and all, and become zero.
  __device__ __forceinline__ void fill(const ChannelCursor& from, const Stretch& tile, const Place& at, int rank = 0) {
    __syncwarp();  // all lanes have read what was here
    const int count = from.count<kTokens>(tile);
#pragma unroll
    for (int first = 0; first < kTokens; first += 16) {
      ptx::copy_async_or_zero<16>(own_vector(first, at), from.at(tile.token + first, rank), first < count);
    }
  }

  // After the warp has waited for its copies.
  __device__ __forceinline__ Fragment read_block(int block, const Place& at) const {
    const uint32_t address = ptx::shared_address(bytes_) + offset(at.lane / 16 * 8 + at.lane % 8, at.lane / 8 % 2);
    Fragment fragment;
    ptx::load_matrices<true>(fragment.words, address + 16 * kTokenBytes * block);
    return fragment;
  }

  template <class T>
  __device__ __forceinline__ TokenValues<T, R> read(const Place& at) const {
    TokenValues<T, R> values;
#pragma unroll
    for (int first = 0; first < kTokens; first += 16) values.blocks[first / 16] = read_block(first / 16, at);
    return values;
  }

  // Stores one rank's worth of an accumulator. It passes through here, so that a lane stores 16 bytes at once.
  template <class T>
  __device__ __forceinline__ void write(const float* x, const ChannelCursor& to, const Stretch& tile, const Place& at,
                                        int rank = 0) {
    __syncwarp();  // all lanes have read what was here
#pragma unroll
    for (int i = 0; i < Columns<R>::kPerRank; i += 2) put<T>(i, x[i], x[i + 1], at);
    send(to, tile, at, rank);
  }

  // The two halves of that. First elements i and i + 1, in the place of a block that all lanes have read.
  template <class T>
  __device__ __forceinline__ void put(int i, float first, float second, const Place& at) {
    char* place = bytes_ + offset(at.g, Columns<R>::half(i)) + 4 * at.c + i / 4 * 8 * kTokenBytes;
    *reinterpret_cast<uint32_t*>(place) = ptx::transpose_matrix(pack<T>(first, second));
  }

  __device__ __forceinline__ void send(const ChannelCursor& to, const Stretch& tile, const Place& at, int rank = 0) {
    __syncwarp();
    const int count = to.count<kTokens>(tile);
#pragma unroll
    for (int first = 0; first < kTokens; first += 16) {
      uint32_t words[4];
      ptx::load_shared<4>(words, ptx::shared_address(own_vector(first, at)));
      if (first < count) ptx::store_vector(to.at(tile.token + first, rank), words);
    }
  }

 private:
  static constexpr int kTokenBytes = 32;

  // Every other four tokens have their halves exchanged, so that eight tokens' halves lie in different banks.
  static constexpr uint32_t offset(uint32_t token, uint32_t half) {
    return kTokenBytes * token + 16 * (half ^ token / 4 % 2);
  }

  __device__ __forceinline__ char* own_vector(int first_token, const Place& at) {
    return bytes_ + offset(at.lane / 2, at.lane % 2) + kTokenBytes * first_token;
  }

  char bytes_[kTokenBytes * (kTokens < 16 ? 16 : kTokens)];
};

}  // namespace mamba3::fragments
