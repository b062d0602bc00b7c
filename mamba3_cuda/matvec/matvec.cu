// A block owns 16 rows of W, and its warps take turns along them. The rows go from memory straight into the tensor
// cores' A operand, and the tokens are the 8 columns of B. A sum may take its terms in any order, so a lane loads 16
// neighbouring bytes of W and of x where the instruction would have it gather pairs.
//
// Under a gate the 16 rows are 8 of the values and their 8 gates, so that one lane ends up with both.
//
// A token is a chain of short kernels, and the memory would idle at each link. So from compute capability 9.0 a block
// starts while the kernels before it still run, and calls its rows into L2 until x is there.
#include "matvec/matvec.h"

#include <algorithm>

#include "common/activations.cuh"
#include "common/launch.h"

namespace mamba3::matvec {
namespace {

constexpr int kRows = 16;
constexpr int kLoads = 4;                  // of each row, that a lane has in flight
constexpr int kTurn = 4 * kPack * kLoads;  // columns that a warp takes at a time
constexpr int kMinWarps = 8, kMaxWarps = 16;
constexpr int kWarpsPerSm = 16;  // half of those that fit, which leaves room for the next kernel
constexpr int64_t kPrefetchBytes = 6 << 20;

struct Arguments : Params {
  unsigned early_blocks, early_bytes;  // these blocks call in so much of each row
};

// Beyond the last row it is the last, whose products are then dropped.
template <class T>
__device__ __forceinline__ const T* row_of(const Params& p, int row) {
  const int own = p.is_gated ? blockIdx.x * (kRows / 2) + row % (kRows / 2) : blockIdx.x * kRows + row;
  const int64_t index = min(own, p.width - 1) + (p.is_gated && row >= kRows / 2 ? int64_t{p.width} : 0);
  return static_cast<const T*>(p.weight) + index * p.depth;
}

template <class T>
__device__ __forceinline__ void multiply(float (&sums)[4], uint4 upper, uint4 lower, uint4 x) {
  constexpr bool kBFloat16 = std::is_same_v<T, bf16>;
  ptx::multiply_warp<kBFloat16>(sums, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
  ptx::multiply_warp<kBFloat16>(sums, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
}

template <class T>
__device__ __forceinline__ void store_token(const Params& p, int token, int row, float upper, float lower) {
  if (token >= p.tokens) return;
  T* const y = static_cast<T*>(p.y) + int64_t{token} * p.width;
  const int first = blockIdx.x * (p.is_gated ? kRows / 2 : kRows) + row;
  if (p.is_gated) {
    // Rounded first, as they would be between two kernels.
    const float2 both = unpack<T>(pack<T>(upper, lower));
    upper = both.x * silu(both.y);
  } else if (first + kRows / 2 < p.width) {
    y[first + kRows / 2] = static_cast<T>(lower);
  }
  if (first < p.width) y[first] = static_cast<T>(upper);
}

template <class T>
__global__ void __launch_bounds__(32 * kMaxWarps, 2) matvec_kernel(const __grid_constant__ Arguments p) {
  __shared__ float4 shares[kMaxWarps][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32, row = lane / 4;
  if (blockIdx.x < p.early_blocks && threadIdx.x < kRows) ptx::prefetch_to_l2(row_of<T>(p, threadIdx.x), p.early_bytes);
  const T *const upper = row_of<T>(p, row), *const lower = row_of<T>(p, row + kRows / 2);
  const T* const x = static_cast<const T*>(p.x) + int64_t{min(row, p.tokens - 1)} * p.depth;
  ptx::follow_earlier_grids();

  float sums[4] = {};
#pragma unroll 1
  for (int first = warp * kTurn; first < p.depth; first += warps * kTurn) {
    uint4 uppers[kLoads] = {}, lowers[kLoads] = {}, xs[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int column = first + (4 * i + lane % 4) * kPack;
      if (column >= p.depth) continue;
      uppers[i] = __ldcs(reinterpret_cast<const uint4*>(upper + column));
      lowers[i] = __ldcs(reinterpret_cast<const uint4*>(lower + column));
      xs[i] = *reinterpret_cast<const uint4*>(x + column);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) multiply<T>(sums, uppers[i], lowers[i], xs[i]);
  }

  shares[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (warp > 0) return;
#pragma unroll 4
  for (int other = 1; other < warps; ++other) {
    const float4 share = shares[other][lane];
    sums[0] += share.x, sums[1] += share.y, sums[2] += share.z, sums[3] += share.w;
  }
  store_token<T>(p, 2 * (lane % 4), row, sums[0], sums[2]);
  store_token<T>(p, 2 * (lane % 4) + 1, row, sums[1], sums[3]);
}

}  // namespace

cudaError_t launch_matvec(const Params& params, int sm_count, bool starts_early, cudaStream_t stream) {
  const int blocks = ceil_div(params.width, params.is_gated ? kRows / 2 : kRows), resident = kWarpsPerSm * sm_count;
  const int warps = std::min(std::clamp(resident / blocks, kMinWarps, kMaxWarps), ceil_div(params.depth, kTurn));
  const unsigned early_blocks = std::min(blocks, 2 * resident / warps);
  const unsigned early_bytes =
      std::min<int64_t>(2 * params.depth, ceil_div<int64_t>(kPrefetchBytes, early_blocks * kRows * 256) * 256);
  const void* kernel = params.element == Element::kBFloat16 ? reinterpret_cast<const void*>(matvec_kernel<bf16>)
                                                            : reinterpret_cast<const void*>(matvec_kernel<f16>);
  const Grid grid{.blocks = blocks, .threads = 32 * warps, .starts_early = starts_early};
  return launch(kernel, grid, Arguments{params, early_blocks, early_bytes}, stream);
}

}  // namespace mamba3::matvec
