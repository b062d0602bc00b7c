// The jobs of a sweep that take one whole warp, of whichever role has the time. A warp's steps never go back.
#pragma once

#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

constexpr int kPrefetchAhead = 2;  // tiles. Other distances were not measured

// A summary has no readers.
template <class S, bool kWithReaders>
__device__ __forceinline__ void load_keys(const SweepParams& p, const Stretch& tile, int group, uint32_t step,
                                          typename S::Shared& shared) {
  using KeyTile = Tile<kRows, S::N>;
  shared.tile_done.template wait_before<S::kKeyStages>(step);
  if (ptx::elect()) {
    const auto load = [&](const KeyTile& to, const CUtensorMap& map) {
#pragma unroll
      for (int panel = 0; panel < KeyTile::kPanels; ++panel) {
        ptx::load_box(to.address() + panel * KeyTile::kPanelBytes, map, shared.keys_loaded[step], kColumns * panel,
                      tile.token, 0, group, tile.row);
      }
    };
    const auto& keys = shared.keys[step % S::kKeyStages];
    shared.keys_loaded[step].expect((kWithReaders ? 2 : 1) * sizeof(KeyTile));
    load(keys.writers, S::kBackwards ? p.q_map : p.k_map);
    if (kWithReaders) load(keys.readers, S::kBackwards ? p.k_map : p.q_map);
    shared.remaining[step % S::kKeyStages] = tile.remaining;
  }
  shared.keys_loaded[step].arrive_warp_if(true);
}

template <class S>
__device__ __forceinline__ void write_scalars(const ScalarClock<typename S::T, S::kTokens>& fetched, uint32_t step,
                                              typename S::Shared& shared) {
  shared.tile_done.template wait_before<S::kKeyStages>(step);
  fetched.write(shared.scalars[step % S::kKeyStages]);
  shared.keys_loaded[step].arrive_warp_if(true);
}

// The course of each step, for steps that never go back. Whole warps use it.
template <class S>
class CourseFinder {
 public:
  __device__ __forceinline__ const Course& at(uint32_t step, const typename S::Shared& shared) {
#pragma unroll 1
    while (step >= course_.end_step) [[unlikely]]
      course_ = S::course_at(shared, next_member_++);
    return course_;
  }

 private:
  Course course_{};
  uint32_t next_member_ = 0;
};

// Moves the state role's tiles in and out.
template <class S>
class Porter {
 public:
  __device__ __forceinline__ Porter(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared,
                                    const Place& at)
      : p_(p), bundle_(bundle), shared_(shared), at_(at) {}

  __device__ __forceinline__ void load(uint32_t step) {
    if (step >= bundle_.steps) return;
    const Course& course = incoming_.at(step, shared_);
    if (!ptx::elect()) return;
    ptx::Barrier& loaded = shared_.values_loaded[step];
    loaded.arrive_expecting(count_bytes());
    for_each_input(
        course, step,
        [&](uint32_t to, const CUtensorMap& map, auto... place) { ptx::load_box(to, map, loaded, place...); },
        [&](uint32_t to, const auto& from) { ptx::load_bytes(to, &from, sizeof(from), loaded); });
  }

  // Calls a tile's inputs into L2, because the ring is too short to cover a trip to DRAM.
  __device__ __forceinline__ void prefetch(const Course& course, uint32_t step) const {
    if (!ptx::elect()) return;
    for_each_input(
        course, step, [&](uint32_t, const CUtensorMap& map, auto... place) { ptx::prefetch_box(map, place...); },
        [&](uint32_t, const auto& from) { ptx::prefetch_bytes(&from, sizeof(from)); });
  }

  // Once the state role is done with the tile. Its buffer is not free until `drain`.
  __device__ __forceinline__ void store(uint32_t step) {
    if (!p_.out) return;
    const Strand& strand = bundle_.strand;
    const Stretch s = S::stretch_of(outgoing_.at(step, shared_), strand.head, step);
    ptx::fence_async_shared();
    const auto& tile = S::out_of(shared_.values[step % S::kValueStages]);
    // TMA stops at the end of the row.
    if (s.remaining >= S::kTokens || s.token + s.remaining == int(p_.shape.seqlen)) [[likely]] {
      if (ptx::elect()) ptx::store_box(p_.out_map, tile.address(), kChannels * strand.slice, s.token, 0, s.head, s.row);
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

  __device__ __forceinline__ void drain() const {
    if (ptx::elect()) ptx::drain_stores();
    __syncwarp();
  }

  // Stores the output that is in the way of `step`'s inputs, if any, and loads those, if any.
  __device__ __forceinline__ void exchange(int step) {
    if (const int done = step - S::kValueStages; done >= 0) {
      shared_.tile_done.wait(done);
      store(done), drain();
    }
    load(step);
    __syncwarp();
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
      visit_record(values.dy.address(), S::record_of(p_, bundle_.strand, course, step).dy);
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
  CourseFinder<S> incoming_, outgoing_;
};

}  // namespace mamba3::hopper
