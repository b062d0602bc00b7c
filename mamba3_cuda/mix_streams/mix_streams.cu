// Both kernels read and write each element once, and are bound by that.
//
// A block serves one token, and a thread four channels of every stream at a time: as one pack if the tensors are
// aligned, and otherwise as single elements a block apart. Four, because 16 bytes of float32 fill whole sectors.
// The backward's block walks all the channels, so dh is summed in one place and in a fixed order.
#include "mix_streams/mix_streams.h"

#include <algorithm>

#include "common/launch.h"
#include "common/pack.cuh"

namespace mamba3::mix {
namespace {

constexpr int kWholePack = 4;
constexpr int kMaxThreads = 256;  // on an H100 the forward runs at 97% of a copy, and no faster with 128 or 512

// Single elements take a register each, and many streams of them would not fit.
constexpr int own_channels(int streams, bool aligned) { return aligned || streams <= 4 ? kWholePack : 2; }

struct Token {
  int64_t row, index;

  __device__ Token(const Params& params, unsigned flat)
      : row(flat / static_cast<unsigned>(params.seqlen)), index(flat % static_cast<unsigned>(params.seqlen)) {}
};

// A thread's channels of all streams. Streams and channels past the end read as zero.
template <class T, int kStreams, int kPack>
struct Columns {
  static constexpr int kOwnChannels = own_channels(kStreams, kPack > 1), kPacks = kOwnChannels / kPack;

  Pack<T, kPack> packs[kStreams][kPacks] = {};

  // `visit` gets each pack that exists, with its address.
  template <class Visit>
  __device__ __forceinline__ void each(const Params& params, const View<4>& view, Token token, int64_t block_start,
                                       Visit visit) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int64_t channel = block_start + (p * blockDim.x + threadIdx.x) * kPack;
      T* place = view.at<T>(token.row, token.index) + channel * (kPack > 1 ? 1 : view.stride[3]);
#pragma unroll
      for (int i = 0; i < kStreams; ++i, place += view.stride[2]) {
        if (i < params.streams && channel < params.channels) visit(packs[i][p], place);
      }
    }
  }

  __device__ __forceinline__ void load(const Params& params, const View<4>& view, Token token, int64_t block_start) {
    each(params, view, token, block_start, [](auto& pack, const T* from) { pack = pack.load(from); });
  }

  __device__ __forceinline__ void store(const Params& params, const View<4>& view, Token token, int64_t block_start) {
    each(params, view, token, block_start, [](const auto& pack, T* to) { pack.store(to); });
  }

  __device__ __forceinline__ float operator()(int stream, int channel) const {
    return packs[stream][channel / kPack][channel % kPack];
  }

  // Stream i becomes the sum over j of weight(i, j) times stream j of `from`.
  template <class From, class Weight>
  __device__ __forceinline__ void mix(const From& from, Weight weight) {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      float sums[kOwnChannels] = {};
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        const float w = weight(i, j);
#pragma unroll
        for (int c = 0; c < kOwnChannels; ++c) sums[c] = fmaf(w, from(j, c), sums[c]);
      }
#pragma unroll
      for (int p = 0; p < kPacks; ++p) packs[i][p] = Pack<T, kPack>::of(sums + p * kPack);
    }
  }
};

// h, spread over the lanes of each warp and padded with zeros.
template <int kStreams>
class Matrix {
 public:
  __device__ __forceinline__ Matrix(const Params& params, Token token) {
#pragma unroll
    for (int k = 0; k < kShares; ++k) {
      const int entry = 32 * k + threadIdx.x % 32, i = entry / kStreams, j = entry % kStreams;
      shares_[k] = max(i, j) < params.streams ? *params.h.at<float>(token.row, token.index, i, j) : 0.f;
    }
  }

  __device__ __forceinline__ float operator()(int i, int j) const {
    const int entry = i * kStreams + j;
    return __shfl_sync(kAllLanes, shares_[entry / 32], entry % 32);
  }

 private:
  static constexpr int kShares = ceil_div(kStreams * kStreams, 32);

  float shares_[kShares];
};

struct ForwardParams : Params {
  unsigned pieces;  // blocks to a token
};

template <class X, class Y, int kStreams, int kPack>
__global__ void __launch_bounds__(kMaxThreads) mix_forward(const __grid_constant__ ForwardParams params) {
  const Token token(params, blockIdx.x / params.pieces);
  const int64_t start = int64_t{blockIdx.x % params.pieces} * blockDim.x * own_channels(kStreams, kPack > 1);
  const Matrix<kStreams> h(params, token);
  Columns<X, kStreams, kPack> x;
  x.load(params, params.x, token, start);
  Columns<Y, kStreams, kPack> y;
  y.mix(x, h);
  y.store(params, params.y, token, start);
}

// Sums each of the values over the warp, in half as many shuffles at each step: lanes that differ in one bit keep
// different halves. Leaves in values[0] the sum of value number lane * kCount / 32, and for 64 of them the next in [1].
template <int kCount>
__device__ __forceinline__ void sum_and_scatter(float (&values)[kCount]) {
#pragma unroll
  for (int step = 0; step < 5; ++step) {
    const int bit = 16 >> step, half = kCount / 2 >> step;
    const bool upper = threadIdx.x & bit;
    if (half == 0) values[0] += __shfl_xor_sync(kAllLanes, values[0], bit);
#pragma unroll
    for (int k = 0; k < kCount / 2; ++k) {
      if (k >= half) continue;
      const float kept = upper ? values[k + half] : values[k], given = upper ? values[k] : values[k + half];
      values[k] = kept + __shfl_xor_sync(kAllLanes, given, bit);
    }
  }
}

template <class X, class Y, int kStreams, int kPack>
__global__ void __launch_bounds__(kMaxThreads) mix_backward(const __grid_constant__ Params params) {
  constexpr int kEntries = kStreams * kStreams, kOwnChannels = own_channels(kStreams, kPack > 1);
  __shared__ float shares[kMaxThreads / 32][kEntries];
  const Token token(params, blockIdx.x);
  const Matrix<kStreams> h(params, token);
  float dh[kEntries] = {};
  for (int64_t start = 0; start < params.channels; start += blockDim.x * kOwnChannels) {
    Columns<X, kStreams, kPack> x, dx;
    Columns<Y, kStreams, kPack> dy;
    dy.load(params, params.y, token, start);
    if (params.dh) x.load(params, params.x, token, start);
    if (params.dx) {
      dx.mix(dy, [&](int j, int i) { return h(i, j); });
      dx.store(params, params.dx, token, start);
    }
#pragma unroll
    for (int entry = 0; entry < kEntries; ++entry) {
#pragma unroll
      for (int c = 0; c < kOwnChannels; ++c) {
        dh[entry] = fmaf(dy(entry / kStreams, c), x(entry % kStreams, c), dh[entry]);
      }
    }
  }
  if (!params.dh) return;

  sum_and_scatter(dh);
  const int first = threadIdx.x % 32 * kEntries / 32;
  if (threadIdx.x * kEntries % 32 == 0) {
#pragma unroll
    for (int k = 0; k < ceil_div(kEntries, 32); ++k) shares[threadIdx.x / 32][first + k] = dh[k];
  }
  __syncthreads();
  for (int entry = threadIdx.x; entry < kEntries; entry += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += shares[warp][entry];
    const int i = entry / kStreams, j = entry % kStreams;
    if (max(i, j) < params.streams) *params.dh.at<float>(token.row, token.index, i, j) = sum;
  }
}

template <bool kBackward, class X, class Y, int kStreams, int kPack>
const void* instance() {
  if constexpr (kBackward) {
    return reinterpret_cast<const void*>(mix_backward<X, Y, kStreams, kPack>);
  } else {
    return reinterpret_cast<const void*>(mix_forward<X, Y, kStreams, kPack>);
  }
}

template <bool kBackward, class X, class Y>
const void* instance(int streams, bool aligned) {
  if (!aligned) return streams <= 4 ? instance<kBackward, X, Y, 4, 1>() : instance<kBackward, X, Y, kMaxStreams, 1>();
  if (streams <= 2) return instance<kBackward, X, Y, 2, kWholePack>();
  if (streams <= 4) return instance<kBackward, X, Y, 4, kWholePack>();
  return instance<kBackward, X, Y, kMaxStreams, kWholePack>();
}

bool is_aligned(const Params& params) {
  return params.channels % kWholePack == 0 && holds_packs(params.x, 3, kWholePack) &&
         holds_packs(params.y, 3, kWholePack) && holds_packs(params.dx, 3, kWholePack);
}

template <bool kBackward>
const void* choose_kernel(const Params& params) {
  const bool aligned = is_aligned(params);
  const bool wide_x = params.x.element == Element::kFloat32, wide_y = params.y.element == Element::kFloat32;
  return kernel_for(wide_x ? params.y.element : params.x.element, [&]<class T>(T) {
    if (wide_x) return instance<kBackward, float, T>(params.streams, aligned);
    if (wide_y) return instance<kBackward, T, float>(params.streams, aligned);
    return instance<kBackward, T, T>(params.streams, aligned);
  });
}

// How many threads would serve a token in one round.
int64_t count_shares(const Params& params) {
  return ceil_div<int64_t>(params.channels, own_channels(params.streams, is_aligned(params)));
}

// As many as take the shares evenly, in whole warps.
int threads_for(int64_t shares, int most) {
  const int64_t warps = std::max<int64_t>(1, ceil_div<int64_t>(shares, 32));
  return 32 * ceil_div(warps, ceil_div<int64_t>(warps, most / 32));
}

}  // namespace

cudaError_t launch_forward(const Params& params, cudaStream_t stream) {
  const int64_t shares = count_shares(params);
  const int threads = threads_for(shares, kMaxThreads);
  const unsigned pieces = ceil_div<int64_t>(shares, threads);
  const Grid grid{params.batch * params.seqlen * pieces, threads};
  return launch(choose_kernel<false>(params), grid, ForwardParams{params, pieces}, stream);
}

cudaError_t launch_backward(const Params& params, cudaStream_t stream) {
  // With several rounds to a thread, the sum over the block is a small part of the work.
  const int64_t shares = count_shares(params);
  const int most = std::clamp<int64_t>(shares / 4, 32, kMaxThreads);
  const Grid grid{params.batch * params.seqlen, threads_for(shares, most)};
  return launch(choose_kernel<true>(params), grid, params, stream);
}

}  // namespace mamba3::mix
