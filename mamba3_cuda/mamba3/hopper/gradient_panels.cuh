// The role of the gradient kernel that makes one panel of dq and dk. fragments/gradient_panel.cuh has its algebra, and
// here are its products.
#pragma once

#include "mamba3/hopper/gradient_loader.cuh"

namespace mamba3::hopper::gradient {

__device__ __forceinline__ void pin(Fragments& operand) {
#pragma unroll
  for (Fragment& fragment : operand) wgmma::pin(fragment.words);
}

// Starts d += left right, or d = left right. right(i) is the operand of step i.
template <class T, class Right>
__device__ __forceinline__ void multiply(Accumulator& d, const Fragments& left, Right right, bool accumulates) {
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) wgmma::multiply<T>(d, left[i].words, right(i), accumulates || i > 0);
}

// The products that PanelGradient asks for.
template <class T>
struct GroupScores {
  // The sweeps add up phases in another order, and factor some biases.
  static constexpr bool kHasSweepsKeys = false, kAddsToBiasSums = true;

  const Tile<kRows>& tile;
  const BlockTile<kRows>& dy;
  const Fragments& state;

  // This late, the registers of dS are free for it.
  __device__ __forceinline__ void start_state(Accumulator& dq) const {
    wgmma::fence();
    multiply<T>(dq, state, [&](int i) { return dy.over_rows(i); }, false);
    wgmma::commit();
  }

  __device__ __forceinline__ void start_keys(Accumulator& dk, Fragments& q) const {
    start(dk, q, [&](int i) { return tile.over_rows(i); });
  }

  __device__ __forceinline__ void start_queries(Accumulator& dq, Fragments& k) const {
    start(dq, k, [&](int i) { return tile.over_columns(i); });
  }

  template <int kPending>
  __device__ __forceinline__ void finish(Accumulator& dx) const {
    wgmma::wait<kPending>();
    wgmma::pin(dx);
  }

  __device__ __forceinline__ Fragment block(int band, int block, const Place& at) const {
    Fragment right;
    ptx::load_matrices<true>(
        right.words, tile.at_block(tile.offset(at.lane % 16, at.lane / 16 * 8), block) + 16 * band * tile.kRowBytes);
    return right;
  }

 private:
  template <class Right>
  static __device__ __forceinline__ void start(Accumulator& dx, Fragments& keys, Right right) {
    wgmma::pin(dx), pin(keys);
    wgmma::fence();
    multiply<T>(dx, keys, right, true);
    wgmma::commit();
  }
};

// Reads a warp's eight pairs of a recorded state as the rows of a left operand. record.cuh has the two layouts.
class StateReader {
 public:
  __device__ __forceinline__ StateReader(const GradientParams& p, int panel, const Place& at) : p_(p), at_(at) {
    const uint32_t first_angle = kBlockAngles * panel + 8 * at.warp, pairs = key_width(p.shape, p.options) / 2;
    const uint32_t row = at.lane % 8, second = at.lane / 8 % 2;
    // The columns after the last pair are zero.
    const uint32_t first_column = first_angle < pairs ? first_angle + second * pairs : 2 * pairs;
    const uint32_t in_band = p.options.interleaved
                                 ? kBlockBytes * (first_angle / 4 + row / 4) + 32 * (row % 4) + 16 * (second ^ row / 4)
                                 : kBlockBytes * (first_column / 8) + 16 * row;
    offset_ = kept(at.lane / 16 * band_bytes() + in_band);
  }

  template <class State>
  __device__ __forceinline__ void read(Fragments (&to)[2], const State (&from)[2]) const {
    const auto load = [&]<bool kTranspose>() {
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const uint32_t first = from[i % 2].address() + i / 2 * 2 * band_bytes();
        ptx::load_matrices<kTranspose>(to[i % 2][i / 2].words, first + offset_);
      }
    };
    if (!p_.options.interleaved) return load.template operator()<true>();
    // Each word is a pair. The lower four rows of lanes read their odd channel first, which spares a bank conflict.
    load.template operator()<false>();
    const uint32_t lows = ptx::opaque(at_.thread) & 16 ? 0x1054 : 0x5410, highs = lows ^ 0x2222;
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      uint32_t* words = to[i / 2 % 2][i / 4].words + i % 2 * 2;
      const uint32_t low = __byte_perm(words[0], words[1], lows);
      words[1] = __byte_perm(words[0], words[1], highs), words[0] = low;
    }
  }

 private:
  static constexpr uint32_t kBlockBytes = BlockTile<kRows>::kBlockBytes;

  __device__ __forceinline__ uint32_t band_bytes() const { return p_.state_bytes / 8; }

  const GradientParams& p_;
  const Place& at_;
  uint32_t offset_;
};

// Of S . dS and cross(S, dS), the part of the warp's pairs.
template <class T>
__device__ __forceinline__ fragments::Edge contract_states(const Fragments (&states)[2], float decay, const Place& at) {
  float block[8] = {};
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const uint32_t* adjoint = states[1][i].words;
    fragments::multiply<T>(block, 0, states[0][i], {adjoint[0], adjoint[2], adjoint[1], adjoint[3]});
  }
  return fragments::Edge::of_states(block, decay, at);
}

// As fragments::make_keys, but with one code for both panels, and so with a branch around the turning. `keys` come as
// they were copied.
template <class T, int R, class ReadTurns>
__device__ __forceinline__ void make_keys(Fragments (&keys)[2], Fragment sorting,
                                          const fragments::RowTable<R> (&biases)[2], bool is_turned,
                                          ReadTurns read_turns, const Place& at) {
  const fragments::RowFactors<R> bias[2] = {biases[kQuerySide].own(at), biases[kKeySide].own(at)};
  Accumulator sides[2];
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    fragments::widen_keys<T>(sides[i % 2] + i / 2 * 8, keys[i % 2][i / 2], i / 2, sorting, bias[i % 2]);
  }
  if (is_turned) {
    const Turns<R> turns = read_turns();
#pragma unroll
    for (Accumulator& x : sides) {
      fragments::for_each_pair([&](int low, int high) { rotate(x[low], x[high], turns[low]); });
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) keys[i % 2][i / 2] = Fragment::of<T>(sides[i % 2] + i / 2 * 8);
}

// `index` is the panel's place among those of the block. Both panels run this very code, or the roles would overflow
// the instruction cache, and take a third longer on an H100.
template <class T, int R>
__device__ __forceinline__ void panel_role(const GradientParams& p, Memory<R>& shared, int index) {
  using Panel = fragments::PanelGradient<T, R>;
  const int tiles = uniform(shared.tiles), heads = uniform(shared.works[0].heads);
  const int own_panel = uniform(shared.works[0].panel) + index;
  const bool is_turned = uniform(index == 0 && shared.works[0].is_turned);
  auto& raw_keys = shared.raw_keys[index];
  const auto sync = [&] { ptx::sync_threads(kFirstPanelBarrier + index, kGroupThreads); };

  const bool has_panel = index < gradient_panels(p.shape), loads = index == 1;
  if (has_panel) {
    if (tiles > 0) fragments::fill_keys<R>(raw_keys, p, shared.works[0], own_panel, {});
    fragments::PanelOutputs<T, R>(p, own_panel, {}).clear_bias_sums(shared.works[0]);
  }
  Loader<R> loader(p, shared, tiles, heads);
  if (loads) {
    const Place at;
    ptx::follow_earlier_grids();  // the other panel needs the sweeps only by way of these loads
#pragma unroll 1
    for (int turn = 0; turn < (has_panel ? 2 : tiles * heads); ++turn) loader.load(turn, at.warp);
  }
  if (!has_panel) return;
  uint32_t turn = 0;
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const Place at;
    Panel panel(p, own_panel, is_turned, at);
    const StateReader reader(p, own_panel, at);
    const fragments::KeyLayout layout(p.options, at);
    ptx::wait_for_copies();
    sync();
    int step = 0;
#pragma unroll 1
    do {
      const uint32_t stage = turn % shared.kStages;
      const Head<R> head{shared.works[tile], step, shared.heads[turn % 4]};
      auto& angles = shared.angles[turn % 2];
      const auto read_turns = [&] {
        Turns<R> turns;
        angles.turns_then_crosses.get(turns.pairs, at);
        return turns;
      };
      Fragments states[2], keys[2];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) keys[i % 2][i / 2] = layout.as_copied(raw_keys[i % 2], at.warp, i / 2);
      shared.scores_ready.wait(turn);
      reader.read(states, shared.states[turn % 2]);
      shared.states_read[turn].arrive_warp();
      if (loads) loader.load(turn + 2, at.warp);
      // These come first, because mma.sync would queue behind the products.
      fragments::Edge edge = contract_states<T>(states, head.times.scalars.decay(), at);
      make_keys<T>(keys, shared.sorting[at.lane], shared.weights[stage].biases[own_panel], is_turned, read_turns, at);
      edge.dot = __uint_as_float(kept(__float_as_uint(edge.dot)));  // or it is made later, and holds the states

      // dk = dS' V'
      Accumulator dx[2];
      pin(states[0]), pin(states[1]), pin(keys[0]), pin(keys[1]);
      wgmma::fence();
      multiply<T>(dx[kKeySide], states[1], [&](int i) { return shared.values[stage].tile.over_columns(i); }, false);
      wgmma::commit();
      const GroupScores<T> scores{shared.scores[turn % 2], shared.dy[stage], states[0]};

      alignas(16) typename Panel::Crosses crosses;
      const float turning =
          panel.add_head(head, scores, keys, read_turns, dx, edge, shared.sums[turn % 2][index], crosses);
      if (is_turned) angles.turns_then_crosses.put(crosses, at), angles.turning[at.thread] = turning;
      shared.panels_done[turn].arrive_warp_if(true);
    } while (++turn, ++step < heads);

    // The next tile's q and k are under way while this one's sums go out.
    sync();
    if (tile + 1 < tiles) fragments::fill_keys<R>(raw_keys, p, shared.works[tile + 1], own_panel, {});
    panel.close(shared.works[tile]);
  }
}

}  // namespace mamba3::hopper::gradient
