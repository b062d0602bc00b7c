// A block is a few columns wide and as deep as the parts are many, so that no thread has a long chain of loads.
#include "reduce/sum_parts.h"

#include "common/launch.h"
#include "common/numeric.cuh"

namespace mamba3 {
namespace {

// None of these was measured.
constexpr int kThreads = 512;
constexpr int kLeastWidth = 8;  // a sector
constexpr int kLoadsInFlight = 8;
constexpr int kMostParts = 1024, kFoldedParts = 64;
static_assert((kThreads & (kThreads - 1)) == 0, "the block is halved down to its width");

struct Params {
  PartialSums sums;
  int64_t size;  // of the data, whose last part may be cut short
  int width;
};

__global__ void __launch_bounds__(kThreads) sum_parts(const __grid_constant__ Params params) {
  __shared__ float shares[kThreads];
  const PartialSums& sums = params.sums;
  const int width = params.width, depth = kThreads / width;
  const int plane = blockIdx.x % sums.planes;
  const int64_t column = int64_t{blockIdx.x / sums.planes} * width + threadIdx.x % width;
  if (!sums.totals[plane]) return;

  float sum = 0;
  for (int64_t first = threadIdx.x / width; first < sums.parts; first += kLoadsInFlight * depth) {
    float values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const float* from = sums.at(first + i * depth, plane, column);
      values[i] = from < sums.data + params.size && column < sums.columns ? *from : 0.f;
    }
#pragma unroll
    for (const float value : values) sum += value;
  }
  for (int half = kThreads / 2; half >= width; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) shares[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += shares[threadIdx.x + half];
  }
  if (threadIdx.x < width && column < sums.columns) write(sum, sums.totals[plane], column);
}

cudaError_t launch_pass(const PartialSums& sums, int64_t size, cudaStream_t stream) {
  int width = kThreads;
  while (width > kLeastWidth && kThreads / width * kLoadsInFlight < sums.parts) width /= 2;
  const Grid grid{ceil_div<int64_t>(sums.columns, width) * sums.planes, kThreads};
  return launch(reinterpret_cast<const void*>(sum_parts), grid, Params{sums, size, width}, stream);
}

}  // namespace

cudaError_t launch_sum_parts(const PartialSums& sums, cudaStream_t stream) {
  if (sums.parts <= kMostParts) return launch_pass(sums, sums.size(), stream);
  // Many narrow parts would keep few blocks busy for long. Read as fewer and wider ones, they fold into the first.
  PartialSums folded = sums;
  folded.parts = kFoldedParts;
  const PartialSums wide{sums.data, ceil_div<int64_t>(sums.parts, kFoldedParts), folded.size(), 1, {{sums.data, {1}}}};
  MAMBA3_TRY(launch_pass(wide, sums.size(), stream));
  return launch_pass(folded, folded.size(), stream);
}

}  // namespace mamba3
