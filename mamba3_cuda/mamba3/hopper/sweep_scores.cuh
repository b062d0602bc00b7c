// The role of a sweep that makes the masked scores. Its four warps start each product together, so a job for one of
// them holds up all, unless that one has less to mask.
#pragma once

#include "mamba3/hopper/mask.cuh"
#include "mamba3/hopper/sweep_jobs.cuh"

namespace mamba3::hopper {

// A thread's share of what the replay records about a tile for the gradient kernel.
template <class S>
struct RecordShare {
  static constexpr int kScalarVectors = sizeof(Scalars<S::kTokens>) / sizeof(uint4);
  static_assert(kScalarVectors <= kGroupThreads);

  OwnProducts<S::R> own_products;  // in the lanes with c = g / 2
  uint4 scalars;                   // in the first threads

  __device__ __forceinline__ void take(const Scalars<S::kTokens>& from, const Place& at) {
    if (at.thread < kScalarVectors) scalars = reinterpret_cast<const uint4*>(&from)[at.thread];
  }

  // Comes after the step's fences, which would wait for these stores.
  __device__ __forceinline__ void record(TileRecord<S::R>& to, const Place& at) const {
    if (at.c == at.g / 2) to.own_products[at.thread / 4] = own_products;
    if (at.thread < kScalarVectors) reinterpret_cast<uint4*>(&to.scalars)[at.thread] = scalars;
  }
};

// scores = (Q K') * M. `meanwhile` is called while the product is under way.
template <class S, class Meanwhile>
__device__ __forceinline__ void make_scores(uint32_t step, RecordShare<S>& share, typename S::Shared& shared,
                                            uint32_t fragment, const Place& at, Meanwhile meanwhile) {
  using T = typename S::T;
  const auto& tiles = shared.keys[step % S::kKeyStages];
  const auto &q = S::kBackwards ? tiles.writers : tiles.readers, &k = S::kBackwards ? tiles.readers : tiles.writers;
  float products[32];
  shared.keys_ready.wait(step);
  wgmma::fence();
#pragma unroll
  for (int i = 0; i < S::N / 16; ++i) wgmma::multiply<T>(products, q.over_columns(i), k.over_columns(i), i > 0);
  wgmma::commit();
  meanwhile();
  const Mask<S::kTokens> mask(shared.scalars[step % S::kKeyStages], at);
  shared.tile_done.template wait_before<2>(step);
  wgmma::wait<0>();
  wgmma::pin(products);
  mask.for_each_block(
      [&](int first, uint32_t index, const MaskBlock& block, const auto& values) {
        store_masked<T>(shared.scores[step % 2], fragment, first + index, block, values);
        if (!S::kRecordsTokens || !block.is_diagonal) return;
        mask.for_each_own(first, values,
                          [&](int rank, int half, float own) { share.own_products.of[rank][half] = own; });
      },
      products);
  if (S::kRecordsTokens) share.take(shared.scalars[step % S::kKeyStages], at);
  ptx::fence_async_shared();
  // This spares the state role a barrier. After their own loads, the scores would wait too long.
  if (!S::kScoresArePorter && at.warp == kGroupWarps - 1) shared.values_loaded.wait(step);
  shared.scores_ready[step].arrive_warp();
}

// A summary has no scores, and its clock would set the pace. So these warps take all the jobs that they can.
template <class S>
__device__ __forceinline__ void feed_summary(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared,
                                             const Place& at) {
  const Course course = S::course_at(shared, 0);
  const auto tile_at = [&](uint32_t step) { return S::stretch_of(course, bundle.strand.head, step); };
  Porter<S> porter(p, bundle, shared, at);
  if (at.warp == 0) {
    for (uint32_t step = 0; step < bundle.steps; ++step) {
      shared.tile_done.template wait_before<S::kValueStages>(step);
      porter.load(step);
      __syncwarp();
      if (step + kPrefetchAhead < bundle.steps) porter.prefetch(course, step + kPrefetchAhead);
      __syncwarp();
    }
  } else if (at.warp == 1) {
    for (uint32_t step = 0; step < bundle.steps; ++step)
      load_keys<S, /*kWithReaders=*/false>(p, tile_at(step), bundle.strand.group, step, shared);
  } else {
    ScalarClock<typename S::T, S::kTokens> scalars(p.in, at);
    const Timelines lines(p.in, tile_at(0), 0);
    for (uint32_t step = at.warp % 2; step < bundle.steps; step += 2) {
      scalars.fetch(lines, tile_at(step));
      if (const Stretch later = tile_at(step + 2 * kPrefetchAhead); later.remaining >= S::kTokens)
        scalars.prefetch(lines, later);
      write_scalars<S>(scalars, step, shared);
    }
  }
}

template <class S>
__device__ __forceinline__ void scores_role(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared) {
  const Place at;
  Porter<S> porter(p, bundle, shared, at);
  const uint32_t fragment = Tile<kRows>::fragment(at);
  for (auto& scores : shared.scores) clear(scores, fragment);
  ptx::follow_earlier_grids();
  if (bundle.strand.summary) return feed_summary<S>(p, bundle, shared, at);
  const bool is_porter = S::kScoresArePorter && at.warp == 0;
  CourseFinder<S> recorded, prefetched;
  for (uint32_t step = 0; step < bundle.steps; ++step) {
    RecordShare<S> share;
    make_scores<S>(step, share, shared, fragment, at, [&] {
      static_assert(S::kValueStages == 3, "the step before has stored what was in the way");
      if (is_porter) porter.drain(), porter.load(step);
      // Only while records keep DRAM busy does this pay.
      if (const uint32_t later = step + kPrefetchAhead;
          S::kScoresArePorter && S::kPass != Pass::kForward && at.warp == 1 && later < bundle.steps) {
        porter.prefetch(prefetched.at(later, shared), later);
      }
      __syncwarp();
    });
    if (is_porter && step >= 2) porter.store(step - 2);
    __syncwarp();
    if (S::kRecordsTokens && p.records.with_states) {
      share.record(S::record_of(p, bundle.strand, recorded.at(step, shared), step), at);
    }
  }
  if (is_porter) {
#pragma unroll 1
    for (uint32_t step = max(bundle.steps, 2) - 2; step < bundle.steps; ++step) {
      shared.tile_done.wait(step);
      porter.store(step);
      __syncwarp();
    }
    porter.drain();
  }
}

}  // namespace mamba3::hopper
