// The kernel ahead of the portable sweeps. It takes the strides and dtypes of the parameters out of their loops.
#include "mamba3/portable/kernels.h"
#include "mamba3/portable/weights.cuh"
#include "mamba3/scan/factors.cuh"

namespace mamba3::portable {
namespace {

struct StagingParams : SweepJob {
  Staging staging;
};

// In the order in which Weights reads them.
__device__ float weight_at(const StagingParams& p, int head, int index) {
  const Inputs& in = p.in;
  const int R = p.shape.rank, N = padded_columns(p.shape), P = padded_channels(p.shape);
  if (index < 2 * R * N) {
    const int panel = index % N / kColumns;
    const PanelColumn column(p.shape, p.options.interleaved, panel, index % kColumns / 2 * 2);
    const View<3>& bias = index / N / R == kQuerySide ? in.q_bias : in.k_bias;
    const auto read = [&](int i) {
      return i < column.remaining ? read_or(0.f, bias, head, index / N % R, column.index + i) : 0;
    };
    float pair[2] = {read(0), read(1)};
    if (element_bytes(p.shape) == 2 && kBlockAngles * panel >= p.shape.angles)
      factor_pair(pair, p.shape.dtype == DType::kBFloat16);
    return index % 2 ? pair[1] : pair[0];
  }
  index -= 2 * R * N;
  const int kind = index / P / R, rank = index / P % R, channel = index % P;
  if (channel >= p.shape.headdim) return 0;
  if (kind == Weights::kSkip) return read_or(0.f, in.D, head, channel);
  if (kind != Weights::kOut) return read_or(1.f, kind == Weights::kMimoV ? in.mimo_v : in.mimo_z, head, rank, channel);
  return read_or(1.f, in.mimo_o, head, rank, channel) * read_or(1.f, in.norm_weight, head, channel);
}

__device__ void take_snapshot(const StagingParams& p, int64_t sequence, int head) {
  const Boundary& boundary = p.boundary;
  const int64_t row = boundary.slots ? load_index(boundary.slots, sequence) : sequence;
  if (row < 0 || row >= boundary.rows || (boundary.has_state && !*boundary.has_state.at<bool>(sequence))) return;
  if (const int angle = threadIdx.x; angle < p.shape.angles) {
    write(read_or(0.f, boundary.initial.angle, row, head, angle), p.staging.angle, sequence, head, angle);
  }
  for (int r = 0, n = threadIdx.x; r < p.shape.rank && n < p.shape.d_state; ++r) {
    write(read_or(0.f, boundary.initial.k, row, r, head, n), p.staging.k, sequence, r, head, n);
  }
}

constexpr int64_t weight_blocks(const Shape& shape) { return ceil_div(weight_count(shape), kThreads); }

__global__ void __launch_bounds__(kThreads) staging_kernel(const __grid_constant__ StagingParams p) {
  const int head = blockIdx.x % p.shape.heads, part = blockIdx.x / p.shape.heads, count = weight_count(p.shape);
  if (part >= weight_blocks(p.shape)) return take_snapshot(p, part - weight_blocks(p.shape), head);
  const int index = part * kThreads + threadIdx.x;
  if (index < count) p.staging.weights[int64_t{head} * count + index] = weight_at(p, head, index);
}

}  // namespace

cudaError_t launch_staging(const SweepJob& job, const Staging& staging, cudaStream_t stream) {
  const int64_t parts = weight_blocks(job.shape) + (staging.k ? job.shape.sequences : 0);
  return launch(reinterpret_cast<const void*>(staging_kernel), {parts * job.shape.heads, kThreads},
                StagingParams{job, staging}, stream);
}

}  // namespace mamba3::portable
