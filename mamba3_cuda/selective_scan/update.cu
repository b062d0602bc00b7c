// The decode step is one read and one write of the state. A row is the N states of one channel; a block takes rows of
// one head, and a thread a few states in each of four rows. While those are in flight, a thread per row works out the
// row's scalars, so that no lane repeats a softplus or a gate.
#include "selective_scan/update.h"

#include <algorithm>
#include <bit>

#include "common/launch.h"
#include "common/pack.cuh"
#include "selective_scan/arithmetic.cuh"

namespace mamba3::selective {
namespace {

constexpr int kThreads = 128;
constexpr int kDepth = 4;  // rows of a thread
constexpr int kMostStates = 256;
static_assert(kDepth == 4, "deal_sums takes four values");
static_assert(kMostStates % kThreads == 0 && kMostStates / 4 <= 2 * 32, "a row spans two warps at most");

// In the first two, the rows of the state are dense and aligned.
enum class Form {
  kOneDecay,  // Mamba-2: A is the same along a row
  kDecays,    // Mamba-1: the rows of A are float32, dense and aligned
  kAny,
};

struct Params {
  UpdateParams call;
  int lanes_log2;  // that share a row
  unsigned head_blocks, group_heads;
};

// States of a thread in each row: 16 bytes of the widest array that has an element for each.
template <class T>
constexpr int width_of(Form form) {
  return form == Form::kOneDecay ? 16 / sizeof(T) : 4;
}

// An element of any floating-point view, loaded now and converted later. Zero unless it has been fetched.
struct Late {
  uint32_t bits = 0;

  template <int kDims, class... Index>
  __device__ __forceinline__ void fetch(const View<kDims>& view, Index... index) {
    if (view) bits = mamba3::fetch<f16>(view, view.offset(index...));
  }
  template <int kDims>
  __device__ __forceinline__ float value(const View<kDims>& view) const {
    return view.element == Element::kFloat16 ? decode<f16>(view, bits) : decode<bf16>(view, bits);
  }
};

// The blocks to an SM only cap the registers. Other numbers were not measured.
template <class T, Form kForm>
__global__ void __launch_bounds__(kThreads, kForm == Form::kOneDecay ? 8 : 6)
    update_state(const __grid_constant__ Params params) {
  constexpr bool kPacked = kForm != Form::kAny, kOneDecay = kForm == Form::kOneDecay;
  constexpr int kWidth = width_of<T>(kForm);
  __shared__ __align__(32) float sides[2][kMostStates];
  __shared__ float2 scalars[kThreads];  // dt x, and the decay if the row has only one, or else dt
  __shared__ float sums[2][kThreads];   // a row can span two warps
  const UpdateParams& p = params.call;
  const unsigned lanes = 1 << params.lanes_log2, layer_rows = kThreads >> params.lanes_log2;
  const unsigned batch = blockIdx.x / params.head_blocks / p.heads, head = blockIdx.x / params.head_blocks % p.heads;
  const unsigned first_row = blockIdx.x % params.head_blocks * kDepth * layer_rows, channel = first_row + threadIdx.x;
  const unsigned rows = min(kDepth * layer_rows, p.headdim - first_row), group = head / params.group_heads;
  const unsigned top = threadIdx.x >> params.lanes_log2, lane = threadIdx.x & (lanes - 1), n = lane * kWidth;
  const bool owns_row = threadIdx.x < rows;
  const auto is_live = [&](int layer) { return top + layer * layer_rows < rows && n < p.d_state; };

  ptx::follow_earlier_grids();
  const int64_t slot = p.indices ? load_index(p.indices, batch) : batch;
  if (slot < 0 || slot >= p.pool_rows) {
    if (owns_row) write(0.f, p.y, batch, head, channel);
    return;
  }

  T* const first_state = p.state.at<T>(slot, head, first_row + top) + n * (kPacked ? 1 : p.state.stride[3]);
  const auto states = [&](int layer) { return first_state + layer * (layer_rows * p.state.stride[2]); };
  Pack<T, kWidth> packs[kDepth] = {};
  Pack<float, kWidth> As[kDepth] = {};
#pragma unroll
  for (int layer = 0; layer < kDepth; ++layer) {
    if (!is_live(layer)) continue;
    const int64_t A_row = p.A.offset(head, first_row + top) + layer * (layer_rows * p.A.stride[1]);
    if constexpr (kPacked) packs[layer] = Pack<T, kWidth>::load(states(layer));
    if constexpr (kForm == Form::kDecays) As[layer] = Pack<float, kWidth>::load(p.A.at<float>() + A_row + n);
    if constexpr (kForm == Form::kAny) {
      float values[kWidth] = {}, own_A[kWidth] = {};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (n + i >= p.d_state) continue;
        values[i] = static_cast<float>(states(layer)[i * p.state.stride[3]]);
        own_A[i] = read_or(0.f, p.A, head, first_row + top + layer * layer_rows, n + i);
      }
      packs[layer] = Pack<T, kWidth>::of(values);
      As[layer] = Pack<float, kWidth>::of(own_A);
    }
  }

  // All loads come before any use, so that they wait together.
  Late x, dt, bias, A, D, z, side[2][kMostStates / kThreads];
  if (owns_row) {
    x.fetch(p.x, batch, head, channel), dt.fetch(p.dt, batch, head, channel), z.fetch(p.z, batch, head, channel);
    bias.fetch(p.dt_bias, head, channel), D.fetch(p.D, head, channel);
    if constexpr (kOneDecay) A.fetch(p.A, head, channel);
  }
#pragma unroll
  for (int i = 0; i < kMostStates / kThreads; ++i) {
    const unsigned at = i * kThreads + threadIdx.x;
    if (at < p.d_state) side[0][i].fetch(p.B, batch, group, at), side[1][i].fetch(p.C, batch, group, at);
  }
#pragma unroll
  for (int i = 0; i < kMostStates / kThreads; ++i) {
    const unsigned at = i * kThreads + threadIdx.x;
    if (at < lanes * kWidth) sides[0][at] = side[0][i].value(p.B), sides[1][at] = side[1][i].value(p.C);
  }
  if (owns_row) {
    float step = dt.value(p.dt) + bias.value(p.dt_bias);
    if (p.softplus) step = polynomial_softplus<float>(step);
    scalars[threadIdx.x] = {step * x.value(p.x), kOneDecay ? ptx::exp2(step * rate_of(A.value(p.A))) : step};
  }
  __syncthreads();

  float y[kDepth] = {};
  const auto B = Pack<float, kWidth>::load(sides[0] + n), C = Pack<float, kWidth>::load(sides[1] + n);
#pragma unroll
  for (int layer = 0; layer < kDepth; ++layer) {
    if (!is_live(layer)) continue;
    const auto [drive, step] = scalars[top + layer * layer_rows];
    float h[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float decay = kOneDecay ? step : ptx::exp2(step * rate_of(As[layer][i]));
      h[i] = fmaf(decay, packs[layer][i], drive * B[i]);
      y[layer] = fmaf(C[i], h[i], y[layer]);
      if (!kPacked && n + i < p.d_state) states(layer)[i * p.state.stride[3]] = static_cast<T>(h[i]);
    }
    if constexpr (kPacked) Pack<T, kWidth>::of(h).store(states(layer));
  }

  float sum = deal_sums(y, 1);
#pragma unroll
  for (int mask = kDepth; mask < 32; mask *= 2) {
    if (mask < lanes) sum += __shfl_xor_sync(kAllLanes, sum, mask);
  }
  if (lane % 32 < kDepth) sums[lane / 32][top + lane % 32 * layer_rows] = sum;
  __syncthreads();
  if (owns_row) {
    const float total = sums[0][threadIdx.x] + (lanes > 32 ? sums[1][threadIdx.x] : 0.f);
    const float out = fmaf(D.value(p.D), x.value(p.x), total);
    write(p.z ? out * silu(z.value(p.z)) : out, p.y, batch, head, channel);
  }
}

}  // namespace

cudaError_t launch_update(const UpdateParams& p, bool starts_early, cudaStream_t stream) {
  int width = 0;
  const void* kernel = kernel_for(p.state.element, [&]<class T>(T) {
    const auto fits = [&](Form form) {
      width = width_of<T>(form);
      return p.d_state % width == 0 && holds_packs(p.state, 3, width);
    };
    if (p.A.stride[2] == 0 && fits(Form::kOneDecay)) return update_state<T, Form::kOneDecay>;
    if (fits(Form::kDecays) && p.A.element == Element::kFloat32 && holds_packs(p.A, 2, width)) {
      return update_state<T, Form::kDecays>;
    }
    width = width_of<T>(Form::kAny);
    return update_state<T, Form::kAny>;
  });
  const int lanes = std::max<int>(kDepth, std::bit_ceil<unsigned>(ceil_div(p.d_state, width)));
  const Params params{.call = p,
                      .lanes_log2 = std::countr_zero<unsigned>(lanes),
                      .head_blocks = static_cast<unsigned>(ceil_div(p.headdim, kDepth * kThreads / lanes)),
                      .group_heads = static_cast<unsigned>(p.heads / p.groups)};
  const Grid grid{.blocks = p.batch * p.heads * params.head_blocks, .threads = kThreads, .starts_early = starts_early};
  return launch(kernel, grid, params, stream);
}

}  // namespace mamba3::selective
