// The gradient kernel: a block takes one tile through a chunk of heads, and keeps their sum of dq and of dk in
// registers.
//
// The sweeps have recorded S, dS and dY for every tile, so tiles are independent. With the mask M of mask.cuh,
//
//   scores = (dY V') * M        dQ = from_start dY S + scores K        dK = to_end V dS + scores' Q
//
// and dq, dk are those turned back by the head's own phases. Three warpgroups work a head at a time:
//
//   role          makes                                                               registers
//   query side    Q, dQ, the bias gradient, cross(Q, dQ), and half of S . dS          184
//   key side      the same for K                                                      184
//   tokens        loads, scalars, turns, V, scores; gradients of scalars and angles   136
#pragma once

#include "mamba3/hopper/gradient_sides.cuh"
#include "mamba3/hopper/gradient_tokens.cuh"

namespace mamba3::hopper {

template <class G>
__device__ __forceinline__ void clear_bias_sums(const GradientParams& p, const TileWork& work) {
  constexpr int kCount = 2 * bias_parts(G::R) * G::N;
  if (!p.buffers.bias_sums) return;
#pragma unroll 1
  for (int i = 4 * threadIdx.x; i < work.heads * kCount; i += 4 * kGradientThreads) {
    *reinterpret_cast<float4*>(bias_sums_of(p, work, i / kCount, kCount) + i % kCount) = {};
  }
}

template <class T, int N, int R>
__global__ void __launch_bounds__(kGradientThreads, 1) gradient_kernel(const __grid_constant__ GradientParams p) {
  using G = Gradient<T, N, R>;
  constexpr int kLaunched = 168, kWarps = 4;
  auto& shared = shared_memory<typename G::Shared>();

  if (p.shape.packed) ptx::follow_earlier_grids();
  if (threadIdx.x == 32) ptx::prefetch_map(p.q_map), ptx::prefetch_map(p.k_map), ptx::prefetch_map(p.v_map);
  if (threadIdx.x == 0) {
    shared.work = find_tile(p, G::kTokens);
    shared.keys_loaded.init_for_copies(1);
    shared.loaded.init_for_copies(1);
    shared.prepared.init_for_warps(kWarps);
    shared.scores_ready.init_for_warps(kWarps);
    shared.rotated_ready.init_for_warps(2 * kWarps);
    shared.crosses_ready.init_for_warps(2 * kWarps);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  const TileWork work = uniform_copy(shared.work);
  ptx::follow_earlier_grids();
  if (work.remaining == 0) return clear_bias_sums<G>(p, work);

  const int role = uniform(threadIdx.x / kGroupThreads);
  if (role < 2) {
    ptx::set_registers<kLaunched, 184>();
    const auto run = [&]<int kBlocks>() {
      p.options.interleaved ? SideRole<G, true, kBlocks>(p, work, shared, role).run()
                            : SideRole<G, false, kBlocks>(p, work, shared, role).run();
    };
    if (p.shape.angles == 0) return SideRole<G, true, 0>(p, work, shared, role).run();
    G::kMaxBlocks > 1 && angle_blocks(p.shape) > 1 ? run.template operator()<G::kMaxBlocks>()
                                                   : run.template operator()<1>();
  } else {
    ptx::set_registers<kLaunched, 136>();
    TokenRole<G>(p, work, shared).run();
  }
}

template <DType kDType, int N>
const void* gradient_kernel_of_rank(int rank) {
  using T = TypeOf<kDType>;
  return reinterpret_cast<const void*>(rank == 1   ? gradient_kernel<T, N, 1>
                                       : rank == 2 ? gradient_kernel<T, N, 2>
                                       : rank == 4 ? gradient_kernel<T, N, 4>
                                                   : gradient_kernel<T, N, 8>);
}

}  // namespace mamba3::hopper
