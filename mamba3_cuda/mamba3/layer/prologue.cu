//   k = rms_norm(B)     q = rms_norm(C)     dt = softplus(dt + dt_bias)     adt = -max(f(A), A_floor) dt
//
// A block does one job on tiles of 32 tokens: the norm of B, the norm of C, or the scalars of 32 heads, which it turns
// in shared memory from (token, head) to (head, token). The backward's blocks leave sums for the parameters, which
// are then added up in a fixed order.
#include <algorithm>
#include <bit>

#include "common/launch.h"
#include "common/pack.cuh"
#include "mamba3/algebra.cuh"
#include "mamba3/layer/activations.cuh"
#include "mamba3/layer/prologue.h"
#include "reduce/sum_parts.h"

namespace mamba3::layer {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kTile = 32;           // tokens, and heads
constexpr int kOwn = 8;             // a lane's neighbouring elements of a row of B or C
constexpr int kKeyJobs = 2;         // the jobs after these are scalars
constexpr int64_t kMaxParts = 512;  // blocks that share a job of the backward; not measured
static_assert(kTile == 32 && kTile % kWarps == 0, "a lane for each token or head, and as many rows for each warp");
static_assert(32 * kOwn >= 256 && kThreads >= 256, "a warp holds the longest row, and a thread sums each column");

struct Context : PrologueParams {
  Columns columns;
  int64_t tokens;
  int parts;     // blocks per job
  int lanes;     // that share a row of B or C: a power of two
  bool aligned;  // every lane's elements are a whole pack
  // The backward's results.
  void* dprojected;
  PartialSums norm_sums, bias_sums;
};

constexpr int64_t tile_count(const Shape& shape) { return ceil_div<int64_t>(shape.batch * shape.seqlen, kTile); }

// As much of kOwn elements as `count` says, and zeros after that.
template <class T>
__device__ __forceinline__ void load_own(float (&to)[kOwn], const T* from, int count, bool aligned) {
  if (aligned) {
    const auto own = count > 0 ? Pack<T, kOwn>::load(from) : Pack<T, kOwn>{};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) to[i] = own[i];
  } else {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) to[i] = i < count ? static_cast<float>(from[i]) : 0.f;
  }
}

template <class T>
__device__ __forceinline__ void store_own(T* to, const float (&from)[kOwn], int count, bool aligned) {
  if (aligned) {
    if (count > 0) Pack<T, kOwn>::of(from).store(to);
  } else {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i < count) to[i] = static_cast<T>(from[i]);
    }
  }
}

// Of a b over a row.
__device__ __forceinline__ float row_mean(const Context& c, const float (&a)[kOwn], const float (&b)[kOwn]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) sum = fmaf(a[i], b[i], sum);
  for (int mask = c.lanes / 2; mask > 0; mask /= 2) sum += __shfl_xor_sync(kAllLanes, sum, mask);
  return __fdividef(sum, c.shape.d_state);
}

// Adds up `count` values of `shared`, `stride` apart.
__device__ __forceinline__ float sum_shared(const float* shared, int count, int stride) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += shared[i * stride];
  return sum;
}

template <class T, bool kBackward>
__device__ __forceinline__ void normalise(const Context& c, int side, int part, float* shared) {
  const int N = c.shape.d_state, rows_per_token = c.shape.rank * c.shape.groups, rows_at_once = kThreads / c.lanes;
  const int column = threadIdx.x % c.lanes * kOwn;
  float weight[kOwn], dweight[kOwn] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) weight[i] = load<T>(c.weights.norms[side], min(column + i, N - 1));

  for (int64_t first = int64_t{part} * kTile; first < c.tokens; first += int64_t{c.parts} * kTile) {
    const int rows = (c.tokens - first < kTile ? c.tokens - first : kTile) * rows_per_token;
    for (int first_row = 0; first_row < rows; first_row += rows_at_once) {
      const unsigned row = first_row + threadIdx.x / c.lanes, token = row / rows_per_token;
      const int count = row < rows ? N - column : 0;
      const int64_t at = (first + token) * c.pitch + (side == 0 ? c.columns.B : c.columns.C) +
                         (row - token * rows_per_token) * N + column;
      T* key = static_cast<T*>(c.prepared.keys[side]) + (first * rows_per_token + row) * N + column;
      float x[kOwn], dkey[kOwn];
      load_own(x, static_cast<const T*>(c.projected) + at, count, c.aligned);
      if constexpr (kBackward) load_own(dkey, key, count, c.aligned);
      const float scale = rsqrtf(row_mean(c, x, x) + c.settings.eps[side]);
      if constexpr (kBackward) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          x[i] *= scale;
          if (count > 0) dweight[i] = fmaf(dkey[i], x[i], dweight[i]);
          dkey[i] *= weight[i];
        }
        const float along = row_mean(c, dkey, x);
#pragma unroll
        for (int i = 0; i < kOwn; ++i) x[i] = scale * fmaf(-along, x[i], dkey[i]);
        store_own(static_cast<T*>(c.dprojected) + at, x, count, c.aligned);
      } else {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) x[i] = x[i] * scale * weight[i];
        store_own(key, x, count, c.aligned);
      }
    }
  }

  if constexpr (kBackward) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) shared[threadIdx.x * kOwn + i] = dweight[i];
    __syncthreads();
    if (threadIdx.x < N) {
      *c.norm_sums.at(part, side, threadIdx.x) = sum_shared(shared + threadIdx.x, rows_at_once, c.lanes * kOwn);
    }
  }
}

// Indexed by head and token.
struct ScalarTile {
  float adt[kTile][kTile + 1], dt[kTile][kTile + 1], trap[kTile][kTile + 1];
};

// Between the tile and the (B, H, S) tensors, with a lane for each token.
template <bool kBackward>
__device__ __forceinline__ void transfer(const Context& c, ScalarTile& tile, int64_t first_token, int first_head) {
  const int token = threadIdx.x % 32;
  if (first_token + token >= c.tokens) return;
  const int64_t S = c.shape.seqlen, row = (first_token + token) / S, position = first_token + token - row * S;
  const bool is_start = c.starts && *c.starts.at<bool>(row, position);
#pragma unroll
  for (int i = 0; i < kTile / kWarps; ++i) {
    const int head = threadIdx.x / 32 + i * kWarps;
    if (first_head + head >= c.shape.heads) continue;
    const int64_t at = (row * c.shape.heads + first_head + head) * S + position;
    if constexpr (kBackward) {
      tile.adt[head][token] = is_start ? 0.f : c.prepared.adt[at];
      tile.dt[head][token] = c.prepared.dt[at];
      tile.trap[head][token] = c.prepared.trap[at];
    } else {
      c.prepared.adt[at] = is_start ? -INFINITY : tile.adt[head][token];
      c.prepared.dt[at] = tile.dt[head][token];
      c.prepared.trap[at] = tile.trap[head][token];
    }
  }
}

template <class T, bool kBackward>
__device__ __forceinline__ void activate(const Context& c, int first_head, int part, ScalarTile& tile) {
  constexpr int kOwnTokens = kTile / kWarps;
  const int head = threadIdx.x % 32, H = c.shape.heads;
  const bool is_head = first_head + head < H, is_softplus = c.settings.softplus_A;
  const float bias = is_head ? load<T>(c.weights.dt_bias, first_head + head) : 0.f;
  float dbias = 0;

  for (int64_t first = int64_t{part} * kTile; first < c.tokens; first += int64_t{c.parts} * kTile) {
    const auto token_of = [&](int i) { return int(threadIdx.x / 32) + i * kWarps; };
    const auto exists = [&](int i) { return is_head && first + token_of(i) < c.tokens; };
    const auto offset = [&](int i) { return (first + token_of(i)) * c.pitch + c.columns.dt + first_head + head; };
    T raw[kOwnTokens][3] = {};  // dt, A and trap
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
#pragma unroll
      for (int j = 0; j < (kBackward ? 2 : 3); ++j) {
        if (exists(i)) raw[i][j] = static_cast<const T*>(c.projected)[offset(i) + j * H];
      }
    }
    if constexpr (kBackward) {
      transfer<true>(c, tile, first, first_head);
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (!exists(i)) continue;
      const int token = token_of(i);
      const float biased = static_cast<float>(raw[i][0]) + bias, A = static_cast<float>(raw[i][1]);
      const float dt = softplus(biased), rate = decay_rate(A, is_softplus, c.settings.A_floor);
      if constexpr (kBackward) {
        const float dadt = tile.adt[head][token], dbiased = fmaf(-rate, dadt, tile.dt[head][token]) * sigmoid(biased);
        const float slope = rate == c.settings.A_floor ? 0.f : is_softplus ? sigmoid(A) : A < 0.f ? rate * rate : 1.f;
        T* to = static_cast<T*>(c.dprojected) + offset(i);
        to[0] = static_cast<T>(dbiased);
        to[H] = static_cast<T>(-dt * slope * dadt);
        to[2 * H] = static_cast<T>(tile.trap[head][token]);
        dbias += dbiased;
      } else {
        tile.adt[head][token] = -rate * dt;
        tile.dt[head][token] = dt;
        tile.trap[head][token] = static_cast<float>(raw[i][2]);
      }
    }
    if constexpr (!kBackward) {
      __syncthreads();
      transfer<false>(c, tile, first, first_head);
    }
    __syncthreads();  // the tile is free
  }

  if constexpr (kBackward) {
    tile.dt[threadIdx.x / 32][head] = dbias;
    __syncthreads();
    if (threadIdx.x < 32 && is_head) {
      *c.bias_sums.at(part, 0, first_head + head) = sum_shared(&tile.dt[0][head], kWarps, kTile + 1);
    }
  }
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads) prologue_kernel(const __grid_constant__ Context c) {
  __shared__ union {
    ScalarTile tile;
    float sums[kThreads * kOwn];
  } shared;
  const int job = blockIdx.x / c.parts, part = blockIdx.x % c.parts;
  if (job < kKeyJobs) {
    normalise<T, kBackward>(c, job, part, shared.sums);
  } else {
    activate<T, kBackward>(c, (job - kKeyJobs) * kTile, part, shared.tile);
  }
}

Context context_of(const PrologueParams& params, int64_t parts) {
  const Shape& shape = params.shape;
  const Columns columns(shape);
  const bool aligned = shape.d_state % kOwn == 0 && columns.B % kOwn == 0 && params.pitch % kOwn == 0 &&
                       reinterpret_cast<uintptr_t>(params.projected) % sizeof(Pack<float, kOwn>) == 0;
  const int lanes = std::bit_ceil<unsigned>(ceil_div(shape.d_state, kOwn));
  return {params, columns, shape.batch * shape.seqlen, static_cast<int>(parts), lanes, aligned};
}

template <bool kBackward>
cudaError_t launch_jobs(const Context& c, cudaStream_t stream) {
  const auto kernel = c.shape.dtype == DType::kBFloat16  ? prologue_kernel<bf16, kBackward>
                      : c.shape.dtype == DType::kFloat16 ? prologue_kernel<f16, kBackward>
                                                         : prologue_kernel<float, kBackward>;
  const int64_t jobs = kKeyJobs + ceil_div(c.shape.heads, kTile);
  return launch(reinterpret_cast<const void*>(kernel), {jobs * c.parts, kThreads}, c, stream);
}

int64_t backward_parts(const Shape& shape) { return std::min(tile_count(shape), kMaxParts); }

}  // namespace

cudaError_t launch_prologue(const PrologueParams& params, cudaStream_t stream) {
  return launch_jobs<false>(context_of(params, tile_count(params.shape)), stream);
}

int64_t partial_sum_count(const Shape& shape) {
  return backward_parts(shape) * (kKeyJobs * shape.d_state + shape.heads);
}

cudaError_t launch_prologue_backward(const PrologueParams& params, const PrologueGradients& gradients,
                                     cudaStream_t stream) {
  Context c = context_of(params, backward_parts(params.shape));
  const Weights& totals = gradients.weights;
  c.dprojected = gradients.projected;
  c.norm_sums = {gradients.partial_sums, c.parts, c.shape.d_state, kKeyJobs, {totals.norms[0], totals.norms[1]}};
  c.bias_sums = {gradients.partial_sums + c.norm_sums.size(), c.parts, c.shape.heads, 1, {totals.dt_bias}};
  MAMBA3_TRY(launch_jobs<true>(c, stream));
  MAMBA3_TRY(launch_sum_parts(c.norm_sums, stream));
  return launch_sum_parts(c.bias_sums, stream);
}

}  // namespace mamba3::layer
