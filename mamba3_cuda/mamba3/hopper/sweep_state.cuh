// The role of a sweep that holds the state. sweep.cuh has its equations.
#pragma once

#include "mamba3/hopper/sweep_boundary.cuh"
#include "mamba3/hopper/sweep_endings.cuh"

namespace mamba3::hopper {

// V' or dY', both unrounded and as an operand. It starts as a load, and `finish` waits for that.
template <class S>
struct ValueOperand {
  using T = typename S::T;
  float exact[32];
  uint32_t packed[16];
  TokenFragment<S> v;

  __device__ __forceinline__ ValueOperand(const auto& t, uint32_t dy_fragment) {
    if constexpr (S::kBackwards) {
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        ptx::load_matrices<false>(packed + 4 * block, t.values.dy.at_block(dy_fragment, block));
      }
    } else {
      v = t.read(t.values.v);
    }
  }

  __device__ __forceinline__ void finish(const auto& t) {
    if constexpr (S::kBackwards) {
#pragma unroll
      for (int i = 0; i < 32; ++i) exact[i] = pick(unpack<T>(packed[i / 2]), i % 2);
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) exact[i] = v[i % v.kCount], packed[i / 2] = v.words[i % v.kCount / 2];
      if (S::R > 1 || (!t.kUsual && t.p.in.mimo_v)) {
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

  __device__ __forceinline__ Update(const Scalars<S::kTokens>& scalars, const Place& at)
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

// A member's last tile is given up by state_role, which may need its last token.
template <class S, TileCode kCode>
__device__ __forceinline__ void finish_step(const TileContext<S, kCode>& t) {
  t.shared.tile_done[t.step].arrive_warp_if(t.step + 1 < t.course.end_step);
}

// Returns the tile's base-2 log decay.
template <class S, TileCode kCode>
__device__ __forceinline__ float summarise_tile(float (&state)[S::N / 2], const TileContext<S, kCode>& t,
                                                uint32_t dy_fragment) {
  const uint32_t stage = t.step % S::kKeyStages;
  t.shared.values_loaded.wait(t.step);
  ValueOperand<S> values(t, dy_fragment);
  t.shared.keys_ready.wait(t.step);
  Update<S> update(t.shared.scalars[stage], t.at);
  const float log_decay = t.shared.scalars[stage].cs[S::kTokens - 1];
  values.finish(t);
  update.weigh(values.exact);
  update.start(state, t.shared.keys[stage].writers);
  wgmma::wait<0>();
  wgmma::pin(state);
  finish_step(t);
  return log_decay;
}

// An SM takes some 500 cycles to send off a state, and a warp that stores waits unless the queue is short. So the state
// goes in parts, where there are the registers to keep it so long.
template <int kPart, class S, TileCode kCode>
__device__ __forceinline__ void record_state(const TileContext<S, kCode>& t, const uint32_t (&packed)[S::N / 4]) {
  constexpr int kParts = kCode == TileCode::kAny || (S::kPass == Pass::kReplay && S::R == 1) ? 1 : 3;
  if constexpr (S::kPass != Pass::kForward && kPart < kParts) {
    if (!t.p.records.with_states || t.step == t.course.zero_step) return;
    S::recorded_state(t.p, t.strand, t.course, t.step)
        .template store<S::N / 4 * kPart / kParts, S::N / 4 * (kPart + 1) / kParts>(t.at, t.channels.state_slot,
                                                                                    packed);
  }
}

// Even an open barrier takes a hundred cycles to say so, as Nsight Compute shows on an H100. So each tile asks for the
// next, and answers in `is_ready`.
template <class S, TileCode kCode>
__device__ __forceinline__ void scan_tile(float (&state)[S::N / 2], const TileContext<S, kCode>& t, Ending<S>& ending,
                                          uint32_t dy_fragment, bool& is_ready) {
  using T = typename S::T;
  const auto& keys = t.shared.keys[t.step % S::kKeyStages];
  const auto& scalars = t.shared.scalars[t.step % S::kKeyStages];
  if (!is_ready) {
    t.shared.scores_ready.wait(t.step);
    if (S::kScoresArePorter) t.shared.values_loaded.wait(t.step);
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
  record_state<0>(t, packed_state);

  values.finish(t);
  update.weigh(values.exact);
  const TokenFactors<S> factors(S::kBackwards ? scalars.to_end : scalars.from_start, t.at);
  update.start(state, keys.writers);
  record_state<1>(t, packed_state);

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

  record_state<2>(t, packed_state);
  is_ready = t.shared.scores_ready.test(t.step + 1);
  if (S::kScoresArePorter) is_ready &= t.shared.values_loaded.test(t.step + 1);
  ending.prepare(t);
  wgmma::wait<0>();
  wgmma::pin(y);
  wgmma::pin(state);
  ending.finish(t, y);
  finish_step(t);
}

template <class S>
__device__ __forceinline__ void state_role(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared) {
  const Place at;
  ptx::follow_earlier_grids();
  Channels<S> channels(p, bundle.strand, shared, at);
  // While a tile's first product runs: the state, its packed copy, y, and the values exact, packed and weighted.
  static_assert(S::N / 2 + S::N / 4 + 32 + (32 + 16 + 16) < SweepRegisters<S::kPass, S::R>::kState);
  float state[S::N / 2];
  const uint32_t dy_fragment = BlockTile<kRows>::fragment(at);
  Ending<S> ending;
  const TileCode code = code_of_whole_tiles<S>(p);
  bool is_ready = false;
  uint32_t step = 0;
#pragma unroll 1
  for (uint32_t member = 0;; ++member) {
    const Work& work = shared.works[member];
    const Course course = S::course_at(shared, member);
    const auto tile = [&]<TileCode kCode>() {
      return TileContext<S, kCode>{
          p, bundle.strand, course, shared, at, channels, shared.values[step % S::kValueStages], step};
    };
#pragma unroll
    for (float& x : state) x = 0;
    // The ends make their own Place, or what follows from it would hold registers through all the tiles.
    if (course.extras & Course::kStartState) [[unlikely]]
      read_start_state<S>(state, p, work, shared, Place{});
    if (bundle.strand.summary) {
      float decay_sum = 0;
      for (; step < course.end_step; ++step)
        decay_sum += summarise_tile(state, tile.template operator()<TileCode::kAny>(), dy_fragment);
      ptx::store_global_if(at.thread == 0, p.cuts.decay_sums + work.at_cut(work.cut_after), decay_sum);
    } else {
      CheckpointSteps<S::kPass == Pass::kForward> checkpoints(p, work, step, course.extras & Course::kCheckpoints);
      while (step < course.end_step) {
        if (checkpoints.is_due(step)) {
          StatePart::in<S::N>(p.checkpoints.at_cuts, checkpoints.take(p, work), Place{}).store(state);
        }
        const auto scan_whole_tiles = [&]<TileCode kCode>() {
          const auto is_partial = [&](uint32_t at_step) { return S::remaining_at(course, at_step) < S::kTokens; };
          if (code != kCode || is_partial(step)) return;
          for (const uint32_t stop = checkpoints.next_or(course.end_step - is_partial(course.end_step - 1));
               step < stop; ++step) {
            scan_tile(state, tile.template operator()<kCode>(), ending, dy_fragment, is_ready);
          }
        };
        if constexpr (!S::kBackwards) scan_whole_tiles.template operator()<TileCode::kGated>();
        scan_whole_tiles.template operator()<TileCode::kUngated>();
        if (step < course.end_step && !checkpoints.is_due(step)) {
          scan_tile(state, tile.template operator()<TileCode::kAny>(), ending, dy_fragment, is_ready);
          ++step;
        }
      }
    }
    const bool has_end = course.extras & Course::kEndState;
    if constexpr (!S::kBackwards) {
      if (has_end && uniform(work.cut_after < 0)) [[unlikely]]
        write_last_token<S>(p, work, step - 1, shared, Place{});
    }
    shared.tile_done[step - 1].arrive_warp_if(work.steps > 0);
    if (has_end) [[unlikely]]
      write_end_state<S>(state, p, work, Place{});
    if (course.extras & Course::kLastScan) break;
  }
  if (!bundle.strand.summary) ending.close(p, channels);
}

}  // namespace mamba3::hopper
