// A block takes one row, in two passes:
//
//   loss = max + log(sum of exp(x - max)) - x[label]          dx = scale (softmax(x) - onehot(label))
//
// The second pass runs backwards, so that it begins with what the first has just left in L2.
#include "cross_entropy/cross_entropy.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "common/launch.h"
#include "common/pack.cuh"
#include "common/ptx_sm80.cuh"

namespace mamba3::cross_entropy {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kInFlight = 4;  // 16-byte loads of a thread: 64 KB for a full block, enough to cover DRAM's latency

// The sum of exp(x - peak) over some logits, and their largest. It starts finite, so that no difference is NaN.
struct Exponentials {
  float peak = -FLT_MAX, sum = 0.f;

  __device__ __forceinline__ float relative(float x) const { return ptx::exp2((x - peak) * kLog2E); }

  __device__ __forceinline__ void raise_to(float higher) {
    sum *= ptx::exp2((peak - higher) * kLog2E);
    peak = higher;
  }

  __device__ __forceinline__ void merge_over_warp() {
    float highest = peak;
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, mask));
    raise_to(highest);
    sum = warp_sum(sum);
  }

  __device__ __forceinline__ void merge_over_block() {
    __shared__ float2 shares[kMaxThreads / 32];
    const int lane = threadIdx.x % 32;
    merge_over_warp();
    if (lane == 0) shares[threadIdx.x / 32] = {peak, sum};
    __syncthreads();
    *this = lane < blockDim.x / 32 ? Exponentials{shares[lane].x, shares[lane].y} : Exponentials{};
    merge_over_warp();
  }
};

template <class T>
__global__ void __launch_bounds__(kMaxThreads) rows_kernel(const __grid_constant__ Params params) {
  constexpr int kSize = 16 / sizeof(T);
  static_assert(kAlignment % kSize == 0);
  using Packed = Pack<T, kSize>;

  const int64_t row = blockIdx.x, label = *params.labels.at<int64_t>(row);
  T* const logits = params.logits.at<T>(row);
  const int size = params.vocabulary, own = threadIdx.x * kSize, pitch = blockDim.x * kSize;
  const int rounds = ceil_div(size, kInFlight * pitch);
  float values[kSize];

  // Hands this thread's packs of one round to `use`, with the column of each.
  const auto for_packs = [&](int round, auto use) {
    const int first = round * kInFlight * pitch + own;
    Packed packs[kInFlight];
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
      if (first + p * pitch < size) packs[p] = Packed::load(logits + first + p * pitch);
    }
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
      if (first + p * pitch < size) use(packs[p], first + p * pitch);
    }
  };

  if (label == params.ignore_index || label < 0 || label >= size) {
    const float result = label == params.ignore_index ? 0.f : NAN;
    if (threadIdx.x == 0) *params.losses.at<float>(row) = result;
    if (!params.scales) return;
    for (float& value : values) value = result;
    for (int column = own; column < size; column += pitch) Packed::of(values).store(logits + column);
    return;
  }

  Exponentials all;
  for (int round = 0; round < rounds; ++round) {
    for_packs(round, [&](const Packed& pack, int column) {
      float highest = all.peak;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        values[i] = column + i < size ? pack[i] : -INFINITY;
        highest = fmaxf(highest, values[i]);
      }
      all.raise_to(highest);
#pragma unroll
      for (const float value : values) all.sum += all.relative(value);
    });
  }
  // Read ahead of the block's barrier, after which the row is overwritten.
  const float chosen = threadIdx.x == 0 ? static_cast<float>(logits[label]) : 0.f;
  all.merge_over_block();
  if (threadIdx.x == 0) *params.losses.at<float>(row) = logf(all.sum) + (all.peak - chosen);
  if (!params.scales) return;

  const float scale = *params.scales.at<float>(row), share = scale / all.sum;
  for (int round = rounds - 1; round >= 0; --round) {
    for_packs(round, [&](const Packed& pack, int column) {
      const int place = static_cast<int>(label) - column;
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = fmaf(all.relative(pack[i]), share, i == place ? -scale : 0.f);
      Packed::of(values).store(logits + column);
    });
  }
}

}  // namespace

cudaError_t launch_rows(const Params& params, cudaStream_t stream) {
  const int warps = ceil_div(params.vocabulary, 32 * kInFlight * 16 / bytes_of(params.logits.element));
  const void* kernel = kernel_for(params.logits.element, []<class T>(T) { return rows_kernel<T>; });
  return launch(kernel, {params.rows, std::min(32 * warps, kMaxThreads)}, params, stream);
}

}  // namespace mamba3::cross_entropy
