// The algebra of the gradient kernel, with mma.sync and with wgmma alike. Four warps take one panel of one tile through
// a chunk of heads, and keep their sum of dq and of dk in registers.
//
// The sweeps have recorded S, dS and dY for every tile, so tiles are independent. With the mask M,
//
//   scores = (dY V') * M        dQ' = S' dY' from_start + K' scores'        dK' = dS' V' to_end + Q' scores
//
// and dq, dk are those turned back by the head's own phases. All four have N along their rows, as keys.cuh makes them.
// So Q' and K' are left operands as they stand and never pass through shared memory, and a thread finds both halves of
// a pair, and their gradients, in its own registers. Both sides use the same rounded scores, and all sums the rounded Q
// and K, so that the terms that should cancel do.
//
// Each kernel brings its products with the scores, which may run on while the warps do other work:
//
//   scores.start_state(dq)         dQ' = S' dY', unless that is done
//   scores.start_keys(dk, q)       dK' += Q' scores
//   scores.start_queries(dq, k)    dQ' += K' scores'
//   scores.finish<n>(dx)           waits for all products but the last n
//   Scores::kHasSweepsKeys         Q and K have the bits that the sweeps had; if not, scores.block(band, block, at)
//                                  is a right operand that sums over queries
//   Scores::kAddsToBiasSums        the block takes more tiles than one, and has cleared them
#pragma once

#include "mamba3/fragments/gradient_outputs.cuh"
#include "mamba3/fragments/gradient_times.cuh"

namespace mamba3::fragments {

// The condition always holds. Without one, ptxas puts off the work until its results are needed, and spills.
template <class Work>
__device__ __forceinline__ void keep_in_place(const BackwardContext& p, Work work) {
  if (p.chunks > 0) work();
}

// A thread's part of what enters the tile by way of the state.
struct Edge {
  float dot;    // Q . (from_start dY S) + decay S . dS
  float cross;  // cross(Q, from_start dY S) - decay cross(S, dS)

  // The states' own part is on the diagonal of the warp's block of S' dS.
  static __device__ __forceinline__ Edge of_states(const float (&block)[8], float decay, const Place& at) {
    const auto diagonal = [&](int half, int adjoint_half) {
      const int i = 4 * adjoint_half + 2 * half;
      return at.g % 2 ? block[i + 1] : block[i];
    };
    const Edge edge{decay * (diagonal(0, 0) + diagonal(1, 1)), decay * (diagonal(1, 0) - diagonal(0, 1))};
    return at.c == at.g / 2 ? edge : Edge{};
  }
};

// Starts the copies of one panel of a tile's q and k.
template <int R>
__device__ __forceinline__ void fill_keys(KeyTile (&raw)[2], const BackwardContext& p, const GradientWork& work,
                                          int panel, const Place& at) {
  const int group = work.first_head / (p.shape.heads / p.shape.groups);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const KeyCopier<R> copier(side == kQuerySide ? p.in.q : p.in.k, p.shape, p.options, work.row, group, at);
    copier.fill(raw[side], panel, work.at_step(0), at);
  }
}

template <class T, int R>
class PanelGradient {
 public:
  using Crosses = float[Columns<R>::kOwn];

  __device__ __forceinline__ PanelGradient(const BackwardContext& p, int panel, bool is_turned, const Place& at)
      : p_(p), at_(at), outputs_(p, panel, at), is_turned_(is_turned) {}

  // dk comes as dS' V', which may still be under way. turns() gives the head's cos and sin.
  // Leaves cross(Q, dQ) + cross(K, dK) in `crosses`, and returns the edge's cross.
  template <class Scores, class Turns>
  __device__ __forceinline__ float add_head(const Head<R>& head, const Scores& scores, Fragments (&keys)[2],
                                            Turns turns, Accumulator (&dx)[2], Edge edge, PanelSums<R>& sums,
                                            Crosses& crosses) {
    Fragments &q = keys[kQuerySide], &k = keys[kKeySide];
    Accumulator &dq = dx[kQuerySide], &dk = dx[kKeySide];
    const bool cancels = head.times.has(head.times.kCancels), has_unit = head.times.has(head.times.kHasUnit);
    const bool ends_sequence = p_.dfinal.k && head.work.slice == 0 && head.work.remaining <= C::kTokens;

    // dK' / unit = dS' V' to_end + Q' scores
    const TokenFactors<R> to_end(head.times.scalars.to_end, at_);
    scores.template finish<0>(dk);
    keep_in_place(p_, [&] {
#pragma unroll
      for (int i = 0; i < 32; ++i) dk[i] *= to_end[i];
    });
    OwnDots own_dots{};
    if constexpr (!Scores::kHasSweepsKeys) {
      if (__builtin_expect(cancels, false)) own_dots = find_own_dots(head, scores, q, k);
    }
    scores.start_state(dq);
    scores.start_keys(dk, q);
    scores.template finish<1>(dq);
    scale(dq, TokenFactors<R>(head.times.scalars.from_start, at_));
    edge = add_to_edge(edge, q, dq);
    sums.entering[at_.thread / 4] = row_sum(edge.dot);
    scores.template finish<0>(dk);

    float dots[C::kOwn];
    contract</*kAddsToCrosses=*/false>(k, dk, dots, crosses);
    write_dots(sums, kKeySide, dots, own_dots);
    if (__builtin_expect(has_unit | ends_sequence, false)) {
      if (has_unit) give_unit_back(TokenFactors<R>(head.times.unit, at_), k, dk, crosses);
      if (ends_sequence) add_final_key(head, dk);
    }

    // dQ' = S' dY' from_start + (K' unit) scores'
    scores.start_queries(dq, k);
    if (is_turned_) turn_back(dk, turns());
    float dbias[2][R][2] = {};
    keep_in_place(p_, [&] { add_to_sums(dk, sums_[kKeySide], dbias[kKeySide]); });
    scores.template finish<0>(dq);
    contract</*kAddsToCrosses=*/true>(q, dq, dots, crosses);
    write_dots(sums, kQuerySide, dots, own_dots);
    if (is_turned_) turn_back(dq, turns());
    add_to_sums(dq, sums_[kQuerySide], dbias[kQuerySide]);

    reduce_scatter<4 * R, 2, 1>(dbias[0][0], at_.lane);
    outputs_.template write_bias_sums<Scores::kAddsToBiasSums>(head.work, head.step, dbias[0][0]);
    return edge.cross;
  }

  // After the tile's last head.
  __device__ __forceinline__ void close(const GradientWork& work) { outputs_.write_keys(work, sums_); }

 private:
  using C = Columns<R>;

  // The condition always holds. Without one, ptxas takes another 32 registers for the result.
  __device__ __forceinline__ void scale(Accumulator& x, const TokenFactors<R>& factors) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) ptx::multiply_if(p_.heads > 0, x[i], factors[i]);
  }

  static __device__ __forceinline__ float element(const Fragments& x, int i) { return x[i / 8].get<T>(i); }

  // With other instructions, or ptxas keeps all the unpacked elements from one use to the next.
  static __device__ __forceinline__ float element_again(const Fragments& x, int i) {
    const uint32_t word = x[i / 8].words[i / 2 % 4];
    if constexpr (std::is_same_v<T, f16>) {
      const float2 exchanged = unpack<T>(ptx::permute_bytes(word, 0, 0x1032));
      return i % 2 ? exchanged.x : exchanged.y;
    }
    return __uint_as_float(ptx::permute_bytes(word, 0, i % 2 ? 0x3244 : 0x1044));
  }

  // dq is from_start dY S so far.
  static __device__ __forceinline__ Edge add_to_edge(const Edge& edge, const Fragments& q, const Accumulator& dq) {
    Edge parts[2] = {edge};  // two chains of sums, which overlap
    for_each_pair([&](int low, int high) {
      const float x_low = element_again(q, low), x_high = element_again(q, high);
      Edge& part = parts[low % 2];
      part = {fmaf(x_low, dq[low], fmaf(x_high, dq[high], part.dot)),
              fmaf(x_low, dq[high], fmaf(-x_high, dq[low], part.cross))};
    });
    return {parts[0].dot + parts[1].dot, parts[0].cross + parts[1].cross};
  }

  // The thread's part of X . dX and of cross(X, dX), for each of its tokens.
  template <bool kAddsToCrosses>
  static __device__ __forceinline__ void contract(const Fragments& x, const Accumulator& dx, float (&dots)[C::kOwn],
                                                  float (&crosses)[C::kOwn]) {
    for_each_pair([&](int low, int high) {
      const float x_low = element(x, low), x_high = element(x, high);
      const int own = C::own(low);
      const bool is_first = C::rank(low) == 0;
      dots[own] = fmaf(x_low, dx[low], is_first ? x_high * dx[high] : fmaf(x_high, dx[high], dots[own]));
      crosses[own] =
          fmaf(x_low, dx[high], is_first && !kAddsToCrosses ? -x_high * dx[low] : fmaf(-x_high, dx[low], crosses[own]));
    });
  }

  // What a token's own scores add to Q . dQ and to K . dK / unit, by Side and as reduce_scatter deals them out.
  struct OwnDots {
    float of[2][C::kOwn == 16 ? 2 : 1];
  };

  __device__ __forceinline__ void write_dots(PanelSums<R>& sums, Side side, float (&dots)[C::kOwn],
                                             const OwnDots& own) const {
    reduce_scatter<C::kOwn>(dots, at_.lane);
#pragma unroll
    for (int i = 0; i < std::size(own.of[0]); ++i) dots[i] -= own.of[side][i];
    store_column_sums(sums.dots[side][at_.warp], dots, at_);
  }

  // Dividing by a w that has cancelled would magnify any difference between this Q . K and the one that was recorded.
  // So these are then taken off here, and from both sides, since the decay's gradient needs their difference.
  template <class Scores>
  __device__ __forceinline__ OwnDots find_own_dots(const Head<R>& head, const Scores& scores, const Fragments& q,
                                                   const Fragments& k) const {
    float dots[C::kOwn] = {};
    using ScoreMask = Mask<R, RowsAre::kQueries>;
    const uint32_t same_token = at_.c == at_.g / 2 ? 0xffffu << 16 * (at_.g % 2) : 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (p_.heads <= -block) continue;  // never; but ptxas would load all the blocks at once, and spill
      float own_part[8] = {};            // of dK'
#pragma unroll
      for (int band = block % ScoreMask::kPeriod; band < kBlocks; band += ScoreMask::kPeriod) {
        Fragment own_scores = scores.block(band, block, at_);
#pragma unroll
        for (int i = 0; i < 4; ++i) own_scores.words[i] &= ScoreMask::may_be_same(2 * i) ? same_token : 0;
        multiply<T>(own_part, 0, q[band], own_scores);
      }
#pragma unroll
      for (int i = 8 * block; i < 8 * block + 8; ++i) dots[C::own(i)] += own_part[i % 8] * element_again(k, i);
    }
    reduce_scatter<C::kOwn>(dots, at_.lane);
    OwnDots own;
#pragma unroll
    for (int i = 0; i < std::size(own.of[0]); ++i) {
      own.of[kKeySide][i] = dots[i], own.of[kQuerySide][i] = dots[i] * head.times.unit[summed_token<C::kOwn>(at_) + i];
    }
    return own;
  }

  __device__ __forceinline__ void give_unit_back(const TokenFactors<R>& unit, Fragments& k, Accumulator& dk,
                                                 float (&crosses)[C::kOwn]) const {
    scale(dk, unit);
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) crosses[i] *= unit.own[i];
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      uint32_t& word = k[i / 8].words[i / 2 % 4];
      word = multiply_pairs<T>(word, pack<T>(unit[i], unit[i + 1]));
    }
  }

  // The returned state holds the last token's K. The binding has made its gradient compact and float32. The edges
  // kernel has taken its part of the crosses.
  __device__ __forceinline__ void add_final_key(const Head<R>& head, Accumulator& dk) const {
    const GradientWork& work = head.work;
    const int last = work.remaining - 1 - 2 * ptx::opaque(at_.c);
#pragma unroll
    for (int i = 0; i < 2 * R; ++i) {
      const float* row = p_.dfinal.k.at<float>(work.sequence, i / 2, work.first_head + head.step);
      const float given = __uint_as_float(
          ptx::load_global_if<uint32_t>(i / 2 < p_.shape.rank && outputs_.has_pair(), row + outputs_.column(i % 2)));
#pragma unroll
      for (int own = 0; own < C::kOwn; ++own) {
        dk[C::index(i / 2, own) + i % 2 * 2] += token_of(own, 0) == last ? given : 0.f;
      }
    }
  }

  template <class Turns>
  static __device__ __forceinline__ void turn_back(Accumulator& dx, const Turns& turns) {
    for_each_pair([&](int low, int high) { rotate(dx[low], dx[high], {turns[low].x, -turns[low].y}); });
  }

  // dx' adds up over the heads, and over the tokens to the bias's gradient.
  static __device__ __forceinline__ void add_to_sums(const Accumulator& dx, Accumulator& sums, float (&dbias)[R][2]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float& sum = dbias[C::rank(i)][C::half(i)];
      sum = C::own(i) == 0 ? dx[i] : sum + dx[i];
      sums[i] += dx[i];
    }
  }

  const BackwardContext& p_;
  const Place& at_;
  const PanelOutputs<T, R> outputs_;
  const bool is_turned_;
  Accumulator sums_[2] = {};  // dq' and dk'
};

}  // namespace mamba3::fragments
