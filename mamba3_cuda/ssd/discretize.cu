// dt has heads innermost and the scan wants tokens innermost, so a block turns a tile of 32 x 32 in shared memory.
#include "ssd/discretize.h"

#include "common/activations.cuh"
#include "common/launch.h"
#include "common/pack.cuh"

namespace mamba3::ssd {
namespace {

constexpr int kSide = 32, kWarps = 8, kThreads = 32 * kWarps, kRounds = kSide / kWarps;
static_assert(kSide == 32 && kSide % kWarps == 0, "a lane for each column of a tile, and as many rows for each warp");

using Tile = float[kSide][kSide + 1];  // [token][head]

// Lanes run along the innermost axis of whichever tensor is being touched, and warps along the other.
struct Place {
  int64_t part, row, first_token, first_head;
  int lane, warp;

  __device__ explicit Place(const Discretization& in) : lane(threadIdx.x % 32), warp(threadIdx.x / 32) {
    const unsigned head_tiles = ceil_div<int64_t>(in.heads, kSide), token_tiles = ceil_div<int64_t>(in.seqlen, kSide);
    const unsigned tile = blockIdx.x / head_tiles;
    part = tile;
    row = tile / token_tiles;
    first_token = int64_t{tile % token_tiles} * kSide;
    first_head = int64_t{blockIdx.x % head_tiles} * kSide;
  }
};

// dt + bias at this lane's head and this warp's tokens.
template <class T>
__device__ __forceinline__ void load_biased(float (&biased)[kRounds], const Discretization& in, const Place& at) {
  const int64_t head = min(at.first_head + at.lane, in.heads - 1);
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int64_t token = min(at.first_token + at.warp + i * kWarps, in.seqlen - 1);
    biased[i] = static_cast<float>(*in.dt.at<T>(at.row, token, head));
  }
  const float bias = read_or(0.f, in.bias, head);
#pragma unroll
  for (float& value : biased) value += bias;
}

struct Step {
  float size, slope;
};

__device__ __forceinline__ Step step_of(float biased, const Discretization& in) {
  Step step{biased, 1.f};
  if (in.softplus && biased < kSoftplusLimit) {
    const Softplus smooth(biased);
    step = {smooth.value, smooth.slope};
  }
  if (step.size < in.low) return {in.low, 0.f};
  if (step.size > in.high) return {in.high, 0.f};
  return step;
}

template <class T>
__global__ void __launch_bounds__(kThreads) discretize(const __grid_constant__ ForwardParams params) {
  __shared__ Tile steps;
  __shared__ float rates[kSide];
  const Discretization& in = params.in;
  const Place at(in);
  float biased[kRounds];
  load_biased<T>(biased, in, at);
  if (at.warp == 0) rates[at.lane] = read_or(0.f, in.A, min(at.first_head + at.lane, in.heads - 1));
#pragma unroll
  for (int i = 0; i < kRounds; ++i) steps[at.warp + i * kWarps][at.lane] = step_of(biased[i], in).size;
  __syncthreads();
#pragma unroll
  for (int i = at.warp; i < kSide; i += kWarps) {
    const int64_t token = at.first_token + at.lane, head = at.first_head + i;
    if (token >= in.seqlen || head >= in.heads) return;
    *params.step.at<float>(at.row, head, token) = steps[at.lane][i];
    *params.adt.at<float>(at.row, head, token) = steps[at.lane][i] * rates[i];
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) discretize_backward(const __grid_constant__ BackwardParams params) {
  __shared__ Tile dsteps, dadts;
  __shared__ float shares[2][kWarps][kSide];
  const Discretization& in = params.in;
  const Place at(in);
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int column = at.warp + i * kWarps;
    const int64_t token = min(at.first_token + at.lane, in.seqlen - 1);
    const int64_t head = min(at.first_head + column, in.heads - 1);
    dsteps[at.lane][column] = *params.dstep.at<float>(at.row, head, token);
    dadts[at.lane][column] = *params.dadt.at<float>(at.row, head, token);
  }
  float biased[kRounds];
  load_biased<T>(biased, in, at);
  const int64_t head = at.first_head + at.lane;
  const float rate = read_or(0.f, in.A, min(head, in.heads - 1));
  __syncthreads();

  float drate = 0, dbias = 0;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int line = at.warp + i * kWarps;
    if (at.first_token + line >= in.seqlen || head >= in.heads) break;
    const Step step = step_of(biased[i], in);
    const float dadt = dadts[line][at.lane];
    const float ddt = step.slope == 0 ? 0.f : step.slope * fmaf(dadt, rate, dsteps[line][at.lane]);
    *params.ddt.at<T>(at.row, at.first_token + line, head) = static_cast<T>(ddt);
    drate = fmaf(dadt, step.size, drate);
    dbias += ddt;
  }
  shares[0][at.warp][at.lane] = drate;
  shares[1][at.warp][at.lane] = dbias;
  __syncthreads();
  if (at.warp >= 2 || head >= in.heads) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += shares[at.warp][warp][at.lane];
  *params.sums.at(at.part, at.warp, head) = sum;
}

Grid grid_for(const Discretization& in) { return {count_parts(in) * ceil_div<int64_t>(in.heads, kSide), kThreads}; }

}  // namespace

int64_t count_parts(const Discretization& in) { return in.batch * ceil_div<int64_t>(in.seqlen, kSide); }

cudaError_t launch_forward(const ForwardParams& params, cudaStream_t stream) {
  const void* kernel = kernel_for(params.in.dt.element, []<class T>(T) { return discretize<T>; });
  return launch(kernel, grid_for(params.in), params, stream);
}

cudaError_t launch_backward(const BackwardParams& params, cudaStream_t stream) {
  const void* kernel = kernel_for(params.in.dt.element, []<class T>(T) { return discretize_backward<T>; });
  MAMBA3_TRY(launch(kernel, grid_for(params.in), params, stream));
  return launch_sum_parts(params.sums, stream);
}

}  // namespace mamba3::ssd
