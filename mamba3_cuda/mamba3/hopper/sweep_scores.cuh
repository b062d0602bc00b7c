// The role of a sweep that makes the masked scores. It has the most time to spare, so its first warp also moves the
// state role's tiles in and out, and its second prefetches them.
#pragma once

#include "mamba3/hopper/mask.cuh"
#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

template <class S>
class Porter {
 public:
  __device__ __forceinline__ Porter(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared,
                                    const Place& at)
      : p_(p), bundle_(bundle), shared_(shared), at_(at), own_end_step_(shared.courses[at.lane].end_step) {}

  __device__ __forceinline__ void load(uint32_t step) {
    if (step >= bundle_.steps) return;
    const Course& course = follow(incoming_, step);
    if (!ptx::elect()) return;
    ptx::Barrier& loaded = shared_.values_loaded[step];
    loaded.arrive_expecting(bytes_);
    for_each_input(
        course, step,
        [&](uint32_t to, const CUtensorMap& map, auto... place) { ptx::load_box(to, map, loaded, place...); },
        [&](uint32_t to, const auto& from) { ptx::load_bytes(to, &from, sizeof(from), loaded); });
  }

  // Calls a tile's inputs into L2.
  __device__ __forceinline__ void prefetch(uint32_t step) {
    if (step >= bundle_.steps) return;
    const Course& course = follow(incoming_, step);
    if (!ptx::elect()) return;
    for_each_input(
        course, step, [&](uint32_t, const CUtensorMap& map, auto... place) { ptx::prefetch_box(map, place...); },
        [&](uint32_t, const auto& from) { ptx::prefetch_bytes(&from, sizeof(from)); });
  }

  // Returns once the buffer has been read.
  __device__ __forceinline__ void store(uint32_t step) {
    const Strand& strand = bundle_.strand;
    const Stretch s = S::stretch_of(follow(outgoing_, step), strand.head, step);
    ptx::fence_async_shared();
    if (strand.summary || !p_.out) return;
    const auto& tile = S::out_of(shared_.values[step % S::kValueStages]);
    // TMA stops at the end of the row.
    if (s.remaining >= S::kTokens || s.token + s.remaining == p_.shape.seqlen) [[likely]] {
      if (ptx::elect()) {
        ptx::store_box(p_.out_map, tile.address(), kChannels * strand.slice, s.token, 0, s.head, s.row);
        ptx::drain_stores();
      }
      return;
    }
    // A whole box would run into the next sequence.
    const int ranks = S::kPass == Pass::kForward && p_.options.keep_ranks ? p_.shape.rank : 1;
    const int column = at_.lane % 8 * 8, channel = kChannels * strand.slice + column;
#pragma unroll 1
    for (int r = 0; r < ranks; ++r) {
      auto* to = p_.out.template at<typename S::T>(s.row, s.token + at_.lane / 8, r, s.head) + channel;
#pragma unroll 1
      for (int first = 0; first < s.remaining; first += 4, to += 4 * p_.out.stride[1]) {
        const int token = first + at_.lane / 8;
        const uint4 chunk = *reinterpret_cast<const uint4*>(tile.bytes + tile.offset(r * S::kTokens + token, column));
        if (token < s.remaining && channel < p_.shape.headdim) *reinterpret_cast<uint4*>(to) = chunk;
      }
    }
  }

  // Moves `course` on to that of `step`. Whole warps call this. A trip to shared memory in every step would make the
  // scores the slowest role, and the sweep a sixth slower on an H100.
  __device__ __forceinline__ const Course& follow(Course& course, uint32_t step) const {
    if (step >= course.end_step) [[unlikely]] {
      course = S::course_at(shared_, __popc(__ballot_sync(kAllLanes, own_end_step_ <= step)));
    }
    return course;
  }

 private:
  __device__ __forceinline__ bool is_summary() const { return bundle_.strand.summary; }
  __device__ __forceinline__ bool takes_v() const { return !S::kBackwards || (p_.sums.mimo_v && !is_summary()); }
  __device__ __forceinline__ bool takes_z() const { return !S::kBackwards && p_.in.z && !is_summary(); }
  __device__ __forceinline__ bool takes_dy() const { return S::kPass == Pass::kReplay && !is_summary(); }

  __device__ __forceinline__ int count_bytes() const {
    const int tiles = takes_v() + takes_z() + (takes_dy() && p_.options.keep_ranks ? S::R : takes_dy());
    return tiles * sizeof(Tile<S::kTokens>) + S::kBackwards * sizeof(BlockTile<kRows>);
  }

  template <class VisitBox, class VisitRecord>
  __device__ __forceinline__ void for_each_input(const Course& course, uint32_t step, VisitBox visit_box,
                                                 VisitRecord visit_record) const {
    const auto& values = shared_.values[step % S::kValueStages];
    const Stretch s = S::stretch_of(course, bundle_.strand.head, step);
    const auto visit = [&](const auto& tile, const CUtensorMap& map) {
      visit_box(tile.address(), map, kChannels * bundle_.strand.slice, s.token, 0, s.head, s.row);
    };
    if constexpr (S::kBackwards) {
      visit_record(values.dy.address(), S::record_of(p_, course, step).dy);
      if (takes_v()) visit(values.v_then_out, p_.v_map);
    } else {
      visit(values.v, p_.v_map);
      if (takes_z()) visit(values.z_then_out, p_.z_map);
      if constexpr (S::kPass == Pass::kReplay) {
        if (takes_dy()) visit(values.dy, p_.dy_map);
      }
    }
  }

  const SweepParams& p_;
  const Bundle& bundle_;
  typename S::Shared& shared_;
  const Place& at_;
  const uint32_t own_end_step_;  // of the member that has this lane's number
  const int bytes_ = count_bytes();
  Course incoming_{}, outgoing_{};
};

// A thread's share of what the replay records about a tile for the gradient kernel.
template <class S>
struct RecordShare {
  static constexpr int kScalarVectors = sizeof(Scalars<S::kTokens>) / sizeof(uint4);
  static_assert(kScalarVectors <= kGroupThreads);

  OwnProducts<S::R> own_products;  // in the lanes with c = g / 2
  uint4 scalars;                   // in the last threads, because the first are the porter

  static __device__ __forceinline__ uint32_t vector(const Place& at) { return kGroupThreads - 1 - at.thread; }

  __device__ __forceinline__ void take(const Scalars<S::kTokens>& from, const Place& at) {
    if (vector(at) < kScalarVectors) scalars = reinterpret_cast<const uint4*>(&from)[vector(at)];
  }

  // Comes after the step's fences, which would wait for these stores.
  __device__ __forceinline__ void record(TileRecord<S::R>& to, const Place& at) const {
    if (at.c == at.g / 2) to.own_products[at.thread / 4] = own_products;
    if (vector(at) < kScalarVectors) reinterpret_cast<uint4*>(&to.scalars)[vector(at)] = scalars;
  }
};

// scores = (Q K') * M
template <class S>
__device__ __forceinline__ void make_scores(uint32_t step, RecordShare<S>& share, typename S::Shared& shared,
                                            uint32_t fragment, const Place& at) {
  using T = typename S::T;
  const auto& tiles = shared.keys[step % S::kKeyStages];
  const auto &q = S::kBackwards ? tiles.writers : tiles.readers, &k = S::kBackwards ? tiles.readers : tiles.writers;
  float products[32];
  shared.keys_ready.wait(step);
  wgmma::fence();
#pragma unroll
  for (int i = 0; i < S::N / 16; ++i) wgmma::multiply<T>(products, q.over_columns(i), k.over_columns(i), i > 0);
  wgmma::commit();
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
  shared.scores_ready[step].arrive_warp();
}

template <class S>
__device__ __forceinline__ void scores_role(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared) {
  const Place at;
  Porter<S> porter(p, bundle, shared, at);
  const uint32_t fragment = Tile<kRows>::fragment(at);
  for (auto& scores : shared.scores) clear(scores, fragment);
  // The porter's round reaches from the first loads to the last store.
  static_assert(S::kValueStages >= 2, "or it would start after the first tile");
  const int steps = bundle.steps;
  Course course{};
  ptx::follow_earlier_grids();
  for (int step = 2 - S::kValueStages; step < steps + 2; ++step) {
    const bool has_scores = !bundle.strand.summary && step >= 0 && step < steps;
    RecordShare<S> share;
    if (has_scores) make_scores<S>(step, share, shared, fragment, at);
    const int incoming = step - 2 + S::kValueStages;
    if (at.warp == 0) {
      if (step >= 2) {
        if (!has_scores) shared.tile_done.wait(step - 2);  // or make_scores has
        porter.store(step - 2);
        __syncwarp();
      }
      porter.load(incoming);
      __syncwarp();
    }
    // The ring is too short to cover a trip to DRAM. Other distances were not measured. In a summary, nothing holds the
    // second warp back.
    if (at.warp == !bundle.strand.summary) porter.prefetch(incoming + 2);
    __syncwarp();
    if (S::kRecordsTokens && has_scores && p.records.with_states)
      share.record(S::record_of(p, porter.follow(course, step), step), at);
  }
}

}  // namespace mamba3::hopper
