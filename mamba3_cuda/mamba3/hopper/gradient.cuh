// The gradient kernel with wgmma. fragments/gradient_panel.cuh has the equations. A block takes a run of tiles, each
// through the same chunk of heads, and so keeps one sum of the biases' gradients for all of them. Three warpgroups form
// a pipeline, with the registers of Registers:
//
//   role          makes
//   two panels    Q', K', dQ' and dK'; the gradients of the biases. Only the first has angles: a second that has some
//                 goes to another block. The second's warps start the loads, even if the block has no such panel.
//   tokens        cos and sin; V; scores; the gradients of the scalars and the angles
//
// They meet at these barriers. Each of the first five is a Ring, with a phase for each turn.
//
//   barrier        who arrives   who waits  what is guarded
//   loaded         the copies    tokens     the turn's v and every Part but the states have arrived
//   states_loaded  the copies    tokens     `states` have arrived
//   scores_ready   tokens        panels     V, `heads`, the turns and `scores` are made; passes on those two;
//                                           `sums` of two turns before have been read
//   states_read    panels        loader     the buffers of the turn that comes two later are free
//   panels_done    panels        tokens     `sums` and the crosses are made; `scores` is free
//   kTokenBarrier  tokens        tokens     V and the units are made; and later, `dsteps` are
//   a panel's      that panel    it         `raw_keys` are free; and later, they hold the next tile's
//   the block's    all           all        what is of the block, and the rings are initialised
#pragma once

#include "mamba3/hopper/gradient_panels.cuh"
#include "mamba3/hopper/gradient_tokens.cuh"

namespace mamba3::hopper {
namespace gradient {

// A lane for each tile of the run. Those that no sequence uses are left out.
template <int R>
__device__ __forceinline__ void find_works(const GradientParams& p, Memory<R>& shared) {
  static_assert(most_gradient_tiles(R) <= 32);
  const uint32_t lane = threadIdx.x, parts = p.chunks * p.schedule.layers, run = blockIdx.x / parts;
  const uint32_t tile = run + lane * p.schedule.tile_runs;
  const bool exists = lane < most_gradient_tiles(R) && tile < p.schedule.tiles;
  const TileWork own = find_tile(p, shared.kTokens, exists ? tile * parts + blockIdx.x % parts : blockIdx.x);
  const uint32_t used = __ballot_sync(kAllLanes, exists && own.remaining > 0);
  if ((used ? used : 1) >> lane & 1) shared.works[__popc(used & ((1u << lane) - 1))].template find<R>(p, own, run);
  shared.tiles = __popc(used);
}

template <int R>
__device__ __forceinline__ void find_destinations(const GradientParams& p, Memory<R>& shared) {
  const auto set = [&]<class Entry, int kEntries>(Part part, const Entry(&)[kEntries], const void* first,
                                                  uint32_t bytes) {
    shared.destinations[part] = {ptx::shared_address(first), kEntries, sizeof(Entry), bytes};
  };
  const auto set_whole = [&](Part part, const auto& entries) { set(part, entries, entries, sizeof(entries[0])); };
  set_whole(kDy, shared.dy), set_whole(kWeights, shared.weights);
  set_whole(kOwnProducts, shared.own_products), set_whole(kPhases, shared.phases);
  set(kScalars, shared.heads, &shared.heads[0].scalars, sizeof(shared.heads[0].scalars));
  set(kState, shared.states, &shared.states[0][0], p.state_bytes);
  set(kAdjointState, shared.states, &shared.states[0][1], p.state_bytes);
}

}  // namespace gradient

template <class T, int R>
__global__ void __launch_bounds__(kGradientThreads, 1) gradient_kernel(const __grid_constant__ GradientParams p) {
  using namespace gradient;
  static_assert(sizeof(Memory<R>) <= kSharedBytes);
  auto& shared = shared_memory<Memory<R>>();
  const int role = uniform(threadIdx.x / kGroupThreads), panels = gradient_panels(p.shape);

  if (p.shape.packed) ptx::follow_earlier_grids();
  if (threadIdx.x < 32) find_works(p, shared);
  if (threadIdx.x == 32) {
    ptx::prefetch_map(p.v_map);
    shared.loaded.init_for_copies(Loader<R>::kOtherCopies);
    shared.states_loaded.init_for_copies(Loader<R>::kStateCopies);
    shared.scores_ready.init_for_warps(kGroupWarps);
    shared.states_read.init_for_warps(panels * kGroupWarps);
    shared.panels_done.init_for_warps(panels * kGroupWarps);
    ptx::fence_barrier_init();
  }
  if (threadIdx.x == 96) find_destinations(p, shared);
  if (threadIdx.x / 32 == 2) shared.sorting[threadIdx.x % 32] = fragments::sorting_matrix<T>(p.options, {});
  // Without a second panel, its sums stay zero.
  for (int i = threadIdx.x; panels == 1 && i < sizeof(shared.sums) / sizeof(float4); i += kGradientThreads) {
    reinterpret_cast<float4*>(shared.sums)[i] = {};
  }
  __syncthreads();

  if (role == 2) {
    ptx::set_registers<Registers::kLaunched, Registers::kTokens>();
    ptx::follow_earlier_grids();
    TokenRole<T, R>(p, shared, {}).run();
  } else {
    ptx::set_registers<Registers::kLaunched, Registers::kPanel>();
    panel_role<T, R>(p, shared, role);
  }
}

template <DType kDType>
const void* gradient_kernel_of_rank(int rank) {
  using T = TypeOf<kDType>;
  return reinterpret_cast<const void*>(rank == 1   ? gradient_kernel<T, 1>
                                       : rank == 2 ? gradient_kernel<T, 2>
                                       : rank <= 4 ? gradient_kernel<T, 4>
                                                   : gradient_kernel<T, 8>);
}

}  // namespace mamba3::hopper
