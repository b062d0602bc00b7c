// A sweep's way from q and k in global memory to Q' and K' in shared memory, and the phases that it carries along.
#pragma once

#include "mamba3/fragments/record.cuh"
#include "mamba3/fragments/sweep_layout.cuh"

namespace mamba3::fragments {

template <class T, int R, Pass kPass>
class SweepKeys {
  using C = Columns<R>;
  static constexpr int kTokens = C::kTokens;
  static constexpr bool kBackwards = kPass == Pass::kAdjoint;
  using Tiles = Course<R, kBackwards>;

 public:
  __device__ __forceinline__ SweepKeys(const SweepParams& p, SweepMemory<R>& shared, const Tiles& course,
                                       const Place& at)
      : p_(p), shared_(shared), at_(at) {
    const auto first_of = [&](const Rows& rows) {
      return KeyCopier<R>::first_of(rows, p.shape, p.options, course.row, course.group, at);
    };
    shared.first_keys[at.thread] = {first_of(p.in.q), first_of(p.in.k)};
    const Fragment sorting = sorting_matrix<T>(p.options, at);
    if (at.warp == 0) shared.sorting[at.lane] = sorting;
  }

  __device__ __forceinline__ const KeyLayout& layout() const { return layout_; }

  // Starts the copies, as one group. The last tile's keys stay, because the final state has the last of them.
  __device__ __forceinline__ void fill(const Tiles& course, int ahead) {
#pragma unroll
    for (float& rate : rates_) rate = 0;  // so that the old ones need not be kept
    if (course.has(ahead)) {
      if (p_.shape.angles > 0) fetch_phases(course, ahead, 0);
      const auto [first_q, first_k] = shared_.first_keys[at_.thread];
      const KeyCopier<R> q(p_.in.q, p_.shape, p_.options, first_q, at_), k(p_.in.k, p_.shape, p_.options, first_k, at_);
#pragma unroll
      for (int panel = 0; panel < kMostPanels; ++panel) {
        if (!p_.sizes.has_panel(panel)) break;
        q.fill(shared_.keys[panel][kQuerySide], panel, course.tile(ahead), at_);
        k.fill(shared_.keys[panel][kKeySide], panel, course.tile(ahead), at_);
      }
    }
    ptx::commit_copies();
  }

  // The heads of a group take turns at calling their keys into L2.
  __device__ __forceinline__ void prefetch(const Tiles& course) const {
    if ((course.head + course.step) & p_.prefetch_mask) return;
    const Stretch later = course.tile(kLookahead);
    const uint32_t thread = renewed(at_).thread;
    const int row = thread / 2, column = thread % 2 * kColumns;
    if (row % kTokens >= later.remaining || column >= p_.shape.d_state) return;
    if (!has_rank<R>(p_.shape, row / kTokens)) return;
    const uint32_t group = course.group;
    ptx::prefetch(p_.in.q.at<T>(course.row, later.token + row % kTokens, row / kTokens, group) + column);
    ptx::prefetch(p_.in.k.at<T>(course.row, later.token + row % kTokens, row / kTokens, group) + column);
  }

  // The first panel's phases are made while the copies land.
  __device__ __forceinline__ void make(const Tiles& course, const Scalars<kTokens>& scalars) {
    if (kPass != Pass::kForward) layout_.renew();
#pragma unroll 1
    for (int panel = 0; panel < p_.sizes.panels; ++panel) {
      const auto wait_for_keys = [&] {
        if (panel > 0) return;
        ptx::wait_for_copy_groups<1>();
        __syncthreads();  // keys_landed
      };
      Fragments keys[2];
      if (panel < p_.sizes.turned_panels) {
        const Phases<R> phases = make_phases(course, scalars, panel);
        wait_for_keys();
        make_keys<T>(keys, shared_.keys[panel], layout_, shared_.sorting[at_.lane], shared_.weights.biases[panel],
                     phases, at_);
        store_keys(panel, keys);
      } else {
        wait_for_keys();
        make_keys<T>(keys, shared_.keys[panel], layout_, shared_.sorting[at_.lane], shared_.weights.biases[panel],
                     Unturned{}, at_);
        store_keys(panel, keys);
      }
    }
  }

 private:
  // Starts the loads of what a panel's phases need.
  __device__ __forceinline__ void fetch_phases(const Tiles& course, int ahead, int panel) {
    if (kBackwards)
      recorded_phase_ = recorded_phase(p_.records, course.record_number(ahead), angle_of(panel, at_.thread));
    if (!p_.arranged.rates) return;
    const float2* from = arranged_rates(p_.arranged, p_.sizes.turned_panels, course.tile_number(ahead), panel, kTokens);
#pragma unroll
    for (int i = 0; i < C::kOwn; i += 2) {
      const float2 pair = (from + at_.thread)[i / 2 * kThreads];
      rates_[i] = pair.x, rates_[i + 1] = pair.y;
    }
  }

  __device__ __forceinline__ Phases<R> make_phases(const Tiles& course, const Scalars<kTokens>& scalars, int panel) {
    const int angle = angle_of(panel, at_.thread);
    if (panel > 0) fetch_phases(course, 0, panel);
    if (!p_.arranged.rates) [[unlikely]] {
      read_rates<T>(rates_, p_.shape, p_.in, p_.options, course.tile(0), angle, at_.c);
    }
    const float start = kBackwards ? recorded_phase_ : shared_.phases[angle];
    Phases<R> phases;
    const float end = phases.advance(start, rates_, scalars.dt, at_);
    if (!kBackwards) {
      __syncwarp();  // the other lanes of this angle have read it
      if (at_.c == 0) shared_.phases[angle] = end;
    }
    if (kPass == Pass::kReplay && !course.is_summary && at_.c == 0) {
      recorded_phase(p_.records, course.record_number(0), angle) = start;
    }
    return phases;
  }

  __device__ __forceinline__ void store_keys(int panel, const Fragments (&keys)[2]) const {
    __syncwarp();  // all lanes have read the band
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      layout().store(shared_.keys[panel][i / kBlocks], i % kBlocks, keys[i / kBlocks][i % kBlocks]);
    }
  }

  const SweepParams& p_;
  SweepMemory<R>& shared_;
  const Place& at_;
  KeyLayout layout_{p_.options, at_};
  // On their way from memory, for the first panel of the next tile.
  float rates_[C::kOwn], recorded_phase_ = 0;
};

}  // namespace mamba3::fragments
