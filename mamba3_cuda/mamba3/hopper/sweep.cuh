// The sweep: one block walks the tiles of a bundle of segments of one strand, with the state in registers.
//
// With Q and K biased and rotated, V = v mimo_v, and the scalars of clock.cuh, a tile going forward is
//
//   Y' = (S Q') from_start + V' scores' + D V'            S  <- decay S  + (V' to_end) K
//
// and going backward it is the mirror image, so the same code serves:
//
//   dV' = (dS K') to_end + dY' scores + D dY'             dS <- decay dS + (dY' from_start) Q
//
// Everything is transposed so that the state, packed where it lies, is wgmma's register operand and is never stored.
// Four warpgroups form a pipeline, with the registers of SweepRegisters:
//
//   role       makes
//   clock      cos and sin
//   rotation   Q and K, in place
//   scores     (Q K') * M
//   state      the products above, and the pass's ending
//
// Three jobs take one warp each (sweep_jobs.cuh): loading q and k, making the scalars, and that of the porter, who
// loads v, z and dy and stores the output. The clock's warps do them in turn. At rank 1 the porter is the first warp of
// the scores, and in a summary the scores do all three.
//
// They meet at these barriers. Each but the last three is a Ring, with a phase for each tile or, in the case of
// turns_free, for each block of angles. A role arrives with all four warps, a job with one, and a copy with its bytes.
//
//   barrier            who arrives           who waits               what is guarded
//   keys_loaded        clock, keys, scalars  rotation                q and k; `scalars`; a block of `turns`
//   later_turns_ready  clock                 rotation                the tile's other block, if it has two
//   turns_free         rotation              clock, 2 blocks later   `turns` is free
//   keys_ready         rotation              scores, or else state   `keys` holds Q and K; passes on keys_loaded
//   values_loaded      the porter's copies   scores, or else state   `values` holds v, z and dy
//   scores_ready       scores                state                   `scores` is made; passes on what it waited for
//   tile_done          state                 keys and scalars        they are free, kKeyStages later
//                                            scores, 2 tiles later   `scores` is free
//                                            porter                  `values` holds the output, and then is free
//   column_sums_ready  both blocks' copies   state                   `column_sums`, for a norm over a cluster
//   kStateBarrier      state                 state                   `previous_key`; `column_sums` in a lone block
//   the block's        all                   all                     `bundle`, `works`, `courses` and the rings
//   the cluster's      all of both blocks    all of both blocks      the other block's rings are initialised
//
// Shared memory that wgmma or TMA reads next also needs fence_async_shared: from the rotation and the scores before
// they arrive, and for the output from the porter after its wait.
#pragma once

#include "mamba3/hopper/sweep_bundle.cuh"
#include "mamba3/hopper/sweep_clock.cuh"
#include "mamba3/hopper/sweep_rotation.cuh"
#include "mamba3/hopper/sweep_scores.cuh"
#include "mamba3/hopper/sweep_state.cuh"

namespace mamba3::hopper {

template <class S>
__device__ __forceinline__ void init_barriers(typename S::Shared& shared) {
  shared.keys_ready.init_for_warps(kGroupWarps);
  shared.keys_loaded.init_for_warps(kGroupWarps + 2);  // and the jobs of the keys and the scalars
  shared.later_turns_ready.init_for_warps(kGroupWarps);
  shared.turns_free.init_for_warps(kGroupWarps);
  shared.scores_ready.init_for_warps(kGroupWarps);
  shared.tile_done.init_for_warps(kGroupWarps);
  shared.values_loaded.init_for_copies(1);
  shared.column_sums_ready.init_for_copies(1);
  ptx::fence_barrier_init();
}

template <class T, int N, int R, Pass kPass>
__global__ void __launch_bounds__(kSweepThreads, 1) sweep_kernel(const __grid_constant__ SweepParams p) {
  using S = Sweep<T, N, R, kPass>;
  using Registers = SweepRegisters<kPass, R>;
  auto& shared = shared_memory<typename S::Shared>();

  // A dense call finds its work without reading memory, and has no padding. So it gets ready while the grid before it
  // ends, and each role waits for that just ahead of its first load.
  const Boundary& boundary = p.boundary;
  if (p.shape.packed || boundary.slots || boundary.out_slots || boundary.has_state) ptx::follow_earlier_grids();
  if (threadIdx.x == 32) ptx::prefetch_map(p.q_map), ptx::prefetch_map(p.k_map), ptx::prefetch_map(p.v_map);
  if (threadIdx.x == 64) init_barriers<S>(shared);
  if (threadIdx.x < 32) lay_out_bundle<S>(p, shared);
  __syncthreads();
  const Bundle bundle = uniform_copy(shared.bundle);
#pragma unroll 1
  for (uint32_t member = bundle.scans; member < bundle.members; ++member) write_zeros<S>(p, shared.works[member]);
  if (bundle.scans == 0) return ptx::follow_earlier_grids();
  if (slices(p.shape) > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }

  const int role = uniform(threadIdx.x / kGroupThreads);
  // As a branch inside the loops, this makes every call with angles a fifth slower on an H100.
  const bool is_plain = has_plain_keys(p.shape, p.in);
  if (role == 0) {
    ptx::set_registers<Registers::kLaunched, Registers::kClock>();
    // A copy of its own: it has too few uniform registers, and what it spills would be spilled in every role.
    const Bundle bundle = uniform_copy(shared.bundle);
    if (p.has_rates) {
      clock_role<S, Angles::kRates>(p, bundle, shared);
    } else if (is_plain) {
      clock_role<S, Angles::kNone>(p, bundle, shared);
    } else {
      clock_role<S, Angles::kGiven>(p, bundle, shared);
    }
  } else if (role == 1) {
    ptx::set_registers<Registers::kLaunched, Registers::kRotation>();
    if (is_plain) {
      if (bundle.strand.summary) {
        rotation_role<S, true, true, true>(p, bundle, shared);
      } else {
        rotation_role<S, true, false, true>(p, bundle, shared);
      }
    } else if (p.options.interleaved) {
      if (bundle.strand.summary) {
        rotation_role<S, true, true>(p, bundle, shared);
      } else {
        rotation_role<S, true, false>(p, bundle, shared);
      }
    } else {
      if (bundle.strand.summary) {
        rotation_role<S, false, true>(p, bundle, shared);
      } else {
        rotation_role<S, false, false>(p, bundle, shared);
      }
    }
  } else if (role == 2) {
    ptx::set_registers<Registers::kLaunched, Registers::kScores>();
    scores_role<S>(p, bundle, shared);
  } else {
    ptx::set_registers<Registers::kLaunched, Registers::kState>();
    state_role<S>(p, bundle, shared);
  }
}

template <DType kDType, int N, Pass kPass>
const void* sweep_kernel_of_rank(int rank) {
  using T = TypeOf<kDType>;
  return reinterpret_cast<const void*>(rank == 1   ? sweep_kernel<T, N, 1, kPass>
                                       : rank == 2 ? sweep_kernel<T, N, 2, kPass>
                                       : rank == 4 ? sweep_kernel<T, N, 4, kPass>
                                                   : sweep_kernel<T, N, 8, kPass>);
}

}  // namespace mamba3::hopper
