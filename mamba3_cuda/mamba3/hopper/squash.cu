// The kernel ahead of a long sweep. It takes the tanh of shared angles once, and not once for each head.
#include "mamba3/algebra.cuh"
#include "mamba3/hopper/kernels.h"

namespace mamba3::hopper {
namespace {

constexpr int kThreads = 256, kOwn = 4;  // tokens to a warp; neither was measured
static_assert(kBlockAngles == 32, "a lane for each angle");
constexpr int kBlockTokens = kThreads / 32 * kOwn;

struct SquashParams {
  Shape shape;
  View<4> angles, rates;
  bool follows_listing;  // which has waited for the caller's grids, so that this can run beside it
};

__global__ void __launch_bounds__(kThreads) squash_kernel(const __grid_constant__ SquashParams p) {
  const uint32_t row_blocks = ceil_div<uint32_t>(p.shape.seqlen, kBlockTokens), row = blockIdx.x / row_blocks;
  const int first = blockIdx.x % row_blocks * kBlockTokens + threadIdx.x / 32 * kOwn, angle = threadIdx.x % 32;
  p.follows_listing ? ptx::let_later_grids_start() : ptx::follow_earlier_grids();
  float x[kOwn] = {};
  with_element(p.angles, p.angles.offset(row, first, 0, angle), [&](const auto* from) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (first + i < p.shape.seqlen && angle < p.shape.angles) x[i] = static_cast<float>(from[i * p.angles.stride[1]]);
    }
  });
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (first + i < p.shape.seqlen) *p.rates.at<float>(row, first + i, 0, angle) = squashed_rate(x[i]);
  }
  if (p.follows_listing && blockIdx.x == 0) ptx::follow_earlier_grids();  // for the sweep, which waits for this grid
}

}  // namespace

cudaError_t launch_squash(SweepJob& job, float* rates, cudaStream_t stream) {
  const SquashParams params{
      job.shape, job.in.angles, {rates, {job.shape.seqlen * kBlockAngles, kBlockAngles, 0, 1}}, makes_listing(job)};
  job.in.angles = params.rates, job.has_rates = true;
  const Grid grid{.blocks = job.shape.batch * ceil_div<int64_t>(job.shape.seqlen, kBlockTokens),
                  .threads = kThreads,
                  .starts_early = true};
  return launch(reinterpret_cast<const void*>(squash_kernel), grid, params, stream);
}

}  // namespace mamba3::hopper
