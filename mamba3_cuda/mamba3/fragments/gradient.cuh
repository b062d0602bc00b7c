// The fragment gradient kernel: four warps take one panel of one tile through a chunk of heads, and keep their sum of
// dq and of dk in registers.
//
// The sweeps have recorded S, dS and dY for every tile, so tiles are independent. With the mask M,
//
//   scores = (dY V') * M        dQ' = S' dY' from_start + K' scores'        dK' = dS' V' to_end + Q' scores
//
// and dq, dk are those turned back by the head's own phases. All four have N along their rows, as keys.cuh makes them.
// So Q' and K' are left operands as they stand and never pass through shared memory, and a thread finds both halves of
// a pair, and their gradients, in its own registers. A head has two barriers:
//
//   barrier       all warps have written                     all warps have read
//   record_ready  S, dS, dY, V, the scalars; the last sums   the last head's scores
//   scores_ready  the scores                                 S, dS, dY and V; the last head's sums and scalars
#pragma once

#include "mamba3/fragments/gradient_times.cuh"

namespace mamba3::fragments {

template <class T, int R>
class Gradient {
 public:
  __device__ __forceinline__ Gradient(const GradientParams& p, GradientMemory<R>& shared, const Place& at)
      : p_(p), shared_(shared), at_(at) {}

  __device__ __forceinline__ void run() {
    if (uniform(work_.remaining) == 0) return clear_bias_sums();
    start();
    __syncwarp();  // or ptxas takes the loop for divergent
#pragma unroll 1
    for (int step = 0;; ++step) {
      if (step < heads_) make_values();
      __syncthreads();  // record_ready

      HeadClock clock;
      if (keeps_clock()) clock.fetch(p_.in, work_.timelines, work_.at_step(step + 1), at_);
      if (step > 0) StepGradients<R>::write(p_, shared_, step - 1, at_);
      __syncwarp();
      if (step == heads_) break;
      const float phase = is_turned_ ? work_.phases[step][at_.thread / 4] : 0;
      Accumulator dx[2] = {};
      multiply_values(step, dx[kKeySide]);
      Edge edge = multiply_state(step, dx[kQuerySide]);
      const Moment next = keeps_clock() ? clock.finish(at_) : Moment{};
      __syncthreads();  // scores_ready

      write_scalars(next, step + 1);
      fill_record(step + 1);
      Fragments keys[2];
      const Phases<R> phases = make_own_keys(step, phase, keys);
      fill_biases(step + 1);
      multiply_scores(step, keys, dx, edge);
      contract_keys(step, keys, dx, edge);
      add_to_sums(step, phases, dx);
      __syncwarp();
    }
    if (p_.buffers.key_sums) write_key_sums();
  }

 private:
  using C = Columns<R>;
  using HeadClock = Clock<T, C::kTokens>;
  using ScoreMask = Mask<R, RowsAre::kQueries>;

  // The thread's part of what enters the tile by way of the state.
  struct Edge {
    float dot;    // Q . (from_start dY S) + decay S . dS
    float cross;  // cross(Q, from_start dY S) - decay cross(S, dS)
  };

  __device__ __forceinline__ bool keeps_clock() const { return HeadClock::team(at_) == clock_teams(C::kTokens) - 1; }
  __device__ __forceinline__ int angle() const { return angle_of(work_.panel, at_.thread); }
  __device__ __forceinline__ int column(int half) const { return column_of(p_.shape, p_.options, angle(), half); }

  __device__ __forceinline__ void start() const {
    const int group = work_.first_head / (p_.shape.heads / p_.shape.groups);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const KeyCopier<R> copier(side == kQuerySide ? p_.in.q : p_.in.k, p_.shape, p_.options, work_.row, group, at_);
      copier.fill(shared_.raw_keys[side], work_.panel, work_.at_step(0), at_);
    }
    fill_record(0);
    fill_biases(0);
    HeadClock clock;
    if (keeps_clock()) clock.fetch(p_.in, work_.timelines, work_.at_step(0), at_);
    write_scalars(keeps_clock() ? clock.finish(at_) : Moment{}, 0);
  }

  __device__ __forceinline__ void write_scalars(Moment moment, int step) const {
    if (!keeps_clock() || HeadClock::token(at_) >= C::kTokens) return;
    HeadScalars<R>& to = shared_.heads[step % 2];
    to.unit[HeadClock::token(at_)] = take_unit(moment);
    HeadClock::write(moment, to.scalars, at_);
  }

  // Starts a head's copies, and calls into L2 what is loaded without them.
  __device__ __forceinline__ void fill_record(int step) const {
    if (step == heads_) return;
    const Record<R>& record = *work_.records[step];
    shared_.v(at_).fill({p_.in.v, work_.v[step], at_}, work_.at_step(step), at_);
    copy_async<32>(shared_.mimo_v.parts[at_.warp], work_.weights[step]->mimo_v.parts[at_.warp], at_.lane);
    copy_async<kThreads>(shared_.dy, record.dy, at_.thread);
    copy_async<kThreads>(shared_.states, record.states[work_.panel], at_.thread);
    if (work_.has_own_products(p_)) copy_async<kThreads>(shared_.own_products, record.own_products, at_.thread);
    if (HeadClock::team(at_) == 0) HeadClock::prefetch(work_.timelines, work_.at_step(step + 1), at_);
    if (at_.thread == 0) ptx::prefetch(work_.phases[step]);
  }

  __device__ __forceinline__ void fill_biases(int step) const {
    if (step == heads_) return;
    __syncwarp();  // all lanes have read the last ones
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      copy_async<32>(shared_.biases[side].parts[at_.warp],
                     work_.weights[step]->biases[work_.panel][side].parts[at_.warp], at_.lane);
    }
  }

  // V' = v' mimo_v
  __device__ __forceinline__ void make_values() const {
    ptx::wait_for_copies();
    __syncwarp();
    const TokenValues<T, R> v = shared_.v(at_).template read<T>(at_);
    const RowFactors<R> mimo_v = shared_.mimo_v.own(at_);
    __syncwarp();  // V takes the place of v
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      shared_.values.store(block, Fragment::of<T>(block, [&](int i) { return v[i] * mimo_v[i]; }), at_);
    }
  }

  // dk = dS' V', and scores = (dY V') * M. The two products share their right operand.
  __device__ __forceinline__ void multiply_values(int step, Accumulator& dk) const {
    Accumulator products = {};
#pragma unroll
    for (int band = 0; band < kBlocks; ++band) {
      const Fragment dy = shared_.dy.left_over_rows(band, at_.warp, at_);
      const Fragment adjoint = shared_.states[1].left_over_rows(band, at_.warp, at_);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const Fragment values = shared_.values.right_over_rows(band, block, at_);
        multiply<T>(products, block, dy, values);
        multiply<T>(dk, block, adjoint, values);
      }
    }
    HeadScalars<R>& head = shared_.heads[step % 2];
    const int first_row = 16 * at_.warp + at_.g;
    float own[2] = {}, own_scores[2] = {};
    const auto add_to_own = [&](bool is_own, int i, float product, float score) {
      const int h = C::half(i);
      const float qk = shared_.own_products[C::rank(i)][first_row + 8 * h];  // unused in the other panel
      if (is_own) own[h] = fmaf(product, qk, own[h]), own_scores[h] = fmaf(score, qk, own_scores[h]);
    };
    ScoreMask::template store<T>(shared_.scores, products, head.scalars, at_, add_to_own);
    if (at_.c != at_.g / 2) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      head.own[first_row + 8 * h] = own[h];
      head.own_scores[first_row + 8 * h] = own_scores[h];
    }
  }

  // dq = S' dY'. Returns the states' own part of the edge, which is on the diagonal of the warp's block of S' dS.
  __device__ __forceinline__ Edge multiply_state(int step, Accumulator& dq) const {
    float contraction[8] = {};
#pragma unroll
    for (int band = 0; band < kBlocks; ++band) {
      const Fragment state = shared_.states[0].left_over_rows(band, at_.warp, at_);
      multiply<T>(contraction, 0, state, shared_.states[1].right_over_rows(band, at_.warp, at_));
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        multiply<T>(dq, block, state, shared_.dy.right_over_rows(band, block, at_));
      }
    }
    if (at_.c != at_.g / 2) return {};
    const auto diagonal = [&](int half, int adjoint_half) {
      const int i = 4 * adjoint_half + 2 * half;
      return at_.g % 2 ? contraction[i + 1] : contraction[i];
    };
    const float decay = shared_.heads[step % 2].scalars.decay();
    return {decay * (diagonal(0, 0) + diagonal(1, 1)), decay * (diagonal(1, 0) - diagonal(0, 1))};
  }

  __device__ __forceinline__ Phases<R> make_own_keys(int step, float start, Fragments (&keys)[2]) const {
    Phases<R> phases{};
    if (is_turned_) {
      phases = angles_.make_phases(step, start);
      make_keys<T>(keys, shared_.raw_keys, layout_, sorting_, shared_.biases, phases, at_);
    } else {
      make_keys<T>(keys, shared_.raw_keys, layout_, sorting_, shared_.biases, Unturned{}, at_);
    }
    return phases;
  }

  // Leaves X . dX of each token in shared memory, and adds the thread's part of cross(X, dX) to `crosses`.
  __device__ __forceinline__ void contract(Side side, const Fragments& x, const Accumulator& dx,
                                           float (&crosses)[C::kOwn]) const {
    float dots[C::kOwn] = {};
    for_each_pair([&](int low, int high) {
      const float x_low = x[low / 8].get<T>(low), x_high = x[low / 8].get<T>(high);
      const int own = C::own(low);
      dots[own] = fmaf(x_low, dx[low], fmaf(x_high, dx[high], dots[own]));
      crosses[own] = fmaf(x_low, dx[high], fmaf(-x_high, dx[low], crosses[own]));
    });
    write_column_sums(shared_.dots[side][at_.warp], dots, at_);
  }

  // Completes dQ', dK' and the edge. Both sides use the same rounded scores, and all sums the rounded Q and K, so that
  // the terms that should cancel do.
  __device__ __forceinline__ void multiply_scores(int step, const Fragments (&keys)[2], Accumulator (&dx)[2],
                                                  Edge& edge) const {
    const HeadScalars<R>& head = shared_.heads[step % 2];
    const Fragments &q = keys[kQuerySide], &k = keys[kKeySide];
    Accumulator &dq = dx[kQuerySide], &dk = dx[kKeySide];

    // dK' / unit = dS' V' to_end + Q' scores
    scale(dk, TokenFactors<R>(head.scalars.to_end, at_));
#pragma unroll
    for (int band = 0; band < kBlocks; ++band) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (ScoreMask::is_zero(band, block)) continue;
        multiply<T>(dk, block, q[band], shared_.scores.right_over_rows(band, block, at_));
      }
    }

    scale(dq, TokenFactors<R>(head.scalars.from_start, at_));
    Edge parts[2] = {edge};  // two chains of sums, which overlap
    for_each_pair([&](int low, int high) {
      const float x_low = q[low / 8].get<T>(low), x_high = q[low / 8].get<T>(high);
      Edge& part = parts[low % 2];
      part = {fmaf(x_low, dq[low], fmaf(x_high, dq[high], part.dot)),
              fmaf(x_low, dq[high], fmaf(-x_high, dq[low], part.cross))};
    });
    edge = {warp_sum(parts[0].dot + parts[1].dot), parts[0].cross + parts[1].cross};
    if (at_.lane == 0) shared_.entering[at_.warp] = edge.dot;

    // dQ' = S' dY' from_start + (K' unit) scores'
    const TokenFactors<R> unit(head.unit, at_);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Fragment scaled;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int i = 8 * block + 2 * word;
        scaled.words[word] = multiply_pairs<T>(k[block].words[word], pack<T>(unit[i], unit[i + 1]));
      }
#pragma unroll
      for (int band = 0; band < kBlocks; ++band) {
        if (ScoreMask::is_zero(band, block)) continue;
        multiply<T>(dq, band, scaled, shared_.scores.right_over_columns(band, block, at_));
      }
    }
  }

  // Takes what the gradients along time need of dQ' and dK', and gives dK' its unit back.
  __device__ __forceinline__ void contract_keys(int step, const Fragments (&keys)[2], Accumulator (&dx)[2],
                                                const Edge& edge) const {
    float crosses[C::kOwn] = {}, of_keys[C::kOwn] = {};
    contract(kQuerySide, keys[kQuerySide], dx[kQuerySide], crosses);
    contract(kKeySide, keys[kKeySide], dx[kKeySide], of_keys);
    const TokenFactors<R> unit(shared_.heads[step % 2].unit, at_);
    scale(dx[kKeySide], unit);
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) crosses[i] = fmaf(of_keys[i], unit.own[i], crosses[i]);
    if (is_turned_) angles_.add(step, edge.cross, crosses);
  }

  static __device__ __forceinline__ void scale(Accumulator& x, const TokenFactors<R>& factors) {
#pragma unroll
    for (int i = 0; i < 32; ++i) x[i] *= factors[i];
  }

  // The returned state holds the last token's K. The binding has made its gradient compact and float32. The edges
  // kernel has taken its part of the crosses.
  __device__ __forceinline__ void add_final_key(int step, Accumulator& dk) const {
    RowFactors<R> given;
#pragma unroll
    for (int i = 0; i < 2 * R; ++i) {
      given.by_rank[i / 2][i % 2] =
          p_.dfinal.k.at<float>(work_.sequence, i / 2, work_.first_head + step)[column(i % 2)];
    }
    const int last = work_.remaining - 1 - 2 * at_.c;
#pragma unroll
    for (int i = 0; i < 32; ++i) dk[i] += token_of(C::own(i), 0) == last ? given[i] : 0.f;
  }

  // Turns dQ' and dK' back. They add up over the heads to dq and dk, and over the tokens to the biases' gradients.
  __device__ __forceinline__ void add_to_sums(int step, const Phases<R>& phases, Accumulator (&dx)[2]) {
    if (p_.dfinal.k && work_.slice == 0 && work_.remaining <= C::kTokens) [[unlikely]] {
      add_final_key(step, dx[kKeySide]);
    }
    if (is_turned_) {
      for_each_pair([&](int low, int high) {
        const float2 back = {phases[low].x, -phases[low].y};
        rotate(dx[kQuerySide][low], dx[kQuerySide][high], back);
        rotate(dx[kKeySide][low], dx[kKeySide][high], back);
      });
    }
    float dbias[4 * R];  // by side, rank and half
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const float x = dx[i / 32][i % 32];
      float& sum = dbias[2 * (i / 32 * R + C::rank(i % 32)) + C::half(i)];
      sum = C::own(i % 32) == 0 ? x : sum + x;
      sums_[i / 32][i % 32] += x;
    }
    if (!p_.buffers.bias_sums) return;
    reduce_scatter<4 * R, 2, 1>(dbias, at_.lane);
    write_bias_sums(step, dbias);
  }

  // Of the 4 R sums that four lanes share, each has R.
  __device__ __forceinline__ void write_bias_sums(int step, const float* sums) const {
    float* to = work_.bias_sums[step];
#pragma unroll
    for (int i = 0; i < R; ++i) {
      const uint32_t own = R * at_.c + i;
      to[own / 2 * p_.shape.d_state + column(own % 2)] = sums[i];
    }
  }

  // For a tile's number that no sequence uses.
  __device__ __forceinline__ void clear_bias_sums() const {
    const float zeros[R] = {};
#pragma unroll 1
    for (int step = 0; p_.buffers.bias_sums && step < heads_; ++step) write_bias_sums(step, zeros);
  }

  __device__ __forceinline__ void write_key_sums() const {
    const Shape& shape = p_.shape;
    const int64_t part = work_.part / p_.schedule.layers * slices(shape) + work_.slice;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int64_t first = ((2 * part + side) * shape.batch + work_.row) * shape.seqlen + work_.token + 2 * at_.c;
      float* to = p_.buffers.key_sums + first * R * shape.d_state;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int row = token_of(C::own(i), 0) * R + C::rank(i);
        ptx::store_global_if(token_of(C::own(i), at_.c) < work_.remaining,
                             to + (row * shape.d_state + column(C::half(i))), sums_[side][i]);
      }
    }
  }

  const GradientParams& p_;
  GradientMemory<R>& shared_;
  const Place& at_;
  const GradientWork<R>& work_ = shared_.work;
  const int heads_ = uniform(work_.heads);
  const bool is_turned_ = uniform(work_.is_turned(p_));
  const KeyLayout layout_{p_.options, at_};
  const Fragment sorting_ = sorting_matrix<T>(p_.options, at_);
  const PhaseGradients<T, R> angles_{p_, shared_, at_};
  Accumulator sums_[2] = {};  // dq' and dk'
};

template <class T, int R>
__global__ void __launch_bounds__(kThreads, kMostResidentBlocks)
    gradient_kernel(const __grid_constant__ GradientParams p) {
  static_assert(sizeof(GradientMemory<R>) <= kMostSharedBytes);
  auto& shared = shared_memory<GradientMemory<R>>();
  if (threadIdx.x == 0) shared.work.find(p);
  __syncthreads();
  const Place at;
  Gradient<T, R>(p, shared, at).run();
}

template <DType kDType>
Kernel gradient_kernel_of_rank(int rank) {
  return with_rank(rank, [&]<int R>() {
    return Kernel{reinterpret_cast<const void*>(gradient_kernel<TypeOf<kDType>, R>), sizeof(GradientMemory<R>)};
  });
}

}  // namespace mamba3::fragments
