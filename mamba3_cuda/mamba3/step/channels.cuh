// The side of a step that runs along P: values in, and skip, norm, gate and down-projection out. A thread owns the two
// rows of its tile at rank `member` of each group, which is where both products want them, so nothing is exchanged.
#pragma once

#include <array>

#include "mamba3/algebra.cuh"
#include "mamba3/step/shared.cuh"

namespace mamba3::step {

struct Pass {
  unsigned index;
  bool is_dry;  // only sums the squares for the norm

  static __device__ __forceinline__ Pass first(const Program& p) {
    return {0, is_given(p, kNormWeight) && p.geometry.passes > 1};
  }

  // False after the last.
  __device__ __forceinline__ bool advance(const Program& p) {
    if (++index < p.geometry.passes) return true;
    index = 0;
    const bool was_dry = is_dry;
    is_dry = false;
    return was_dry;
  }
};

// Rows past P hold anything and ranks past R read the last one. Nothing comes of either.
template <class T>
class Channels {
 public:
  using Two = std::array<float, 2>;

  __device__ __forceinline__ Channels(const Program& program, const Place& place) : p_(program), at_(place) {}

  // Takes the thread's token of a round, which the next round's copies will overwrite.
  __device__ __forceinline__ void take_token(const Round& round) {
    v_ = read(kV, 0, 0.f, round.index_of(at_)), z_ = read(kZ, 0, 0.f, round.index_of(at_));
  }

  // The same, and weighs it and the one before for the update.
  __device__ __forceinline__ void take(const Round& round, float weight, float previous_weight) {
    const unsigned token = round.index_of(at_);
    Two previous = round.first ? of(v_, p_.round - 1) : read(kPreviousV);
    if (token > 0) previous = read(kV, 0, 0.f, token - 1);
    take_token(round);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weighted_[half] = weight * v_[half];
      weighted_[2 + half] = previous_weight * previous[half];
    }
  }

  // With one rank, the members of a quad have no ranks to share out, and each finishes its own token of the round.
  __device__ __forceinline__ bool finishes_whole_rounds() const { return p_.round > 1 && p_.rank == 1; }

  __device__ __forceinline__ unsigned record_of(unsigned rank) const { return min(rank, p_.rank - 1) * p_.rank_bytes; }

  __device__ __forceinline__ Two value_shares(unsigned rank) const { return read(kMimoV, record_of(rank), 1.f); }

  // The left operand of the update.
  __device__ __forceinline__ void spread(float (&values)[4], unsigned token, unsigned rank) const {
    const Two shares = value_shares(rank);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = to_operand<T>(of_token(p_, weighted_[i], token) * (rank < p_.rank ? shares[i % 2] : 0.f));
    }
  }

  // For a whole round of rank 1 at once. `raw` goes from the thread's query times the state before the round to that
  // times the state after the query's token. `values` becomes the left operand of the round's update, whose decay is
  // returned.
  __device__ __forceinline__ float chain(const Round& round, float own_decay, const float (&scores)[4], float (&raw)[4],
                                         float (&values)[4]) const {
    const Two shares = read(kMimoV, 0, 1.f);
    float round_decay = 1.f, later_decay = 1.f;
#pragma unroll
    for (unsigned token = 0; token < kMaxRound; ++token) {
      const float decay = of_token(p_, own_decay, token);
      const float score = __shfl_sync(kAllLanes, scores[0], 4 * token + at_.member);
      const float previous_score = __shfl_sync(kAllLanes, scores[2], 4 * token + at_.member);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float value = of_token(p_, weighted_[half], token), previous = of_token(p_, weighted_[2 + half], token);
        const float added = __fmul_rn(fmaf(value, score, previous * previous_score), shares[half]);
        // Not by a mask of zeros, which would let a later token's NaN through.
        if (token <= at_.member) raw[2 * half] = fmaf(raw[2 * half], decay, added);
      }
      if (token < round.count) round_decay *= decay, later_decay *= token > at_.member ? decay : 1.f;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = at_.member < round.count ? to_operand<T>(weighted_[i] * (shares[i % 2] * later_decay)) : 0.f;
    }
    return round_decay;
  }

  __device__ __forceinline__ void store_values(unsigned token, Slot slot) const {
    const Two v = of(v_, token);
    if (at_.member < 2 && writes(at_.member)) {
      store<T>(at_.member ? v[1] : v[0], p_.pool.v, slot.index, at_.head, at_.row + 8 * at_.member);
    }
  }

  // Whether `finish` is due after this token. If it takes whole rounds, each member puts its token's `raw` aside.
  __device__ __forceinline__ bool is_due(float (&raw)[4], float2& aside, const Round& round, unsigned token) const {
    if (!finishes_whole_rounds()) return true;
    if (at_.member == token) aside = {raw[0], raw[2]};
    raw[0] = aside.x, raw[2] = aside.y;
    return token + 1 == round.count;
  }

  // From h Q, as Tile::read_out leaves it, to y. `token` counts within the round.
  __device__ __forceinline__ void finish(float (&raw)[4], const Round& round, unsigned token, const Pass& pass) const {
    const bool by_token = finishes_whole_rounds(), is_folded = !by_token && !p_.options.keep_ranks;
    const bool shares_sums = p_.geometry.panels > 1 || is_given(p_, kNormWeight);
    if (shares_sums && token > 0 && !by_token) __syncthreads();  // sums free
    if (p_.geometry.panels > 1) add_second_panel(raw);
    const unsigned own_token = by_token ? at_.member : token, lines = by_token ? round.count : p_.rank;
    // No copy follows the only token of the usual instance, so there z need not be held beside the state.
    const Two v = of(v_, own_token), z = p_.fills_tiles && p_.round == 1 ? read(kZ) : of(z_, own_token);
    const float head_skip = Landed<T>(p_, kD, 0).get();
    const Two skip = p_.skip_per_channel ? read(kD) : Two{head_skip, head_skip};
    Two total = {};
#pragma unroll 1
    for (unsigned first = 0; first < p_.rank_groups * kGroupRanks; first += kGroupRanks) {
      const unsigned line = first + at_.member, record = record_of(line);
      const Two v_shares = read(kMimoV, record, 1.f), z_shares = read(kMimoZ, record, 1.f);
      const Two y_shares = read(kMimoO, record, 1.f);
      Two y;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        y[half] = fmaf(skip[half] * v[half], v_shares[half], first ? raw[2 * half + 1] : raw[2 * half]);
      }
      if (is_given(p_, kNormWeight)) normalise(y, round.first + token, line, pass);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float gated = y[half] * silu(z[half] * z_shares[half]);
        if (is_given(p_, kZ)) y[half] = gated;
        if (line < lines) total[half] = fmaf(y[half], y_shares[half], is_folded ? total[half] : 0.f);
      }
      if (!is_folded && line < lines && !pass.is_dry) {
#pragma unroll
        for (int half = 0; half < 2; ++half) store_y(total[half], round.first + own_token, by_token ? 0 : line, half);
      }
    }
    if (!is_folded || pass.is_dry) return;
    const unsigned half = at_.member % 2;
    float sum = (half ? total[1] : total[0]) + __shfl_xor_sync(kAllLanes, half ? total[0] : total[1], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (at_.member < 2) store_y(sum, round.first + token, 0, half);
  }

 private:
  __device__ __forceinline__ bool writes(unsigned half) const {
    return (p_.fills_warps || at_.row + (p_.fills_tiles ? 0 : 8 * half) < p_.headdim) && at_.panel == 0;
  }

  __device__ __forceinline__ Two read(Input input, unsigned record = 0, float absent = 0.f, unsigned token = 0) const {
    const Landed<T> upper(p_, input, p_.fills_warps || at_.row < p_.headdim ? at_.row : 0, token);
    return {upper.get(record, absent), upper.get(record, absent, 8)};
  }

  __device__ __forceinline__ Two of(const Two& own, unsigned token) const {
    return {of_token(p_, own[0], token), of_token(p_, own[1], token)};
  }

  // Only the first panel's warps are left with the sum.
  __device__ __forceinline__ void add_second_panel(float (&raw)[4]) const {
    auto& exchange = sums().second_panel[at_.warp];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (at_.panel == 1) exchange[i][at_.thread % 32] = raw[i];
    }
    __syncthreads();  // panel sums
#pragma unroll
    for (int i = 0; i < 4; ++i) raw[i] += exchange[i][at_.thread % 32];
  }

  __device__ __forceinline__ void normalise(Two& y, unsigned token, unsigned line, const Pass& pass) const {
    float& head_squares = sums().head_squares[token][line];
    float squares = 0.f;
    if (pass.is_dry || p_.geometry.passes == 1) {
      const float upper = writes(0) ? y[0] : 0.f, lower = writes(1) ? y[1] : 0.f;
      float own = fmaf(upper, upper, lower * lower);
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) own += __shfl_xor_sync(kAllLanes, own, lanes);
      float* warp_squares = sums().warp_squares[line];
      if (at_.quad == 0 && at_.panel == 0) warp_squares[at_.warp] = own;
      __syncthreads();  // squares
#pragma unroll 1
      for (unsigned warp = 0; warp < p_.geometry.panel_warps; warp += 4) {
        const float4 four = *reinterpret_cast<const float4*>(warp_squares + warp);
        squares += (four.x + four.y) + (four.z + four.w);
      }
      if (pass.is_dry && at_.thread < kGroupRanks) head_squares = pass.index ? head_squares + squares : squares;
    } else {
      squares = head_squares;
    }
    const float scale = rsqrtf(__fdividef(squares, p_.headdim) + p_.options.norm_eps);
    const Two weights = read(kNormWeight);
    y = {y[0] * (scale * weights[0]), y[1] * (scale * weights[1])};
  }

  __device__ __forceinline__ void store_y(float y, unsigned token, unsigned rank, unsigned half) const {
    if (writes(half))
      *p_.y.at<T>(p_.input_row(at_.batch), token, rank, at_.head, at_.row + 8 * half) = static_cast<T>(y);
  }

  const Program& p_;
  const Place& at_;
  Two v_, z_;
  float weighted_[4];
};

}  // namespace mamba3::step
