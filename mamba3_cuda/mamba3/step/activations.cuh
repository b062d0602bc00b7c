// What the layer does between its projection and the step, applied to the inputs where they have landed:
//
//   q = rmsnorm(q) q_weight        dt  = softplus(dt + dt_bias)
//   k = rmsnorm(k) k_weight        adt = -max(f(A), floor) dt
//
// q and k are rounded to their type, as the layer's forward rounds them. dt and adt become float32.
#pragma once

#include "mamba3/layer/activations.cuh"
#include "mamba3/step/shared.cuh"

namespace mamba3::step {

// One warp takes a row of q and the same row of k.
template <class T>
__device__ __forceinline__ void normalise_rows(const Program& p, unsigned lane, unsigned token, unsigned record) {
  const auto each_pair = [&](auto visit) {
#pragma unroll 2
    for (unsigned first = 0; first < p.d_state; first += 64) {
      const unsigned column = first + 2 * lane;
      if (!p.fills_tiles && column >= p.d_state) break;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        visit(side, column, Landed<T>(p, side ? kK : kQ, column, token).elements(record));
      }
    }
  };
  float squares[2] = {};
  each_pair([&](int side, unsigned, const T* pair) {
    const float2 x = load_pair(pair);
    squares[side] = fmaf(x.x, x.x, fmaf(x.y, x.y, squares[side]));
  });
  const float share = ptx::reciprocal(p.d_state);
  const float scales[2] = {rsqrtf(fmaf(warp_sum(squares[0]), share, p.q_eps)),
                           rsqrtf(fmaf(warp_sum(squares[1]), share, p.k_eps))};
  each_pair([&](int side, unsigned column, T* pair) {
    const Landed<T> weight(p, side ? kKWeight : kQWeight, column);
    const float2 x = load_pair(pair);
    store_pair(pair, x.x * scales[side] * weight.get(), x.y * scales[side] * weight.get(0, 0.f, 1));
  });
}

// One warp takes every token.
template <class T>
__device__ __forceinline__ void activate_steps(const Program& p, unsigned lane) {
  static_assert(kMaxDraft <= 32, "a lane for each token");
  const unsigned token = lane < p.tokens ? lane : 0;
  const auto landed = [&](Input input) { return static_cast<float>(Landed<T>(p, input, 0).elements(0)[token]); };
  const float dt = softplus(landed(kDt) + Landed<T>(p, kDtBias, 0).get());
  const float rate = layer::decay_rate(landed(kAdt), p.softplus_rate, p.least_rate);
  __syncwarp();  // the results are wider than what they replace
  if (lane < p.tokens) {
    Landed<float>(p, kDt, token).set(0, dt);
    Landed<float>(p, kAdt, token).set(0, -rate * dt);
  }
}

// Needs a barrier on either side.
template <class T>
__device__ __forceinline__ void activate(const Program& p, const Place& at, const Round& round) {
  const unsigned warps = block_threads(p) / 32, warp = at.thread / 32, lane = at.thread % 32;
#pragma unroll 1
  for (unsigned row = warp; row < round.count * p.rank; row += warps) {
    normalise_rows<T>(p, lane, row % round.count, row / round.count * p.rank_bytes);
  }
  if (round.first == 0 && warp + 1 == warps) activate_steps<T>(p, lane);
}

// Waits for a round's inputs, and gives them the layer's activations if they are the layer's.
template <class T>
__device__ __forceinline__ void land(const Program& p, const Place& at, const Round& round) {
  ptx::wait_for_copies();
  __syncthreads();  // landed
  if (is_given(p, kDtBias)) {
    activate<T>(p, at, round);
    __syncthreads();  // activated
  }
}

}  // namespace mamba3::step
