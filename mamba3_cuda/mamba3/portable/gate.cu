// The norm, the gate and the down-projection as kernels of their own, over the Y that a sweep has staged:
//
//   y = sum over ranks of norm(Y) silu(z mimo_z) out            out = mimo_o norm_weight
//
// The forward needs this only for a norm over several slices. The backward always goes through here.
// A block has a span of one head's tokens. Half a warp has one slice of a token, and a lane four channels.
#include "mamba3/portable/kernels.h"
#include "mamba3/portable/weights.cuh"
#include "mamba3/sequence.cuh"

namespace mamba3::portable {
namespace {

constexpr int kMaxRank = 8;
constexpr int kBatch = 2;  // a thread's tokens whose loads are in flight together; not measured

struct GateParams : SweepJob {
  Staging staging;
};

// For a row of Y: the norm's factor, and the mean over P of norm(Y) times its gradient.
struct Norm {
  float factor, along;
};

// Four channels of a tensor, through the span's tokens and ranks.
template <class Stored>
class Channels {
 public:
  __device__ __forceinline__ Channels(const View<5>& rows, int64_t offset, int count, bool is_aligned)
      : rows_(rows),
        first_(static_cast<Stored*>(rows.data) + offset),
        count_(rows ? count : 0),
        is_aligned_(is_aligned) {}

  __device__ __forceinline__ void read(float (&x)[4], bool wanted, unsigned token, unsigned rank) const {
    const int count = wanted ? count_ : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = !is_aligned_ && i < count ? static_cast<float>(at(token, rank)[i]) : 0.f;
    if (is_aligned_ && count > 0) load_four(x, at(token, rank));
  }

  __device__ __forceinline__ void write(const float (&x)[4], bool wanted, unsigned token, unsigned rank) const {
    const int count = wanted ? count_ : 0;
    if (is_aligned_ && count > 0) store_four(at(token, rank), x);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!is_aligned_ && i < count) at(token, rank)[i] = x[i];
    }
  }

 private:
  __device__ __forceinline__ Stored* at(unsigned token, unsigned rank) const {
    return first_ + token * uint64_t(rows_.stride[1]) + rank * uint64_t(rows_.stride[2]);
  }

  const View<5>& rows_;
  Stored* const first_;
  const int count_;
  const bool is_aligned_;
};

// Y is the type in which Y is staged.
template <class T, class Y, bool kAligned>
class Span {
 public:
  static constexpr int kHalves = 2 * kWarps;

  __device__ __forceinline__ explicit Span(const GateParams& p) : p(p) {}

  template <class Stored = T>
  __device__ __forceinline__ Channels<Stored> of(const View<5>& rows, int channel, int width) const {
    return {rows, rows.offset(row_, first_, 0, head) + channel, width - channel, kAligned};
  }

  template <class Stored = T>
  __device__ __forceinline__ Channels<Stored> of(const View<5>& rows) const {
    return of<Stored>(rows, channel, p.shape.headdim);
  }

  __device__ __forceinline__ void write_out(const float (&x)[4], int token, int rank) const {
    if (kIsWide<T> && p.out.element == Element::kFloat32) return of<float>(p.out).write(x, token < count, token, rank);
    of<Narrow<T>>(p.out).write(x, token < count, token, rank);
  }

  __device__ __forceinline__ bool is_in_sequence(int token) const { return token >= begin_ && token < end_; }

  __device__ __forceinline__ void read_weights(float (&x)[4], int kind, int rank, int first) const {
    load_four(x, weights_.channels(kind, rank) + first);
  }

  __device__ __forceinline__ float gate(float x) const { return p.in.z ? gate_silu<T>(x) : 1.f; }

  // Half a warp to a row. Waits for all warps.
  __device__ __forceinline__ void find_norms(Norm (*norms)[kMaxRank]) const {
    const int P = p.shape.headdim;
#pragma unroll 1
    for (int i = 0; i < ceil_div(count, kHalves) * p.shape.rank; ++i) {
      const int token = i / p.shape.rank * kHalves + threadIdx.x / 16, r = i % p.shape.rank;
      float squares = 0, along = 0;
#pragma unroll 1
      for (int first = threadIdx.x % 16 * 4; first < P; first += kChannels) {
        float y[4], z[4], dy[4], mimo_z[4], out[4];
        of<Y>(p.staging.y, first, P).read(y, is_in_sequence(token), token, r);
        of(p.in.z, first, P).read(z, is_in_sequence(token), token, 0);
        of(p.dy, first, P).read(dy, is_in_sequence(token), token, r);
        read_weights(mimo_z, Weights::kMimoZ, r, first), read_weights(out, Weights::kOut, r, first);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          squares = fmaf(y[j], y[j], squares), along = fmaf(y[j], dy[j] * gate(z[j] * mimo_z[j]) * out[j], along);
        }
      }
      const float factor = norm_factor(lane_sum<1, 8>(squares), P, p.options.norm_eps);
      along = lane_sum<1, 8>(along) * factor / P;
      if (threadIdx.x % 16 == 0) norms[token][r] = {factor, along};
    }
    __syncthreads();
  }

  const GateParams& p;
  const int item = blockIdx.x / p.heads, head = p.first_head + blockIdx.x % p.heads;
  // The warps of one slice take turns at pairs of tokens. With three slices, two warps are left over.
  const int streams = kWarps / slices(p.shape), stream = threadIdx.x / 32 / slices(p.shape);
  const int channel = threadIdx.x / 32 % slices(p.shape) * kChannels + threadIdx.x % 16 * 4;

 private:
  const int spans_ = ceil_div<int>(p.shape.seqlen, p.staging.span);
  const int row_ = item / spans_, first_ = item % spans_ * p.staging.span;

 public:
  const int count = min(p.staging.span, static_cast<int>(p.shape.seqlen) - first_);

 private:
  const Sequences sequences_{p.shape, p.in.cu_seqlens};
  const int begin_ = p.shape.packed ? sequences_.bound(0) - first_ : 0;
  const int end_ = p.shape.packed ? min(sequences_.bound(p.shape.sequences) - first_, count) : count;
  const Weights weights_{p.staging.weights, p.shape, head};
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ GateParams p) {
  __shared__ Norm norms[kLongestSpan][kMaxRank];
  const Span<T, float, kAligned> span(p);
  span.find_norms(norms);
  if (span.stream >= span.streams) return;
  for (int token = 2 * span.stream + threadIdx.x / 16 % 2; token < span.count; token += 2 * span.streams) {
    float z[4], sum[4] = {};
    span.of(p.in.z).read(z, span.is_in_sequence(token), token, 0);
#pragma unroll 1
    for (int r = 0; r < p.shape.rank; ++r) {
      float y[4], mimo_z[4], out[4];
      span.template of<float>(p.staging.y).read(y, span.is_in_sequence(token), token, r);
      span.read_weights(mimo_z, Weights::kMimoZ, r, span.channel),
          span.read_weights(out, Weights::kOut, r, span.channel);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // The sweep has zeroed Y for a padding slot, whose z may be NaN.
        const float own = y[i] == 0 ? 0 : y[i] * norms[token][r].factor * span.gate(z[i] * mimo_z[i]) * out[i];
        sum[i] = p.options.keep_ranks ? own : sum[i] + own;
      }
      if (p.options.keep_ranks || r + 1 == p.shape.rank) span.write_out(sum, token, p.options.keep_ranks ? r : 0);
    }
  }
}

// Each warp's sums over its tokens.
struct alignas(16) WarpSums {
  float mimo_z[kMaxRank][kChannels], out[kMaxRank][kChannels], skip[kChannels];
};

// The two halves of the warp have the same channels. Each adds both halves' share to one of the two sums.
__device__ __forceinline__ void add_to_sums(float* first, const float (&of_first)[4], float* second,
                                            const float (&of_second)[4]) {
  const bool is_upper = threadIdx.x & 16;
  float* to = (is_upper ? second : first) + threadIdx.x % 16 * 4;
  float sums[4];
  load_four(sums, to);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] +=
        (is_upper ? of_second[i] : of_first[i]) + __shfl_xor_sync(kAllLanes, is_upper ? of_first[i] : of_second[i], 16);
  }
  store_four(to, sums);
}

template <class T, class Y, bool kAligned>
__global__ void __launch_bounds__(kThreads, 2) gate_backward_kernel(const __grid_constant__ GateParams p) {
  __shared__ Norm norms[kLongestSpan][kMaxRank];
  __shared__ WarpSums all_sums[kWarps];
  const Span<T, Y, kAligned> span(p);
  WarpSums& sums = all_sums[threadIdx.x / 32];
  for (int i = threadIdx.x % 32; i < p.shape.rank * kChannels; i += 32) {
    sums.mimo_z[i / kChannels][i % kChannels] = sums.out[i / kChannels][i % kChannels] = 0;
  }
  __syncwarp();
  if (p.in.norm_weight) span.find_norms(norms);

  const auto zs = span.of(p.in.z), vs = span.of(p.in.v), dys = span.of(p.dy);
  const auto ys = span.template of<Y>(p.staging.y);
  const auto dYs = span.of(p.staging.dy, span.channel, padded_channels(p.shape));
  const int end = span.stream < span.streams ? span.count : 0;
  float dskip[4] = {};
#pragma unroll 1
  for (int first = 2 * kBatch * span.stream; first < end; first += 2 * kBatch * span.streams) {
    const auto for_each_token = [&](auto visit) {
#pragma unroll
      for (int t = 0; t < kBatch; ++t) visit(t, first + 2 * t + threadIdx.x / 16 % 2);
    };
    float z[kBatch][4], v[kBatch][4], dz[kBatch][4] = {};
    for_each_token([&](int t, int token) {
      zs.read(z[t], span.is_in_sequence(token), token, 0), vs.read(v[t], span.is_in_sequence(token), token, 0);
    });
#pragma unroll 1
    for (int r = 0; r < p.shape.rank; ++r) {
      float y[kBatch][4], dy[kBatch][4], mimo_v[4], mimo_z[4], out[4], dmimo_z[4] = {}, dout[4] = {};
      for_each_token([&](int t, int token) {
        ys.read(y[t], span.is_in_sequence(token), token, r), dys.read(dy[t], span.is_in_sequence(token), token, r);
      });
      span.read_weights(mimo_v, Weights::kMimoV, r, span.channel),
          span.read_weights(mimo_z, Weights::kMimoZ, r, span.channel);
      span.read_weights(out, Weights::kOut, r, span.channel);
      for_each_token([&](int t, int token) {
        const Norm norm = p.in.norm_weight && token < span.count ? norms[token][r] : Norm{1, 0};
        float dY[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float normed = y[t][i] * norm.factor, x = z[t][i] * mimo_z[i], open = gate_sigmoid<T>(x);
          const float gate = p.in.z ? x * open : 1, dx = dy[t][i] * normed * fmaf(gate, 1 - open, open);
          dz[t][i] = fmaf(dx, out[i] * mimo_z[i], dz[t][i]), dmimo_z[i] = fmaf(dx, z[t][i], dmimo_z[i]);
          dY[i] = norm.factor * fmaf(-normed, norm.along, dy[t][i] * gate * out[i]);
          dout[i] = fmaf(dy[t][i] * gate, normed, dout[i]), dskip[i] = fmaf(dY[i], v[t][i] * mimo_v[i], dskip[i]);
        }
        dYs.write(dY, token < span.count, token, r);
      });
      if (p.sums.mimo_z || p.sums.out) add_to_sums(sums.mimo_z[r], dmimo_z, sums.out[r], dout);
    }
    for_each_token([&](int t, int token) { span.write_out(dz[t], token, 0); });
  }
#pragma unroll
  for (float& x : dskip) x = lane_sum<16, 16>(x);
  if (threadIdx.x % 32 < 16) store_four(sums.skip + threadIdx.x % 16 * 4, dskip);
  __syncthreads();

  const int channel = threadIdx.x;
  if (channel >= padded_channels(p.shape)) return;
  const auto write_sum = [&](const View<4>& to, int r, auto part_of) {
    float sum = 0;
#pragma unroll 1
    for (int stream = 0; to && stream < span.streams; ++stream) {
      sum += part_of(all_sums[stream * slices(p.shape) + channel / kChannels])[channel % kChannels];
    }
    if (to) *to.at<float>(span.item, span.head, r, channel) = sum;
  };
  write_sum(p.sums.skip, 0, [](const WarpSums& warp) { return warp.skip; });
#pragma unroll 1
  for (int r = 0; r < p.shape.rank; ++r) {
    write_sum(p.sums.mimo_z, r, [&](const WarpSums& warp) { return warp.mimo_z[r]; });
    write_sum(p.sums.out, r, [&](const WarpSums& warp) { return warp.out[r]; });
  }
}

template <class T, bool kAligned>
const void* kernel_for(Pass pass, const Staging& staging) {
  if (pass == Pass::kForward) return reinterpret_cast<const void*>(gate_kernel<T, kAligned>);
  const bool y_is_wide = staging.y.element == Element::kFloat32;
  return reinterpret_cast<const void*>(y_is_wide ? gate_backward_kernel<T, float, kAligned>
                                                 : gate_backward_kernel<T, T, kAligned>);
}

}  // namespace

cudaError_t launch_gate(Pass pass, const SweepJob& job, const Staging& staging, bool is_aligned, cudaStream_t stream) {
  const Shape& shape = job.shape;
  const void* kernel = with_type(shape.dtype, [&]<DType kDType>() {
    return is_aligned ? kernel_for<TypeOf<kDType>, true>(pass, staging)
                      : kernel_for<TypeOf<kDType>, false>(pass, staging);
  });
  const int64_t items = shape.batch * ceil_div<int64_t>(shape.seqlen, staging.span);
  return launch(kernel, {items * job.heads, kThreads}, GateParams{job, staging}, stream);
}

}  // namespace mamba3::portable
