// The state role's traffic in v, z, y and their gradients. It holds them transposed, as accumulators whose rows are
// channels and whose columns are rank after rank of tokens. So the ranks of a token meet in one thread.
#pragma once

#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

__device__ __forceinline__ float pick(float2 pair, int which) { return which ? pair.y : pair.x; }

// One rank's worth of an accumulator, packed. Element i is of channel i / 2 % 2 and token 8 (i / 4) + 2 c + i % 2.
template <class S>
struct TokenFragment {
  static constexpr int kCount = S::kTokens / 2;
  uint32_t words[kCount < 8 ? 4 : kCount / 2];

  // Tokens past the end may be of the next sequence, NaNs and all, and become zero.
  __device__ __forceinline__ void load(uint32_t address, int remaining, const Place& at) {
#pragma unroll
    for (int row = 0; row < S::kTokens; row += 16) {
      ptx::load_matrices<true>(words + row / 4, address + row * Tile<kRows>::kRowBytes);
    }
    if (remaining >= S::kTokens) [[likely]] {
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int token = i / 2 * 8 + 2 * at.c;
      words[i] &= token + 1 < remaining ? ~0u : token < remaining ? 0xffffu : 0u;
    }
  }

  __device__ __forceinline__ float operator[](int i) const { return pick(unpack<typename S::T>(words[i / 2]), i % 2); }
};

// A scalar per token, for the columns that a thread holds. Indexed like an accumulator.
template <class S>
struct TokenFactors {
  float2 pairs[S::kOctets];

  __device__ __forceinline__ TokenFactors(const float* scalars, const Place& at) {
#pragma unroll
    for (int j = 0; j < S::kOctets; ++j) pairs[j] = load_pair(scalars + 8 * j + 2 * at.c);
  }

  __device__ __forceinline__ float operator[](int i) const { return pick(pairs[i / 4 % S::kOctets], i % 2); }
};

// A weight per rank and channel, for the channels that a thread holds. Indexed like an accumulator.
template <class S>
struct RankFactors {
  float2 pairs[S::R];

  __device__ __forceinline__ RankFactors(const float2 (&weights)[S::R][32], const Place& at) {
#pragma unroll
    for (int r = 0; r < S::R; ++r) pairs[r] = weights[r][at.thread / 4];
  }

  explicit __device__ __forceinline__ RankFactors(float everywhere) {
#pragma unroll
    for (float2& pair : pairs) pair = {everywhere, everywhere};
  }

  __device__ __forceinline__ float operator[](int i) const { return pick(pairs[i / (32 / S::R)], i / 2 % 2); }
};

template <class S>
class Channels {
 public:
  using T = typename S::T;
  using Shared = typename S::Shared;

  // The weights of the channels and ranks that the call lacks are zero.
  __device__ __forceinline__ Channels(const SweepParams& p, const Strand& strand, Shared& shared, const Place& at)
      : p_(p), strand_(strand), shared_(shared), at_(at), fragment_(Tile<kRows>::transposed_fragment(at)) {
    const int channel = kChannels * strand.slice + 16 * at.warp + at.g, last = p.shape.headdim - 1;
    const auto pair_of = [&](float absent, const auto& view, auto... rank) {
      const auto read = [&](int own) {
        const float weight = load_or<T>(absent, view, strand.head, min(rank, p.shape.rank - 1)..., min(own, last));
        return ((own <= last) && ... && (rank < p.shape.rank)) ? weight : 0.f;
      };
      return float2{read(channel), read(channel + 8)};
    };
    skip = pair_of(0.f, p.in.D);
    if (S::kPass != Pass::kForward) state_slot = kept(hopper::state_slot(p.options.interleaved, at));
    const float2 norm_weight = pair_of(1.f, p.in.norm_weight);
#pragma unroll
    for (int first = 0; first < S::R; first += 4) {
      const int r = (first + at.c) % S::R;
      const float2 v = pair_of(1.f, p.in.mimo_v, r), z = pair_of(1.f, p.in.mimo_z, r),
                   out = pair_of(1.f, p.in.mimo_o, r);
      shared.weights.v[r][at.thread / 4] = v;
      const float2 half_z{0.5f * z.x, 0.5f * z.y}, gate = p.in.z ? half_z : float2{1, 1};
      shared.weights.half_z[r][at.thread / 4] = half_z;
      shared.weights.out[r][at.thread / 4] = {out.x * norm_weight.x * gate.x, out.y * norm_weight.y * gate.y};
    }
    __syncwarp();
  }

  template <int kHeight>
  __device__ __forceinline__ TokenFragment<S> read(const Tile<kHeight>& tile, int remaining, int rank = 0) const {
    TokenFragment<S> fragment;
    fragment.load(tile.at_row(fragment_, rank * S::kTokens), remaining, at_);
    return fragment;
  }

  // Puts one rank's worth of an accumulator, or all of it, into the output tile. A warp touches only its own channels.
  // The porter does the fence that TMA needs, because it has the time.
  template <int kCount>
  __device__ __forceinline__ void write(const typename S::Values& to, const float (&values)[kCount]) const {
    uint32_t words[kCount < 8 ? 4 : kCount / 2] = {};
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
#pragma unroll
    for (int row = 0; row < 2 * kCount; row += 16) {
      ptx::store_matrices<true>(S::out_of(to).at_row(fragment_, row), words + row / 4);
    }
  }

  // The mean of a * b over all the channels of the head, for each of the thread's columns: means[2 j + e].
  template <class Finish>
  __device__ __forceinline__ void column_means(float (&means)[16], const float (&a)[32], const float (&b)[32],
                                               Finish finish) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int low = i / 2 * 4 + i % 2;
      means[i] = a[low] * b[low] + a[low + 2] * b[low + 2];
    }
    reduce_scatter<16>(means, at_.lane);
    auto& sums = shared_.column_sums[exchanges_ % 2];
    static_assert(std::extent_v<decltype(Shared::column_sums), 1> == 2 * kGroupWarps, "a cluster has two blocks");
    const int warps = 4 * slices(p_.shape);
    if (warps == 4) {
      sums[at_.warp][at_.lane] = {means[0], means[1]};
      ptx::sync_threads(S::kStateBarrier, kGroupThreads);
    } else {
      ptx::Barrier& ready = shared_.column_sums_ready[exchanges_];
      if (at_.warp == 0 && ptx::elect()) ready.arrive_expecting(sizeof(sums));
      for (int block = 0; block < 2; ++block) {
        ptx::send(block, &sums[4 * strand_.slice + at_.warp][at_.lane], {means[0], means[1]}, ready);
      }
      shared_.column_sums_ready.wait(exchanges_);
    }
    ++exchanges_;
    float2 sum = {};
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) sum.x += sums[warp][at_.lane].x, sum.y += sums[warp][at_.lane].y;
    const float share = ptx::reciprocal(p_.shape.headdim);
    sum = {finish(sum.x * share), finish(sum.y * share)};
#pragma unroll
    for (int i = 0; i < 16; ++i) means[i] = __shfl_sync(kAllLanes, pick(sum, i % 2), i / 2 * 4 + at_.c);
  }

  // Divides each column by its root mean square, and returns those factors.
  __device__ __forceinline__ void normalise(float (&y)[32], float (&factors)[16]) {
    const float eps = fmaxf(p_.options.norm_eps, 1e-30f);  // the columns past the end are all zero
    column_means(factors, y, y, [&](float mean) { return rsqrtf(mean + eps); });
#pragma unroll
    for (int i = 0; i < 32; ++i) y[i] *= factors[i / 4 * 2 + i % 2];
  }

  // Adds up a gradient over the lanes that share its channels, and stores it as this block's part.
  template <int kRanks>
  __device__ __forceinline__ void write_sums(const View<4>& view, const float (&sums)[kRanks][2],
                                             float factor = 1) const {
    if (!view) return;
    const Work& work = shared_.works[0];
#pragma unroll
    for (int i = 0; i < 2 * kRanks; ++i) {
      const float sum = factor * row_sum(sums[i / 2][i % 2]);
      const int channel = kChannels * work.slice + 16 * at_.warp + at_.g + i % 2 * 8;
      if (at_.c == 0 && i / 2 < p_.shape.rank) *view.template at<float>(work.place, work.head, i / 2, channel) = sum;
    }
  }

  float2 skip;  // D
  uint32_t state_slot;

 private:
  const SweepParams& p_;
  const Strand& strand_;
  Shared& shared_;
  const Place& at_;
  const uint32_t fragment_;
  uint32_t exchanges_ = 0;
};

}  // namespace mamba3::hopper
