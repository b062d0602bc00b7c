// The sweep: one block walks the tiles of one segment of one strand, with the state in registers.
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
//   clock      loads of q and k; scalars; cos and sin
//   rotation   Q and K, in place
//   scores     (Q K') * M; its first warp is the porter, which loads v, z and dy and stores the output
//   state      the products above, and the pass's ending
//
// They meet at these barriers. Each but the last four is a Ring, with a phase for each tile or, in the case of the
// turns, for each block of angles. A role arrives with all four warps, and a copy with one lane and its bytes.
//
//   barrier            who arrives          who waits                    what is guarded
//   keys_loaded        the clock's copies   rotation                     `keys` holds q and k
//   turns_ready        clock                rotation                     `turns` is made; by a tile's last, `scalars`
//   turns_free         rotation             clock, 2 blocks later        `turns` is free
//   keys_ready         rotation             scores; state, in a summary  `keys` holds Q and K; passes on turns_ready
//   scores_ready       scores               state                        `scores` is made; passes on keys_ready
//   values_loaded      the porter's copies  state                        `values` holds v, z and dy
//   tile_done          state                clock, kKeyStages later      `keys` and `scalars` are free
//                                           scores, 2 tiles later        `scores` is free
//                                           porter                       `values` holds the output, and then is free
//   column_sums_ready  both blocks' copies  state                        `column_sums`, for a norm over a cluster
//   kClockBarrier      clock                clock                        `totals`
//   kStateBarrier      state                state                        `previous_key`; `column_sums` in a lone block
//   the block's        all                  all                          `work` and the rings are initialised
//   the cluster's      all of both blocks   all of both blocks           first, the other block's rings are initialised
//                                                                        then, both have read the pool's angle and key
//
// Shared memory that wgmma or TMA reads next also needs fence_async_shared: from the rotation and the scores before
// they arrive, and for the output from the porter after its wait.
#pragma once

#include "mamba3/hopper/sweep_boundary.cuh"
#include "mamba3/hopper/sweep_clock.cuh"
#include "mamba3/hopper/sweep_endings.cuh"
#include "mamba3/hopper/sweep_rotation.cuh"
#include "mamba3/hopper/sweep_scores.cuh"

namespace mamba3::hopper {

// V' or dY', both unrounded and as an operand. It starts as a load, and `finish` waits for that.
template <class S>
struct ValueOperand {
  using T = typename S::T;
  float exact[32];
  uint32_t packed[16];
  TokenFragment<S> v;

  template <bool kUsual>
  __device__ __forceinline__ ValueOperand(const TileContext<S, kUsual>& t, uint32_t dy_fragment) {
    if constexpr (S::kBackwards) {
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        ptx::load_matrices<false>(packed + 4 * block, t.values.dy.at_block(dy_fragment, block));
      }
    } else {
      v = t.read(t.values.v);
    }
  }

  template <bool kUsual>
  __device__ __forceinline__ void finish(const TileContext<S, kUsual>& t) {
    if constexpr (S::kBackwards) {
#pragma unroll
      for (int i = 0; i < 32; ++i) exact[i] = pick(unpack<T>(packed[i / 2]), i % 2);
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) exact[i] = v[i % v.kCount], packed[i / 2] = v.words[i % v.kCount / 2];
      if (S::R > 1 || (!kUsual && t.p.in.mimo_v)) {
        const RankFactors<S> mimo_v(t.shared.weights.v, t.at);
#pragma unroll
        for (int i = 0; i < 32; ++i) exact[i] *= mimo_v[i];
        pack_all<T>(packed, exact);
      }
    }
  }
};

// The update of the state by one tile. Loads come early, because shared memory is slow to answer behind a product.
template <class S>
class Update {
 public:
  using T = typename S::T;

  __device__ __forceinline__ Update(const TokenScalars<S::kTokens>& scalars, const Place& at)
      : factors_(S::kBackwards ? scalars.from_start : scalars.to_end, at), decay_(scalars.from_start[S::kTokens - 1]) {}

  __device__ __forceinline__ void weigh(const float (&values)[32]) {
#pragma unroll
    for (int i = 0; i < 32; i += 2)
      weighted_[i / 2] = pack<T>(values[i] * factors_[i], values[i + 1] * factors_[i + 1]);
    wgmma::pin(weighted_);
  }

  // This object must live until the product is done.
  __device__ __forceinline__ void start(float (&state)[S::N / 2], const Tile<kRows, S::N>& writers) {
#pragma unroll
    for (float& x : state) x *= decay_;
    wgmma::pin(state);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) wgmma::multiply<T>(state, weighted_ + 4 * i, writers.over_rows(i), true);
    wgmma::commit();
  }

 private:
  const TokenFactors<S> factors_;
  const float decay_;
  uint32_t weighted_[16];
};

template <class S, bool kUsual>
__device__ __forceinline__ void summarise_tile(float (&state)[S::N / 2], const TileContext<S, kUsual>& t,
                                               uint32_t dy_fragment) {
  const uint32_t stage = t.step % S::kKeyStages;
  t.shared.values_loaded.wait(t.step);
  ValueOperand<S> values(t, dy_fragment);
  t.shared.keys_ready.wait(t.step);
  Update<S> update(t.shared.scalars[stage], t.at);
  values.finish(t);
  update.weigh(values.exact);
  update.start(state, t.shared.keys[stage].writers);
  wgmma::wait<0>();
  wgmma::pin(state);
  t.shared.tile_done[t.step].arrive_warp();
}

// Even an open barrier takes a hundred cycles to say so, as Nsight Compute shows on an H100. So each tile asks for the
// next, and answers in `is_ready`.
template <class S, bool kUsual>
__device__ __forceinline__ void scan_tile(float (&state)[S::N / 2], const TileContext<S, kUsual>& t, Ending<S>& ending,
                                          uint32_t dy_fragment, bool& is_ready) {
  using T = typename S::T;
  const auto& keys = t.shared.keys[t.step % S::kKeyStages];
  const auto& scalars = t.shared.scalars[t.step % S::kKeyStages];
  // The scores come after the keys, and vouch for them.
  if (!is_ready) {
    t.shared.scores_ready.wait(t.step);
    t.shared.values_loaded.wait(t.step);
  }
  ValueOperand<S> values(t, dy_fragment);
  Update<S> update(scalars, t.at);
  uint32_t packed_state[S::N / 4];
  pack_all<T>(packed_state, state);

  float y[32];
  wgmma::pin(packed_state);
  wgmma::fence();
#pragma unroll
  for (int i = 0; i < S::N / 16; ++i) wgmma::multiply<T>(y, packed_state + 4 * i, keys.readers.over_columns(i), i > 0);
  wgmma::commit();
  if (S::kPass != Pass::kForward && t.p.records.with_states) {
    S::record_of(t.p, t.work, t.step).states[S::kBackwards].store(t.at, t.channels.state_slot, packed_state);
  }

  values.finish(t);
  update.weigh(values.exact);
  const TokenFactors<S> factors(S::kBackwards ? scalars.to_end : scalars.from_start, t.at);
  update.start(state, keys.writers);

  wgmma::wait<1>();
  wgmma::pin(y);
  ending.fetch(t);
#pragma unroll
  for (int i = 0; i < 32; ++i) y[i] = fmaf(y[i], factors[i], pick(t.channels.skip, i / 2 % 2) * values.exact[i]);
  wgmma::pin(y);
  wgmma::pin(values.packed);
  wgmma::fence();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (S::kBackwards) {
      wgmma::multiply<T>(y, values.packed + 4 * i, t.shared.scores[t.step % 2].over_rows(i), true);
    } else {
      wgmma::multiply<T>(y, values.packed + 4 * i, t.shared.scores[t.step % 2].over_columns(i), true);
    }
  }
  wgmma::commit();

  const bool has_scores = t.shared.scores_ready.test(t.step + 1);
  const bool has_values = t.shared.values_loaded.test(t.step + 1);
  is_ready = has_scores & has_values;
  ending.prepare(t);
  wgmma::wait<0>();
  wgmma::pin(y);
  wgmma::pin(state);
  ending.finish(t, y);
  t.shared.tile_done[t.step].arrive_warp();
}

template <class S>
__device__ __forceinline__ void state_role(const SweepParams& p, const Work& work, typename S::Shared& shared) {
  const Place at;
  Channels<S> channels(p, work, shared, at);
  // While a tile's first product runs: the state, its packed copy, y, and the values exact, packed and weighted.
  static_assert(S::N / 2 + S::N / 4 + 32 + (32 + 16 + 16) < SweepRegisters::kState);
  float state[S::N / 2];
  read_start_state<S>(state, p, work, shared, at);
  const uint32_t dy_fragment = BlockTile<kRows>::fragment(at);
  const auto tile = [&]<bool kUsual>(uint32_t step) {
    return TileContext<S, kUsual>{p, work, shared, at, channels, shared.values[step % S::kValueStages], step};
  };
  if (work.summary) {
    for (uint32_t step = 0; step < work.steps; ++step)
      summarise_tile(state, tile.template operator()<false>(step), dy_fragment);
  } else {
    Ending<S> ending;
    const bool is_usual = has_usual_options<S>(p);
    bool is_ready = false;
    CheckpointSteps<S::kPass == Pass::kForward> checkpoints(p, work);
    for (uint32_t step = 0; step < work.steps;) {
      if (checkpoints.is_due(step)) {
        StatePart::in<S::N>(p.checkpoints.at_cuts, checkpoints.take(p, shared.work), at).store(state);
      }
      for (; is_usual && S::stretch_of(work, step).remaining >= S::kTokens && !checkpoints.is_due(step); ++step) {
        scan_tile(state, tile.template operator()<true>(step), ending, dy_fragment, is_ready);
      }
      if (step < work.steps && !checkpoints.is_due(step)) {
        scan_tile(state, tile.template operator()<false>(step), ending, dy_fragment, is_ready);
        ++step;
      }
    }
    ending.close(p, channels);
  }
  write_end_state<S>(state, p, shared.work, shared, at);  // not the copy, or its fields hold registers until here
}

// The output of tokens that are padding.
template <class S>
__device__ __forceinline__ void write_zeros(const SweepParams& p, const Work& work) {
  if (!p.out) return;
  const int ranks = S::kPass == Pass::kForward && p.options.keep_ranks ? S::R : 1;
  const int channel = kChannels * work.slice + threadIdx.x % 8 * 8;
  const Sequence& gap = work.sequence;
#pragma unroll 1
  for (int token = gap.begin + threadIdx.x / 8; token < gap.end; token += kSweepThreads / 8) {
#pragma unroll 1
    for (int r = 0; r < ranks; ++r) {
      *reinterpret_cast<uint4*>(p.out.template at<typename S::T>(gap.row, token, r, work.head, channel)) = {};
    }
  }
}

// All but keys_loaded, whose count depends on the work.
template <class S>
__device__ __forceinline__ void init_barriers(typename S::Shared& shared) {
  shared.keys_ready.init_for_warps(kGroupWarps);
  shared.turns_ready.init_for_warps(kGroupWarps);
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
  using Registers = SweepRegisters;
  auto& shared = shared_memory<typename S::Shared>();

  // A dense call finds its work without reading memory, and so can do that while the grid before it ends.
  if (p.shape.packed || p.boundary.slots || p.boundary.has_state) ptx::follow_earlier_grids();
  if (threadIdx.x == 32) ptx::prefetch_map(p.q_map), ptx::prefetch_map(p.k_map), ptx::prefetch_map(p.v_map);
  if (threadIdx.x == 64) init_barriers<S>(shared);
  static_assert(sizeof(shared.column_sums) >= (kSweepThreads + 1) * sizeof(int), "it is claim_item's scratch");
  const int item = claim_item<kSweepThreads>(p, reinterpret_cast<int*>(shared.column_sums));
  if (threadIdx.x < 32) {
    const Work work = find_work(p, item, S::kTokens, S::kBackwards);
    if (threadIdx.x == 0) {
      shared.work = work;
      shared.keys_loaded.init_for_copies(key_panels<S>(work));
      ptx::fence_barrier_init();
    }
  }
  __syncthreads();
  const Work work = uniform_copy(shared.work);
  ptx::follow_earlier_grids();
  if (work.task == Task::kZeros) write_zeros<S>(p, work);
  if (work.task != Task::kScan) return;
  if (slices(p.shape) > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }

  const int role = uniform(threadIdx.x / kGroupThreads);
  // As a branch inside the loops, this makes every call with angles a fifth slower on an H100.
  const bool is_plain = has_plain_keys(p.shape, p.in);
  if (role == 0) {
    ptx::set_registers<Registers::kLaunched, Registers::kClock>();
    if constexpr (R == 1) {
      if (p.has_rates) return clock_role<S, Angles::kRates>(p, work, shared);
    }
    if (is_plain) {
      clock_role<S, Angles::kNone>(p, work, shared);
    } else {
      clock_role<S, Angles::kGiven>(p, work, shared);
    }
  } else if (role == 1) {
    ptx::set_registers<Registers::kLaunched, Registers::kRotation>();
    done_reading_state(p.shape);
    if (is_plain) {
      if (work.summary) {
        rotation_role<S, true, true, true>(p, work, shared);
      } else {
        rotation_role<S, true, false, true>(p, work, shared);
      }
    } else if (p.options.interleaved) {
      if (work.summary) {
        rotation_role<S, true, true>(p, work, shared);
      } else {
        rotation_role<S, true, false>(p, work, shared);
      }
    } else {
      if (work.summary) {
        rotation_role<S, false, true>(p, work, shared);
      } else {
        rotation_role<S, false, false>(p, work, shared);
      }
    }
    wait_to_write_state(p.shape);
  } else if (role == 2) {
    ptx::set_registers<Registers::kLaunched, Registers::kScores>();
    done_reading_state(p.shape);
    scores_role<S>(p, work, shared);
    wait_to_write_state(p.shape);
  } else {
    ptx::set_registers<Registers::kLaunched, Registers::kState>();
    state_role<S>(p, work, shared);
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
