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
  template <int kHeight>
  __device__ __forceinline__ void load(const Tile<kHeight>& tile, int first_row, int remaining, const Place& at) {
#pragma unroll
    for (int row = 0; row < S::kTokens; row += 16) {
      ptx::load_matrices<true>(words + row / 4, tile.template transposed_fragment<S::kTokens>(at, first_row + row));
    }
    if (remaining >= S::kTokens) return;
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

  __device__ __forceinline__ TokenFactors& operator*=(const TokenFactors& other) {
#pragma unroll
    for (int j = 0; j < S::kOctets; ++j) pairs[j].x *= other.pairs[j].x, pairs[j].y *= other.pairs[j].y;
    return *this;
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

  __device__ __forceinline__ float operator[](int i) const { return pick(pairs[i / (32 / S::R)], i / 2 % 2); }
};

template <class S>
class Channels {
 public:
  using T = typename S::T;
  using Shared = typename S::Shared;

  __device__ __forceinline__ Channels(const SweepParams& p, const Work& work, Shared& shared, const Place& at)
      : p_(p), work_(work), shared_(shared), at_(at) {
    for (int step = 0; step < S::kValueStages; ++step) start_load(step, step);
    const int channel = kChannels * work.slice + 16 * at.warp + at.g;
    const auto pair_of = [&](float absent, const auto& view, auto... index) {
      return float2{load_or<T>(absent, view, work.head, index..., channel),
                    load_or<T>(absent, view, work.head, index..., channel + 8)};
    };
    skip = pair_of(0.f, p.in.D);
    const float2 norm_weight = pair_of(1.f, p.in.norm_weight);
    for (int r = at.c; r < S::R; r += 4) {
      const float2 v = pair_of(1.f, p.in.mimo_v, r), z = pair_of(1.f, p.in.mimo_z, r), out = pair_of(1.f, p.in.mimo_o, r);
      shared.weights.v[r][at.thread / 4] = v;
      shared.weights.z[r][at.thread / 4] = z;
      shared.weights.out[r][at.thread / 4] = {out.x * norm_weight.x, out.y * norm_weight.y};
    }
    __syncwarp();
  }

  __device__ __forceinline__ const typename S::Values& wait() {
    shared_.values_loaded[cursor_.stage].wait(cursor_.parity);
    return shared_.values[cursor_.stage];
  }

  // Also makes the output tile free to write.
  __device__ __forceinline__ void release(int step) {
    ptx::sync_threads(S::kStateBarrier, kGroupThreads);
    start_load(step + S::kValueStages, cursor_.stage);
    cursor_.advance();
  }

  // Writes the first kCount elements of an accumulator: one rank, or all. Comes after `release`.
  template <int kCount>
  __device__ __forceinline__ void write(const float (&values)[kCount], const Stretch& s) {
    constexpr int kHeight = 2 * kCount;
    uint32_t words[kCount < 8 ? 4 : kCount / 2] = {};
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
#pragma unroll
    for (int row = 0; row < kHeight; row += 16) {
      ptx::store_matrices<true>(shared_.out.transposed_fragment(at_, row), words + row / 4);
    }
    ptx::sync_threads(S::kStateBarrier, kGroupThreads);

    constexpr int kRounds = ceil_div(kHeight, 16);
    const int first_row = at_.thread / 8, column = at_.thread % 8 * 8;
    uint32_t chunks[kRounds][4];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      ptx::load_shared<4>(chunks[i], shared_.out.address() + shared_.out.offset(first_row + 16 * i, column));
    }
    T* first = p_.out.template at<T>(s.row, s.token + first_row % S::kTokens, first_row / S::kTokens, s.head) +
               kChannels * work_.slice + column;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (first_row < kHeight && (first_row + 16 * i) % S::kTokens < s.remaining) {
        *reinterpret_cast<uint4*>(first + p_.out.offset(0, 16 * i % S::kTokens, 16 * i / S::kTokens)) = {
            chunks[i][0], chunks[i][1], chunks[i][2], chunks[i][3]};
      }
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
    auto& sums = shared_.column_sums[exchanges_.stage];
    const int warps = 4 * slices(p_.shape);
    if (warps == 4) {
      sums[at_.warp][at_.lane] = {means[0], means[1]};
      ptx::sync_threads(S::kStateBarrier, kGroupThreads);
    } else {
      ptx::Barrier& ready = shared_.column_sums_ready[exchanges_.stage];
      if (at_.thread == 0) ready.arrive_expecting(sizeof(sums));
      for (int block = 0; block < 2; ++block) {
        ptx::send(block, &sums[4 * work_.slice + at_.warp][at_.lane], {means[0], means[1]}, ready);
      }
      ready.wait(exchanges_.parity);
    }
    exchanges_.advance();
    float2 sum = {};
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) sum.x += sums[warp][at_.lane].x, sum.y += sums[warp][at_.lane].y;
    const float share = warps == 4 ? 1.f / kChannels : 0.5f / kChannels;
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

  // Adds up a gradient over the lanes that share its channels, and stores it as this work item's part.
  template <int kRanks>
  __device__ __forceinline__ void write_sums(const View<4>& view, const float (&sums)[kRanks][2]) const {
    if (!view) return;
#pragma unroll
    for (int i = 0; i < 2 * kRanks; ++i) {
      const float sum = row_sum(sums[i / 2][i % 2]);
      const int channel = kChannels * work_.slice + 16 * at_.warp + at_.g + i % 2 * 8;
      if (at_.c == 0) *view.template at<float>(work_.item, work_.head, i / 2, channel) = sum;
    }
  }

  float2 skip;  // D

 private:
  __device__ __forceinline__ void start_load(int step, int stage) {
    if (at_.thread == 0 && step < work_.steps) {
      auto& values = shared_.values[stage];
      ptx::Barrier& loaded = shared_.values_loaded[stage];
      const Stretch s = S::stretch_of(work_, step);
      const auto load_rows = [&](const auto& tile, const CUtensorMap& map) {
        ptx::load_box(tile.address(), map, loaded, kChannels * work_.slice, s.token, 0, s.head, s.row);
      };
      constexpr int kBytes = sizeof(values.v);
      if constexpr (S::kBackwards) {
        const bool with_v = p_.sums.mimo_v && !work_.summary;
        loaded.arrive_expecting(sizeof(values.dy) + with_v * kBytes);
        ptx::load_bytes(values.dy.address(), &S::record_of(p_, work_, step).dy, sizeof(values.dy), loaded);
        if (with_v) load_rows(values.v, p_.v_map);
      } else {
        const bool with_z = p_.in.z && !work_.summary;
        const int dy_ranks = S::kPass != Pass::kReplay || work_.summary ? 0 : p_.options.keep_ranks ? S::R : 1;
        loaded.arrive_expecting((1 + with_z + dy_ranks) * kBytes);
        load_rows(values.v, p_.v_map);
        if (with_z) load_rows(values.z, p_.z_map);
        if constexpr (S::kPass == Pass::kReplay) {
          if (dy_ranks > 0) load_rows(values.dy, p_.dy_map);
        }
      }
    }
    __syncwarp();
  }

  const SweepParams& p_;
  const Work& work_;
  Shared& shared_;
  const Place& at_;
  Cursor<S::kValueStages> cursor_;
  Cursor<2> exchanges_;
};

}  // namespace mamba3::hopper
