// The gradient kernel with mma.sync. A block is the four warps of gradient_panel.cuh, which also load the records and
// make the scalars and the scores. A head has two barriers:
//
//   barrier       all warps have written                     all warps have read
//   record_ready  S, dS, dY, V, the scalars; the last sums   the last head's scores
//   scores_ready  the scores                                 S, dS, dY and V; the last head's sums and scalars
#pragma once

#include "mamba3/fragments/channels.cuh"
#include "mamba3/fragments/gradient_panel.cuh"
#include "mamba3/fragments/kernels.h"
#include "mamba3/fragments/record.cuh"

namespace mamba3::fragments {

// A layer is one panel of one slice.
template <int R>
struct PanelWork : GradientWork {
  Timelines timelines;
  HeadCursor<const Record<R>> records;
  HeadCursor<const Weights<R>> weights;
  HeadCursor<char> v;

  __device__ __forceinline__ void find(const GradientParams& p) {
    // The blocks of the first panel start first, because they have the angles and take longer.
    const uint32_t per_panel = gridDim.x / p.sizes.panels;
    const TileWork own =
        find_tile(p, Columns<R>::kTokens, blockIdx.x % per_panel * p.sizes.panels + blockIdx.x / per_panel);
    locate(p, own, 1, own.tile);
    timelines = Timelines::of(p.in, row);
    const uint64_t strands = slices(p.shape);
    records = {&Record<R>::of(p.buffers.records, p.sizes, own.record(p, 0, slice)), strands * p.sizes.record_bytes};
    weights = {&Weights<R>::of(p.buffers.staging.arranged, p.shape, first_head, slice), strands * sizeof(Weights<R>)};
    v = {start_of_strand(p.in.v, row, first_head, slice), p.in.v.stride[3] * sizeof(uint16_t)};
  }
};

template <int R>
struct GradientMemory {
  // Of the tile.
  KeyTile raw_keys[2];  // by Side
  OwnRows<R> rates, drates;

  // Of the head.
  Tile dy, states[2];
  Tile values;  // V'; each warp's band first holds its channels of v
  Tile scores;
  float own_products[R][kRows];
  RowTable<R> biases[2], mimo_v;
  HeadScalars<R> heads[2];  // this one's, and the last or the next one's
  PanelSums<R> sums[1];
  PhaseSums<R> dsteps;

  PanelWork<R> work;

  __device__ __forceinline__ TokenBand<R>& v(const Place& at) {
    static_assert(sizeof(TokenBand<R>) <= sizeof(Tile::Band));
    return *reinterpret_cast<TokenBand<R>*>(&values.bands[at.warp]);
  }
};

// The products that PanelGradient asks for. They skip the blocks in which the mask is zero.
template <class T, int R>
struct WarpScores {
  using ScoreMask = Mask<R, RowsAre::kQueries>;
  static constexpr bool kHasSweepsKeys = true, kAddsToBiasSums = false;

  const Tile& tile;
  const Place& at;

  __device__ __forceinline__ void start_state(Accumulator&) const {}

  __device__ __forceinline__ void start_keys(Accumulator& dk, const Fragments& q) const {
#pragma unroll
    for (int i = 0; i < kBlocks * kBlocks; ++i) {
      const int band = i / kBlocks, block = i % kBlocks;
      if (!ScoreMask::is_zero(band, block)) multiply<T>(dk, block, q[band], tile.right_over_rows(band, block, at));
    }
  }

  __device__ __forceinline__ void start_queries(Accumulator& dq, const Fragments& k) const {
#pragma unroll
    for (int i = 0; i < kBlocks * kBlocks; ++i) {
      const int block = i / kBlocks, band = i % kBlocks;
      if (!ScoreMask::is_zero(band, block)) multiply<T>(dq, band, k[block], tile.right_over_columns(band, block, at));
    }
  }

  template <int>
  __device__ __forceinline__ void finish(Accumulator&) const {}
};

template <class T, int R>
class Gradient {
 public:
  __device__ __forceinline__ Gradient(const GradientParams& p, GradientMemory<R>& shared, const Place& at)
      : p_(p), shared_(shared), at_(at) {}

  __device__ __forceinline__ void run() {
    if (uniform(work_.remaining) == 0) return;  // the closing kernel adds up only the tiles that are used
    start();
    __syncwarp();  // or ptxas takes the loop for divergent
#pragma unroll 1
    for (int step = 0;; ++step) {
      if (step < heads_) make_values();
      __syncthreads();  // record_ready

      HeadClock clock;
      if (keeps_clock()) clock.fetch(p_.in, work_.timelines, work_.at_step(step + 1), at_);
      if (step > 0) write_step_gradients(p_, head_at(step - 1), shared_.sums, shared_.dsteps, at_);
      __syncwarp();
      if (step == heads_) break;
      const Head<R> head = head_at(step);
      const float phase = is_turned_ ? work_.phases[step][at_.thread / 4] : 0;
      Accumulator dx[2] = {};
      multiply_values(step, dx[kKeySide]);
      const Edge edge = multiply_state(head, dx[kQuerySide]);
      const Moment next = keeps_clock() ? clock.finish(at_) : Moment{};
      __syncthreads();  // scores_ready

      if (keeps_clock()) write_scalars(next, step + 1);
      fill_record(step + 1);
      Fragments keys[2];
      const Phases<R> phases = make_own_keys(head, phase, keys);
      fill_biases(step + 1);
      float crosses[C::kOwn];
      const WarpScores<T, R> scores{shared_.scores, at_};
      const float turning =
          panel_.add_head(head, scores, keys, [&] { return phases; }, dx, edge, shared_.sums[0], crosses);
      if (is_turned_) angles_.add(head, turning, crosses, shared_.rates, shared_.drates, shared_.dsteps);
      __syncwarp();
    }
    panel_.close(work_);
  }

 private:
  using C = Columns<R>;
  using HeadClock = Clock<T, C::kTokens>;

  // The first warps have the gradients of the scalars to write.
  __device__ __forceinline__ bool keeps_clock() const { return HeadClock::team(at_) == clock_teams(C::kTokens) - 1; }

  __device__ __forceinline__ Head<R> head_at(int step) const { return {work_, step, shared_.heads[step % 2]}; }

  __device__ __forceinline__ void start() const {
    fill_keys<R>(shared_.raw_keys, p_, work_, work_.panel, at_);
    fill_record(0);
    fill_biases(0);
    shared_.drates.clear(at_);
    if (!keeps_clock()) return;
    HeadClock clock;
    clock.fetch(p_.in, work_.timelines, work_.at_step(0), at_);
    write_scalars(clock.finish(at_), 0);
  }

  __device__ __forceinline__ void write_scalars(Moment moment, int step) const {
    HeadScalars<R>& to = shared_.heads[step % 2];
    take_unit<T>(moment.w, moment.gamma, HeadClock::token(at_), work_.remaining, to);
    HeadClock::write(moment, to.scalars, at_);
  }

  __device__ __forceinline__ Phases<R> make_own_keys(const Head<R>& head, float start, Fragments (&keys)[2]) const {
    Phases<R> phases{};
    if (is_turned_) {
      phases = angles_.make_phases(head, start, shared_.rates);
      make_keys<T>(keys, shared_.raw_keys, layout_, sorting_, shared_.biases, phases, at_);
    } else {
      make_keys<T>(keys, shared_.raw_keys, layout_, sorting_, shared_.biases, Unturned{}, at_);
    }
    return phases;
  }

  // Starts a head's copies, and calls into L2 what is loaded without them.
  __device__ __forceinline__ void fill_record(int step) const {
    if (step == heads_) return;
    const Record<R>& record = *work_.records[step];
    shared_.v(at_).fill({p_.in.v, work_.v[step], at_, p_.shape.headdim - kChannels * work_.slice}, work_.at_step(step),
                        at_);
    copy_async<32>(shared_.mimo_v.parts[at_.warp], work_.weights[step]->mimo_v.parts[at_.warp], at_.lane);
    copy_async<kThreads>(shared_.dy, record.dy, at_.thread);
    copy_async<kThreads>(shared_.states, record.states[work_.panel], at_.thread);
    if (work_.has_own_products) copy_async<kThreads>(shared_.own_products, record.own_products, at_.thread);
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
    // gamma own is taken as the scores rounded it, so that it cancels its part of K . dK in float32.
    HeadScalars<R>& head = shared_.heads[step % 2];
    const int first_row = 16 * at_.warp + at_.g;
    float own[2] = {}, own_scores[2] = {};
    const auto add_to_own = [&](bool is_own, int i, float product, float score) {
      const int h = C::half(i);
      const float qk = shared_.own_products[C::rank(i)][first_row + 8 * h];  // unused in the other panel
      if (is_own) own[h] = fmaf(product, qk, own[h]), own_scores[h] = fmaf(score, qk, own_scores[h]);
    };
    Mask<R, RowsAre::kQueries>::template store<T>(shared_.scores, products, head.scalars, at_, add_to_own);
    if (at_.c != at_.g / 2) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      head.own[first_row + 8 * h] = own[h];
      head.own_scores[first_row + 8 * h] = own_scores[h];
    }
  }

  // dq = S' dY', and the warp's block of S' dS
  __device__ __forceinline__ Edge multiply_state(const Head<R>& head, Accumulator& dq) const {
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
    return Edge::of_states(contraction, head.times.scalars.decay(), at_);
  }

  const GradientParams& p_;
  GradientMemory<R>& shared_;
  const Place& at_;
  const PanelWork<R>& work_ = shared_.work;
  const int heads_ = uniform(work_.heads);
  const bool is_turned_ = uniform(work_.is_turned);
  const KeyLayout layout_{p_.options, at_};
  const PhaseGradients<T, R> angles_{p_, at_};
  const Fragment sorting_ = sorting_matrix<T>(p_.options, at_);
  PanelGradient<T, R> panel_{p_, static_cast<int>(uniform(work_.panel)), is_turned_, at_};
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
