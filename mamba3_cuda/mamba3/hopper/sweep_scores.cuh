// The role of a sweep that makes the masked scores. It has the most time to spare, so its first warp also moves the
// state role's tiles in and out.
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

  __device__ __forceinline__ void load(uint32_t step) const {
    if (step >= bundle_.steps) return;
    // The ring is too short to cover a trip to DRAM, so later tiles are called into L2. Other distances were
    // not measured.
    const uint32_t later_step = step + 2;
    const Course course = course_at(step), later_course = course_at(later_step);
    if (!ptx::elect()) return;
    const auto& values = shared_.values[step % S::kValueStages];
    ptx::Barrier& loaded = shared_.values_loaded[step];
    const Strand& strand = bundle_.strand;
    const Stretch s = S::stretch_of(course, strand.head, step),
                  later = S::stretch_of(later_course, strand.head, later_step);
    const bool more = later_step < bundle_.steps;
    const auto load_rows = [&](const auto& tile, const CUtensorMap& map) {
      const int channel = kChannels * strand.slice;
      ptx::load_box(tile.address(), map, loaded, channel, s.token, 0, s.head, s.row);
      if (more) ptx::prefetch_box(map, channel, later.token, 0, later.head, later.row);
    };
    constexpr int kBytes = sizeof(Tile<S::kTokens>);
    if constexpr (S::kBackwards) {
      const bool with_v = p_.sums.mimo_v && !strand.summary;
      loaded.arrive_expecting(sizeof(values.dy) + with_v * kBytes);
      ptx::load_bytes(values.dy.address(), &S::record_of(p_, course, step).dy, sizeof(values.dy), loaded);
      if (more) ptx::prefetch_bytes(&S::record_of(p_, later_course, later_step).dy, sizeof(values.dy));
      if (with_v) load_rows(values.v_then_out, p_.v_map);
    } else {
      const bool with_z = p_.in.z && !strand.summary;
      const int dy_ranks = S::kPass != Pass::kReplay || strand.summary ? 0 : p_.options.keep_ranks ? S::R : 1;
      loaded.arrive_expecting((1 + with_z + dy_ranks) * kBytes);
      load_rows(values.v, p_.v_map);
      if (with_z) load_rows(values.z_then_out, p_.z_map);
      if constexpr (S::kPass == Pass::kReplay) {
        if (dy_ranks > 0) load_rows(values.dy, p_.dy_map);
      }
    }
  }

  // Waits for the tile's output, and returns once the buffer has been read.
  __device__ __forceinline__ void store(uint32_t step) const {
    const Strand& strand = bundle_.strand;
    const Stretch s = S::stretch_of(course_at(step), strand.head, step);
    shared_.tile_done.wait(step);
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

  // Whole warps call this. The porter is at three steps at once, which may be of as many members.
  __device__ __forceinline__ Course course_at(uint32_t step) const {
    return S::course_at(shared_, __popc(__ballot_sync(kAllLanes, own_end_step_ <= step)));
  }

 private:
  const SweepParams& p_;
  const Bundle& bundle_;
  typename S::Shared& shared_;
  const Place& at_;
  const uint32_t own_end_step_;  // of the member that has this lane's number
};

// Of a block of Q K' on the diagonal, the products within a token. The lanes with c = g / 2 have them.
template <class S, class Eight>
__device__ __forceinline__ void record_own_products(float (&to)[S::R][kRows], int first_rank, const Eight& products,
                                                    const Place& at) {
  constexpr int kRanks = S::kTokens == 8 ? 2 : 1;  // of the block's columns
#pragma unroll
  for (int i = 0; i < 2 * kRanks; ++i) {
    const int half = i % 2, octet = kRanks == 2 ? i / 2 : half, even = 4 * octet + 2 * half;
    to[first_rank + i / 2][16 * at.warp + 8 * half + at.g] = at.g % 2 ? products[even + 1] : products[even];
  }
}

// scores = (Q K') * M
template <class S>
__device__ __forceinline__ void make_scores(const SweepParams& p, const Porter<S>& porter, uint32_t step,
                                            typename S::Shared& shared, uint32_t fragment, const Place& at) {
  using T = typename S::T;
  const auto& tiles = shared.keys[step % S::kKeyStages];
  const auto &q = S::kBackwards ? tiles.writers : tiles.readers, &k = S::kBackwards ? tiles.readers : tiles.writers;
  float products[32];
  shared.keys_ready.wait(step);
  wgmma::fence();
#pragma unroll
  for (int i = 0; i < S::N / 16; ++i) wgmma::multiply<T>(products, q.over_columns(i), k.over_columns(i), i > 0);
  wgmma::commit();
  const Course course = S::kBackwards ? porter.course_at(step) : Course{};
  const Mask<S::kTokens> mask(shared.scalars[step % S::kKeyStages], at);
  shared.tile_done.template wait_before<2>(step);
  wgmma::wait<0>();
  wgmma::pin(products);
  mask.for_each_block(
      [&](int first, uint32_t index, const MaskBlock& block, const auto& values) {
        store_masked<T>(shared.scores[step % 2], fragment, first + index, block, values);
        if (S::kBackwards && block.is_diagonal && p.records.with_states && at.c == at.g / 2) {
          record_own_products<S>(S::record_of(p, course, step).own_products, 16 * first / S::kTokens, values, at);
        }
      },
      products);
  ptx::fence_async_shared();
  shared.scores_ready[step].arrive_warp();
}

template <class S>
__device__ __forceinline__ void scores_role(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared) {
  const Place at;
  const Porter<S> porter(p, bundle, shared, at);
  const uint32_t fragment = Tile<kRows>::fragment(at);
  for (auto& scores : shared.scores) clear(scores, fragment);
  // The porter's round reaches from the first loads to the last store.
  static_assert(S::kValueStages >= 2, "or it would start after the first tile");
  const int steps = bundle.steps;
  for (int step = 2 - S::kValueStages; step < steps + 2; ++step) {
    if (!bundle.strand.summary && step >= 0 && step < steps) make_scores<S>(p, porter, step, shared, fragment, at);
    if (at.warp != 0) continue;
    if (step >= 2) {
      porter.store(step - 2);
      __syncwarp();
    }
    porter.load(step - 2 + S::kValueStages);
    __syncwarp();
  }
}

}  // namespace mamba3::hopper
