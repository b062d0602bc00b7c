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
  HeadCursor<const Record<R>> records;
  HeadCursor<const Weights<R>> weights;
  HeadCursor<char> v;

  __device__ __forceinline__ void find(const GradientParams& p) {
    // The blocks of the first panel start first, because they have the angles and take longer.
    const uint32_t per_panel = gridDim.x / p.sizes.panels;
    const TileWork own =
        find_tile(p, Columns<R>::kTokens, blockIdx.x % per_panel * p.sizes.panels + blockIdx.x / per_panel);
    locate(p, own, 1, own.tile);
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
  TileRates<R> rates;

  // Of the head.
  Tile dy, states[2];
  Tile values;  // V'; each warp's band first holds its channels of v
  Tile scores;
  float own_products[R][kRows];
  RowTable<R> biases[2], mimo_v;
  HeadScalars<R> heads[2];  // this one's, and the last or the next one's
  WarpSums<R> sums[1];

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
  static constexpr bool kHasSweepsKeys = true;

  const Tile& tile;
  const Place& at;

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

  __device__ __forceinline__ void finish(Accumulator&, Fragments& keys) const { pin(keys); }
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

      HeadClock<T, R> clock;
      if (clock.is_kept_at(at_)) clock.fetch(p_.in, work_.timelines, work_.at_step(step + 1), at_);
      if (step > 0) write_step_gradients(p_, work_, step - 1, shared_.heads[(step - 1) % 2], shared_.sums, at_);
      __syncwarp();
      if (step == heads_) break;
      const Head<R> head{work_, step, shared_.heads[step % 2], shared_.sums[0]};
      const float phase = is_turned_ ? work_.phases[step][at_.thread / 4] : 0;
      Accumulator dx[2] = {};
      multiply_values(step, dx[kKeySide]);
      const Edge edge = multiply_state(head, dx[kQuerySide]);
      const Moment next = clock.is_kept_at(at_) ? clock.finish(at_) : Moment{};
      __syncthreads();  // scores_ready

      if (clock.is_kept_at(at_)) clock.write(next, work_.remaining, shared_.heads[(step + 1) % 2], at_);
      fill_record(step + 1);
      Fragments keys[2];
      const Phases<R> phases = panel_.make_phases(head, phase);
      panel_.make_own_keys(keys, shared_.raw_keys, sorting_, shared_.biases, phases);
      fill_biases(step + 1);
      panel_.add_head(head, WarpScores<T, R>{shared_.scores, at_}, keys, phases, dx, edge, /*adds=*/false);
      __syncwarp();
    }
    panel_.close(work_);
  }

 private:
  __device__ __forceinline__ void start() const {
    fill_keys<R>(shared_.raw_keys, p_, work_, work_.panel, at_);
    fill_record(0);
    fill_biases(0);
    HeadClock<T, R> clock;
    if (!clock.is_kept_at(at_)) return;
    clock.fetch(p_.in, work_.timelines, work_.at_step(0), at_);
    clock.write(clock.finish(at_), work_.remaining, shared_.heads[0], at_);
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
    if (HeadClock<T, R>::team(at_) == 0) HeadClock<T, R>::prefetch(work_.timelines, work_.at_step(step + 1), at_);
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
    write_scores<T>(shared_.scores, products, shared_.own_products, true, shared_.heads[step % 2], at_);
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
  const Fragment sorting_ = sorting_matrix<T>(p_.options, at_);
  PanelGradient<T, R> panel_{p_, static_cast<int>(uniform(work_.panel)), is_turned_, shared_.rates, at_};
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
