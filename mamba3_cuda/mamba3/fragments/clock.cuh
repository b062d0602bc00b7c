// The scalars of a tile's tokens, and the causal mask that they make.
#pragma once

#include "mamba3/api.h"
#include "mamba3/fragments/tile.cuh"
#include "mamba3/scan/scalars.cuh"

namespace mamba3::fragments {

// Where a tile lies. A tile that is not wanted has no tokens remaining, so that fetching ahead needs no special case.
struct Stretch {
  int row, head;
  int token;      // its first
  int remaining;  // from there to the end of the sequence
};

// Where a row of the batch has its adt, dt and trap. It is kept in shared memory: registers are too few, and working
// these out from the Views at every tile takes a hundred instructions.
struct Timelines {
  struct alignas(16) Line {
    const char* first;
    uint32_t head_bytes, token_bytes;  // the binding has copied any view whose strides do not fit

    __device__ __forceinline__ const char* at(const Stretch& tile, int own) const {
      return ptx::displace(ptx::displace(first, tile.head, head_bytes), tile.token + own, token_bytes);
    }
  } adt, dt, trap;

  static __device__ __forceinline__ Timelines of(const Inputs& in, int row) {
    const auto line = [&](const View<3>& view) {
      const int size = bytes_of(view.element);
      return Line{static_cast<const char*>(view.data) + view.offset(row) * size, uint32_t(view.stride[1] * size),
                  uint32_t(view.stride[2] * size)};
    };
    return {line(in.adt), line(in.dt), line(in.trap)};
  }
};

// What a lane knows of its token.
struct Moment {
  float dt, cs, last_cs, gamma, w;
};

// A team of one warp, or at rank 1 of two, makes a tile's scalars, a lane to a token. It calls `fetch` early, does
// other work, and then calls `finish`.
template <class T, int kTokens>
class Clock {
 public:
  static constexpr int kClockWarps = kWarps / clock_teams(kTokens);

  static __device__ __forceinline__ int team(const Place& at) { return at.warp / kClockWarps; }
  static __device__ __forceinline__ int token(const Place& at) { return at.thread % (32 * kClockWarps); }

  __device__ __forceinline__ void fetch(const Inputs& in, const Timelines& lines, const Stretch& tile,
                                        const Place& at) {
    const int own = token(at), remaining = own < kTokens ? tile.remaining : 0;
    const Timelines from = lines;
    adt_[0].start(in.adt, from.adt.at(tile, own), own < remaining);
    if constexpr (kClockWarps == 2) adt_[1].start(in.adt, from.adt.at(tile, own ^ 32), (own ^ 32) < remaining);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      dt_[i].start(in.dt, from.dt.at(tile, own + i), own + i < remaining);
      trap_[i].start(in.trap, from.trap.at(tile, own + i), own + i < remaining);
    }
  }

  // Calls a later tile's inputs into L2.
  static __device__ __forceinline__ void prefetch(const Timelines& lines, const Stretch& tile, const Place& at) {
    const int own = token(at);
    if (own >= min(tile.remaining, kTokens)) return;
    ptx::prefetch(lines.adt.at(tile, own));
    ptx::prefetch(lines.dt.at(tile, own));
    ptx::prefetch(lines.trap.at(tile, own));
  }

  __device__ __forceinline__ Moment finish(const Place& at) const {
    const float dt = dt_[0].get(), gamma = sigmoid(trap_[0].get()) * dt;
    float cs = prefix_sum(log_decay(adt_[0].get())), last_cs = __shfl_sync(kAllLanes, cs, 31);
    if constexpr (kClockWarps == 2) {
      const float other = __shfl_sync(kAllLanes, prefix_sum(log_decay(adt_[1].get())), 31);
      last_cs += other;
      if (token(at) >= 32) cs += other;
    }
    return {dt, cs, last_cs, gamma, fmaf(sigmoid(-trap_[1].get()), dt_[1].get(), gamma)};
  }

  static __device__ __forceinline__ void write(const Moment& moment, Scalars<kTokens>& to, const Place& at) {
    const int own = token(at);
    if (own >= kTokens) return;
    to.dt[own] = moment.dt, to.cs[own] = moment.cs, to.gamma[own] = moment.gamma, to.w[own] = moment.w;
    to.from_start[own] = ptx::exp2(moment.cs);
    to.to_end[own] = ptx::exp2(moment.last_cs - moment.cs) * moment.w;
  }

 private:
  // A register for each dtype, because two predicated loads into one register wait for each other.
  struct Fetched {
    uint32_t wide = 0, narrow = 0;

    __device__ __forceinline__ void start(const View<3>& view, const char* from, bool wanted) {
      const bool is_wide = view.element == Element::kFloat32;
      wide = ptx::load_global_if<uint32_t>(wanted && is_wide, from);
      narrow = ptx::load_global_if<uint16_t>(wanted && !is_wide, from);
    }

    __device__ __forceinline__ float get() const { return __uint_as_float(wide) + unpack<T>(narrow).x; }
  };

  Fetched adt_[kClockWarps];  // of the lane's token, and of the other warp's
  Fetched dt_[2], trap_[2];   // of the lane's token, and of the next
};

enum class RowsAre { kQueries, kKeys };

// For query token t and key token s:
//
//   M[t, s] = exp2(cs_t - cs_s) w_s  if s < t,        gamma_t  if s = t,        0  if s > t
//
// With kRefined, what rounding takes from the blocks on the diagonal is stored too, in four of those that are zero.
template <int R, RowsAre kRowsAre, bool kRefined = false>
struct Mask {
  static_assert(!kRefined || (R == 1 && kRowsAre == RowsAre::kKeys), "rest_band and rest_block are zero blocks");
  static constexpr int kTokens = Columns<R>::kTokens;
  // Blocks of distinct tokens. With more than one rank, rows and columns go through them again and again.
  static constexpr uint32_t kPeriod = kTokens < 16 ? 1 : kTokens / 16;

  // Nobody writes or reads the blocks in which M is all zero.
  static constexpr bool is_zero(uint32_t band, uint32_t block) {
    return kRowsAre == RowsAre::kQueries ? block % kPeriod > band % kPeriod : block % kPeriod < band % kPeriod;
  }

  static constexpr int rest_band(int diagonal) { return 2 + diagonal / 2; }
  static constexpr int rest_block(int diagonal) { return diagonal % 2; }

  // Whether a thread's element k of a block can have the same token in its row and its column.
  static constexpr bool may_be_same(int k) { return kTokens == 8 || k / 4 == Columns<R>::half(k); }

  // Stores products * M. Calls visit(is_own, i, product, stored) for each pair of elements i and i + 1 that lies in the
  // octet of its row's token, with the one that may be of that very token. It is, in the lanes with c = g / 2.
  template <class T, class Visit>
  static __device__ __forceinline__ void store(Tile& to, const Accumulator& products, const Scalars<kTokens>& scalars,
                                               const Place& at, Visit visit) {
    const int first_row = 16 * at.warp % kTokens + at.g;
    float row_cs[2], row_w[2], gamma[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int token = first_row + 8 * h % kTokens;
      row_cs[h] = scalars.cs[token], row_w[h] = scalars.w[token], gamma[h] = scalars.gamma[token];
    }
    const TokenFactors<R> column_cs(scalars.cs, at), column_w(scalars.w, at);
#pragma unroll
    for (int first = 0; first < kPeriod; ++first) {
      if (is_zero(at.warp, first)) continue;
      float mask[8];
      bool is_same[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const int i = 8 * first + k, h = Columns<R>::half(i);
        // The column's token less the row's, as a constant and a part that depends on the lane.
        const int fixed = token_of(Columns<R>::own(i), 0) - 8 * h % kTokens, behind = first_row - 2 * at.c;
        is_same[k] = may_be_same(k) && behind == fixed;
        if constexpr (kRowsAre == RowsAre::kQueries) {
          mask[k] = behind > fixed ? ptx::exp2(row_cs[h] - column_cs[i]) * column_w[i] : 0.f;
        } else {
          mask[k] = behind < fixed ? ptx::exp2(column_cs[i] - row_cs[h]) * row_w[h] : 0.f;
        }
        if (is_same[k]) mask[k] = gamma[h];
      }
#pragma unroll
      for (int block = first; block < kBlocks; block += kPeriod) {
        float masked[8];
#pragma unroll
        for (int k = 0; k < 8; ++k) masked[k] = products[8 * block + k] * mask[k];
        const Fragment stored = Fragment::of<T>(masked);
        to.store(block, stored, at);
        if constexpr (kRefined) {
          const auto rest = [&](int k) { return masked[k] - stored.get<T>(k); };
          if (block == at.warp) to.store(rest_band(block), rest_block(block), Fragment::of<T>(0, rest), at);
        }
#pragma unroll
        for (int k = 0; k < 8; k += 2) {
          if (!may_be_same(k)) continue;
          const int i = 8 * block + k;
          visit(is_same[k] || is_same[k + 1], i, at.g % 2 ? products[i + 1] : products[i],
                at.g % 2 ? stored.get<T>(k + 1) : stored.get<T>(k));
        }
      }
    }
  }
};

}  // namespace mamba3::fragments
