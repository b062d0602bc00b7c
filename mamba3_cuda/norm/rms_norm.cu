// A team of threads holds one group of one token in registers, 16 channels to a thread, so each element moves once.
//
//   n = s / sqrt(mean(s s) + eps)      y = n weight + bias      ds = (dn - n mean(dn n)) / sqrt(mean(s s) + eps)
//
// s is x, x + residual or x silu(z). The backward finds the root again, which is cheaper than having stored it. Its
// teams stay on one group and stride over the tokens, with the parameters' gradients in shared memory.
//
// LayerNorm first takes the mean from s, in a sum of its own so that no digits cancel, and later that of dn from dn.
#include "norm/rms_norm.h"

#include <algorithm>
#include <bit>

#include "common/activations.cuh"
#include "common/launch.h"
#include "common/pack.cuh"

namespace mamba3::norm {
namespace {

constexpr int kOwn = 16;
constexpr int kPacks = kOwn / kPack;
constexpr int kMaxThreads = kMaxGroupSize / kOwn;
constexpr int kSharedBlock = 128;  // threads in a block whose teams are a warp or less; not measured
static_assert(kOwn % kPack == 0, "a thread has whole packs");
static_assert(ptx::kRegistersPerSm / kMaxThreads == 128, "count_parts takes kMaxThreads to fill an SM");

// Either a power of two up to a warp, or a whole block.
int team_size(const Params& params) {
  const unsigned threads = ceil_div(params.group_size, kOwn);
  return threads <= 32 ? std::bit_ceil(threads) : 32 * ceil_div(threads, 32u);
}

template <class Base>
struct WithTeams : Base {
  int team;
  bool prefetches;
};

// A thread's place in its team.
class Member {
 public:
  int64_t team_index, group;  // the first counts teams of one group

  template <class KernelParams>
  __device__ __forceinline__ explicit Member(const KernelParams& params) : team_(params.team) {
    const unsigned flat = team_ > 32 ? blockIdx.x : blockIdx.x * (kSharedBlock / team_) + threadIdx.x / team_;
    team_index = flat / params.groups, group = flat % params.groups;
    first_ = (team_ > 32 ? threadIdx.x : threadIdx.x & (team_ - 1)) * kPack;
    size_ = params.group_size;
  }

  __device__ __forceinline__ int channel(int pack) const { return first_ + pack * team_ * kPack; }
  __device__ __forceinline__ bool owns(int pack) const { return channel(pack) < size_; }

  // Keeps the compiler from holding an address for every pack of every tensor across this point.
  __device__ __forceinline__ void renew() { first_ = ptx::opaque(first_); }

  // Every thread of the block must call it. `side` alternates between calls, which spares a barrier.
  template <int kCount>
  __device__ __forceinline__ void sum_over_team(float (&values)[kCount], int side) const {
    __shared__ float shares[2][kCount][kMaxThreads / 32];
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) {
#pragma unroll
      for (float& value : values) {
        const float other = __shfl_xor_sync(kAllLanes, value, mask);
        value += mask < team_ ? other : 0.f;
      }
    }
    if (team_ <= 32) return;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane == 0) shares[side][i][threadIdx.x / 32] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = warp_sum(lane < team_ / 32 ? shares[side][i][lane] : 0.f);
  }

 private:
  int team_, first_, size_;
};

// A thread's channels of one tensor. What does not exist reads as zero.
template <class T>
class Share {
 public:
  __device__ __forceinline__ Share(const Groups& view, const Member& me, int64_t token, bool exists) {
    const T* from = view.at<T>(token, me.group);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (exists && me.owns(p)) packs_[p] = Pack<T, kPack>::load(from + me.channel(p));
    }
  }

  __device__ __forceinline__ float operator[](int i) const { return packs_[i / kPack][i % kPack]; }

  // What was computed from these values will be computed again, and so need not wait in registers.
  __device__ __forceinline__ void renew() {
    uint32_t words[sizeof(packs_) / 4];
    memcpy(words, packs_, sizeof(words));
#pragma unroll
    for (uint32_t& word : words) word = ptx::opaque(word);
    memcpy(packs_, words, sizeof(words));
  }

 private:
  Pack<T, kPack> packs_[kPacks] = {};
};

template <class T, class Value>
__device__ __forceinline__ void store(Value value, const Groups& view, const Member& me, int64_t token) {
  T* to = view.at<T>(token, me.group);
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = value(p * kPack + i);
    if (me.owns(p)) Pack<T, kPack>::of(values).store(to + me.channel(p));
  }
}

template <class T>
__device__ __forceinline__ void prefetch(const Groups& view, const Member& me, int64_t token) {
  ptx::prefetch(view.at<T>(token, me.group) + me.channel(0) * kPacks);
}

template <class T>
__device__ __forceinline__ void load_parameter(float (&values)[kOwn], const Groups& view, const Member& me) {
  const auto load_as = [&]<class Stored>(Stored) {
    const Share<Stored> share(view, me, 0, true);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) values[i] = share[i];
  };
  view.element == Element::kFloat32 ? load_as(float{}) : load_as(T{});
}

// n becomes n weight + bias.
template <class T>
__device__ __forceinline__ void scale_and_shift(float (&values)[kOwn], const Params& params, const Member& me) {
  float parameter[kOwn];
  load_parameter<T>(parameter, params.weight, me);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) values[i] *= parameter[i];
  if (!params.bias) return;
  load_parameter<T>(parameter, params.bias, me);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) values[i] += parameter[i];
}

extern __shared__ __align__(16) float running_sums[];

// A thread's part of a parameter's gradient. Nobody else touches it; it is here because registers are short.
class RunningSums {
 public:
  __device__ __forceinline__ explicit RunningSums(int plane) : plane_(plane) {}

  __device__ __forceinline__ void clear() const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) Sums{}.store(place(p));
  }

  template <class Term>
  __device__ __forceinline__ void add(Term term) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const Sums old = Sums::load(place(p));
      float sums[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i] = old[i] + term(p * kPack + i);
      Sums::of(sums).store(place(p));
    }
  }

  __device__ __forceinline__ void hand_over(const BackwardParams& params, const Member& me) const {
    float* to = params.sums.at(me.team_index, plane_, me.group * params.group_size);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (me.owns(p)) Sums::load(place(p)).store(to + me.channel(p));
    }
  }

 private:
  using Sums = Pack<float, kPack>;

  __device__ __forceinline__ float* place(int pack) const {
    return running_sums + ((plane_ * kPacks + pack) * blockDim.x + threadIdx.x) * kPack;
  }

  int plane_;
};

// The mean of s over the group, and what is left of s without it. The zeros that fill the last pack stay zeros.
template <bool kCentered>
class Centering {
 public:
  template <class Value>
  __device__ __forceinline__ Centering(Value s, const Params& params, const Member& me, int side) {
    if constexpr (kCentered) {
      float sum[1] = {};
#pragma unroll
      for (int i = 0; i < kOwn; ++i) sum[0] += s(i);
      me.sum_over_team(sum, side);
      mean_ = __fdividef(sum[0], params.true_size);
#pragma unroll
      for (int p = 0; p < kPacks; ++p) real_ += min(max(static_cast<int>(params.true_size) - me.channel(p), 0), kPack);
    }
  }

  __device__ __forceinline__ float operator()(float s, int i) const {
    return !kCentered ? s : i < real_ ? s - mean_ : 0.f;
  }

 private:
  float mean_ = 0;
  int real_ = 0;  // a thread's channels ascend, so those that exist are its first
};

enum class Gate { kNone, kBefore, kAfter };  // the norm

template <class T, class Stream, Gate kGate, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads) norm_forward(const __grid_constant__ WithTeams<ForwardParams> params) {
  const Member me(params);
  const int64_t token = me.team_index;
  const bool exists = token < params.tokens;
  // In a decode step the weight is all that comes from memory, and it is needed only after the sum.
  if (token == 0 && me.channel(0) * kPacks < params.group_size) {
    params.weight.element == Element::kFloat32 ? prefetch<float>(params.weight, me, 0)
                                               : prefetch<T>(params.weight, me, 0);
  }
  ptx::follow_earlier_grids();
  const Share<T> x(params.x, me, token, exists), z(params.z, me, token, exists && kGate != Gate::kNone);
  const Share<Stream> residual(params.residual, me, token, exists && kGate == Gate::kNone && params.residual);

  float values[kOwn], squares[1] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    values[i] = kGate == Gate::kNone ? x[i] + residual[i] : kGate == Gate::kBefore ? x[i] * silu(z[i]) : x[i];
    if (!kCentered) squares[0] = fmaf(values[i], values[i], squares[0]);
  }
  const auto current = [&](int i) { return values[i]; };
  if (kGate == Gate::kNone && exists && params.sum) store<Stream>(current, params.sum, me, token);
  if constexpr (kCentered) {
    const Centering<true> center(current, params, me, 1);
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      values[i] = center(values[i], i), squares[0] = fmaf(values[i], values[i], squares[0]);
  }
  me.sum_over_team(squares, 0);
  if (!exists) return;

  const float scale = rsqrtf(__fdividef(squares[0], params.true_size) + params.eps);
#pragma unroll
  for (float& value : values) value *= scale;
  scale_and_shift<T>(values, params, me);
  if constexpr (kGate == Gate::kAfter) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) values[i] *= silu(z[i]);
  }
  store<T>(current, params.y, me, token);
}

template <class T, class Stream, Gate kGate, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads) norm_backward(const __grid_constant__ WithTeams<BackwardParams> params) {
  Member me(params);
  const int64_t parts = params.sums.parts;
  const RunningSums dweight(0), dbias(1);
  dweight.clear();
  if (params.bias) dbias.clear();

  int side = 0;
  for (int64_t first = 0; first < params.tokens; first += parts, side ^= 1) {
    const int64_t token = first + me.team_index;
    const bool exists = me.team_index < parts && token < params.tokens;
    Share<Stream> x(params.sum, me, token, exists);
    const Share<Stream> dsum(params.dsum, me, token, exists && kGate == Gate::kNone && params.dsum);
    Share<T> dy(params.y, me, token, exists), z(params.z, me, token, exists && kGate != Gate::kNone);
    if (sizeof(T) == 2 && params.prefetches && token + parts < params.tokens &&
        me.channel(0) * kPacks < params.group_size) {
      prefetch<Stream>(params.sum, me, token + parts), prefetch<T>(params.y, me, token + parts);
      if (kGate != Gate::kNone) prefetch<T>(params.z, me, token + parts);
    }
    const auto uncentered = [&](int i) { return kGate == Gate::kBefore ? x[i] * silu(z[i]) : x[i]; };
    const Centering<kCentered> center(uncentered, params, me, side);
    const auto s = [&](int i) { return center(uncentered(i), i); };
    const auto daffine = [&](int i) { return kGate == Gate::kAfter ? dy[i] * silu(z[i]) : dy[i]; };

    float values[kOwn], sums[2 + kCentered] = {};
    load_parameter<T>(values, params.weight, me);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      values[i] *= daffine(i);  // dn
      sums[0] = fmaf(s(i), s(i), sums[0]);
      sums[1] = fmaf(s(i), values[i], sums[1]);
      if constexpr (kCentered) sums[2] += values[i];
    }
    if (params.bias) dbias.add(daffine);
    me.sum_over_team(sums, side);
    if (!exists) continue;
    if (kGate != Gate::kNone) me.renew(), x.renew(), dy.renew(), z.renew();

    const float scale = rsqrtf(__fdividef(sums[0], params.true_size) + params.eps);
    const float overlap = __fdividef(sums[1] * scale, params.true_size);
    if constexpr (kCentered) {
#pragma unroll
      for (float& dn : values) dn -= __fdividef(sums[2], params.true_size);
    }
    dweight.add([&](int i) { return daffine(i) * (s(i) * scale); });
#pragma unroll
    for (int i = 0; i < kOwn; ++i) values[i] = (values[i] - s(i) * scale * overlap) * scale;  // ds

    if constexpr (kGate == Gate::kNone) {
      const auto dx = [&](int i) { return values[i] + dsum[i]; };
      store<T>(dx, params.dx, me, token);
      if (!std::is_same_v<T, Stream> && params.dresidual) store<Stream>(dx, params.dresidual, me, token);
    } else if constexpr (kGate == Gate::kBefore) {
      store<T>([&](int i) { return values[i] * silu(z[i]); }, params.dx, me, token);
      store<T>([&](int i) { return values[i] * x[i] * silu_slope(z[i]); }, params.dz, me, token);
    } else {
      store<T>([&](int i) { return values[i]; }, params.dx, me, token);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) values[i] = s(i) * scale;
      scale_and_shift<T>(values, params, me);
      store<T>([&](int i) { return values[i] * dy[i] * silu_slope(z[i]); }, params.dz, me, token);
    }
  }

  if (me.team_index >= parts) return;
  dweight.hand_over(params, me);
  if (params.bias) dbias.hand_over(params, me);
}

template <class KernelParams, class T, class Stream, Gate kGate>
const void* instance(bool centered) {
  if constexpr (std::is_same_v<KernelParams, ForwardParams>) {
    return reinterpret_cast<const void*>(centered ? norm_forward<T, Stream, kGate, true>
                                                  : norm_forward<T, Stream, kGate, false>);
  } else {
    return reinterpret_cast<const void*>(centered ? norm_backward<T, Stream, kGate, true>
                                                  : norm_backward<T, Stream, kGate, false>);
  }
}

template <class KernelParams>
cudaError_t launch_teams(const KernelParams& params, int64_t teams_per_group, int shared_floats_per_thread,
                         bool prefetches, bool starts_early, cudaStream_t stream) {
  const void* kernel = kernel_for(params.y.element, [&]<class T>(T) {
    if (params.z && params.norm_before_gate) return instance<KernelParams, T, T, Gate::kAfter>(params.centered);
    if (params.z) return instance<KernelParams, T, T, Gate::kBefore>(params.centered);
    if (params.sum && params.sum.element == Element::kFloat32)
      return instance<KernelParams, T, float, Gate::kNone>(params.centered);
    return instance<KernelParams, T, T, Gate::kNone>(params.centered);
  });
  const int team = team_size(params), threads = team > 32 ? team : kSharedBlock;
  const int64_t teams = teams_per_group * params.groups;
  if (teams > UINT32_MAX - kSharedBlock) return cudaErrorInvalidConfiguration;
  const Grid grid{.blocks = ceil_div<int64_t>(teams, threads / team),
                  .threads = threads,
                  .shared_bytes = threads * shared_floats_per_thread * 4,
                  .starts_early = starts_early};
  return launch(kernel, grid, WithTeams<KernelParams>{params, team, prefetches}, stream);
}

// Whether an SM's own loads leave too few bytes in flight. On an H100, prefetching the next token gains 10% or more up
// to this many, and loses 5% above.
bool needs_prefetch(const BackwardParams& params) {
  constexpr int kTooFewBytes = 32 * 1024;
  int bytes_per_channel = 0;
  for (const Groups& view : {params.sum, params.dsum, params.y, params.z}) {
    if (view) bytes_per_channel += bytes_of(view.element);
  }
  const int team = team_size(params);
  return team > 32 && kMaxThreads / team * params.group_size * bytes_per_channel <= kTooFewBytes;
}

}  // namespace

// As many teams as the card holds at once, at the 128 registers that the largest team leaves a thread.
int64_t count_parts(const Params& params, int sm_count) {
  const int64_t resident = std::max<int64_t>(1, int64_t{sm_count} * (kMaxThreads / team_size(params)) / params.groups);
  return params.tokens == 0 ? 0 : ceil_div(params.tokens, ceil_div(params.tokens, resident));
}

cudaError_t launch_forward(const ForwardParams& params, bool starts_early, cudaStream_t stream) {
  return launch_teams(params, params.tokens, 0, false, starts_early, stream);
}

cudaError_t launch_backward(const BackwardParams& params, cudaStream_t stream) {
  MAMBA3_TRY(launch_teams(params, params.sums.parts, params.sums.planes * kOwn, needs_prefetch(params), false, stream));
  return launch_sum_parts(params.sums, stream);
}

}  // namespace mamba3::norm
