// The state on its way into and out of a sweep: from and to the caller at a sequence's ends, the workspace at a cut.
#pragma once

#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

// A tile has a gap after each half of q and k that is no whole number of vectors.
__device__ __forceinline__ bool has_gaps(const SweepParams& p) {
  return !p.options.interleaved && p.shape.d_state % 16 != 0;
}

// Which column of the caller's states a tile's column is, or -1.
__device__ __forceinline__ int callers_column(const SweepParams& p, int column) {
  const int part = p.options.interleaved ? p.shape.d_state : p.shape.d_state / 2, second = column - whole_vectors(part);
  return column < part ? column : second >= 0 && part + second < p.shape.d_state ? part + second : -1;
}

// A thread's part of a strand's state in memory. What a caller's state lacks of the strand's is zero.
struct StatePart {
  View<2> view;
  int64_t offset;
  int channels, columns;  // from the thread's first on

  template <int N>
  static __device__ __forceinline__ StatePart in(const CutBuffers& cuts, int64_t index, const Place& at) {
    return {{cuts.states, {N, 1}}, (index * kChannels + 16 * at.warp + at.g) * N + 2 * at.c, kChannels, N};
  }

  static __device__ __forceinline__ StatePart of(const View<4>& ssm, int64_t row, const Shape& shape, const Work& work,
                                                 const Place& at) {
    const int channel = kChannels * work.slice + 16 * at.warp + at.g, column = 2 * at.c;
    return {{ssm.data, {ssm.stride[2], 1}, ssm.element},
            ssm.offset(row, work.head, channel) + column,
            shape.headdim - channel,
            shape.d_state - column};
  }

  // Calls visit(i, pointer, whether it has a place) for each pair state[2 i], state[2 i + 1].
  template <int kCount, class Visit>
  __device__ __forceinline__ void for_each_pair(Visit visit) const {
    const int ends[2] = {channels > 0 ? columns : 0, channels > 8 ? columns : 0};
    with_element(view, offset, [&](auto* first) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i)
        visit(i, first + i % 2 * 8 * view.stride[0] + i / 2 * 8, i / 2 * 8 < ends[i % 2]);
    });
  }

  template <int kCount>
  __device__ __forceinline__ void load(float (&state)[kCount]) const {
    for_each_pair<kCount>([&]<class Stored>(int i, const Stored* from, bool exists) {
      float2 pair;
      if constexpr (sizeof(Stored) == 4) {
        pair = ptx::load_pair_if(exists, from);
      } else {
        pair = unpack<Stored>(ptx::load_global_if<uint32_t>(exists, from));
      }
      state[2 * i] = pair.x, state[2 * i + 1] = pair.y;
    });
  }

  template <int kCount>
  __device__ __forceinline__ void store(const float (&state)[kCount]) const {
    for_each_pair<kCount>([&]<class Stored>(int i, Stored* to, bool exists) {
      if constexpr (sizeof(Stored) == 4) {
        ptx::store_pair_if(exists, to, float2{state[2 * i], state[2 * i + 1]});
      } else {
        ptx::store_pair_if(exists, to, pack<Stored>(state[2 * i], state[2 * i + 1]));
      }
    });
  }
};

// StatePart::of, if the tile has gaps: a pair of columns may then be unaligned, or half missing. Such shapes are rare,
// so the loop is rolled, and the state moves through the registers.
template <int kCount, class Visit>
__device__ __forceinline__ void visit_around_gaps(float (&state)[kCount], const SweepParams& p, const Work& work,
                                                  const Place& at, Visit visit) {
#pragma unroll 1
  for (int first = 0; first < 2 * kCount; first += 8) {
    float four[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = kChannels * work.slice + 16 * at.warp + at.g + i / 2 * 8;
      const int column = callers_column(p, first + 2 * at.c + i % 2);
      four[i] = state[i];
      if (channel < p.shape.headdim && column >= 0) visit(four[i], channel, column);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) state[i] = i + 4 < kCount ? state[i + 4] : four[i % 4];
  }
}

// The trapezoid's other half, which the token before the sequence still owes: S += (1 - sigmoid(trap_0)) dt_0 v k'.
template <class S>
__device__ __forceinline__ void add_previous_token(float (&state)[S::N / 2], const SweepParams& p, const Work& work,
                                                   typename S::Shared& shared, const Place& at) {
  using T = typename S::T;
  const StateViews& initial = p.boundary.initial;
  const Sequence& sequence = work.sequence;
  const Shape& shape = p.shape;
  float* keys = shared.previous_key;
  ptx::sync_threads(S::kStateBarrier, kGroupThreads);  // another warp may still be reading the last member's
#pragma unroll
  for (int first = 0; first < S::R * S::N; first += kGroupThreads) {
    const int i = (first + at.thread) % (S::R * S::N), r = i / S::N, n = callers_column(p, i % S::N);
    const float key = load<T>(initial.k, angle_and_key_row(p, work), min(r, shape.rank - 1), work.head, max(n, 0));
    keys[i] = r < shape.rank && n >= 0 ? key : 0;
  }
  const int channel = kChannels * work.slice + 16 * at.warp + at.g;
  const float weight = sigmoid(-load<T>(p.in.trap, sequence.row, work.head, sequence.begin)) *
                       load<T>(p.in.dt, sequence.row, work.head, sequence.begin);
  // mimo_v is zero after the last channel.
  const auto read_v = [&](int own) {
    return load<T>(initial.v, work.state_row, work.head, min(own, shape.headdim - 1));
  };
  const float v[2] = {weight * read_v(channel), weight * read_v(channel + 8)};
  ptx::sync_threads(S::kStateBarrier, kGroupThreads);
#pragma unroll 1
  for (int r = 0; r < S::R; ++r) {
    const float2 mimo_v = shared.weights.v[r][at.thread / 4];
#pragma unroll
    for (int i = 0; i < S::N / 2; ++i) {
      state[i] += (i / 2 % 2 ? v[1] * mimo_v.y : v[0] * mimo_v.x) * keys[r * S::N + i / 4 * 8 + 2 * at.c + i % 2];
    }
  }
}

template <class S>
__device__ __forceinline__ void read_start_state(float (&state)[S::N / 2], const SweepParams& p, const Work& work,
                                                 typename S::Shared& shared, const Place& at) {
  if (has_gaps(p) && uniform(work.resumed)) [[unlikely]] {
    visit_around_gaps(state, p, work, at, [&](float& x, int channel, int column) {
      x = read_or(0.f, p.boundary.initial.ssm, work.state_row, work.head, channel, column);
    });
  } else {
    (work.resumed ? StatePart::of(p.boundary.initial.ssm, work.state_row, p.shape, work, at)
                  : StatePart::in<S::N>(p.cuts, work.at_cut(work.cut_before), at))
        .load(state);
  }
  if (!S::kBackwards && uniform(work.resumed && work.steps > 0)) add_previous_token<S>(state, p, work, shared, at);
}

// The last token's rotated key and raw value, from the buffers of `step`. An empty sequence keeps those it came with.
template <class S>
__device__ __forceinline__ void write_last_token(const SweepParams& p, const Work& work, uint32_t step,
                                                 const typename S::Shared& shared, const Place& at) {
  using T = typename S::T;
  const StateViews &initial = p.boundary.initial, &final = p.boundary.final;
  const int token = uint32_t(work.sequence.length() - 1) % S::kTokens, n = callers_column(p, at.thread);
  const auto element = [](const auto& tile, int row, int column) {
    return float(*reinterpret_cast<const T*>(tile.bytes + tile.offset(row, column)));
  };
  static_assert(S::N <= kGroupThreads, "a thread for each column");
#pragma unroll 1
  for (int r = 0; r < p.shape.rank; ++r) {
    if (work.slice > 0 || n < 0) continue;
    float key = 0;
    if (work.steps > 0) {
      key = element(shared.keys[step % S::kKeyStages].writers, r * S::kTokens + token, at.thread);
    } else if (work.resumed) {
      key = load<T>(initial.k, angle_and_key_row(p, work), r, work.head, n);
    }
    store<T>(key, final.k, work.final_row, r, work.head, n);
  }
  if (const int channel = kChannels * work.slice + at.thread; at.thread < kChannels && channel < p.shape.headdim) {
    float value = 0;
    if (work.steps > 0) {
      value = element(shared.values[step % S::kValueStages].v, token, at.thread);
    } else if (work.resumed) {
      value = load<T>(initial.v, work.state_row, work.head, channel);
    }
    store<T>(value, final.v, work.final_row, work.head, channel);
  }
}

template <class S>
__device__ __forceinline__ void write_end_state(float (&state)[S::N / 2], const SweepParams& p, const Work& work,
                                                const Place& at) {
  const bool at_cut = work.cut_after >= 0;
  if (has_gaps(p) && !uniform(at_cut)) [[unlikely]] {
    return visit_around_gaps(state, p, work, at, [&](float x, int channel, int column) {
      write(x, p.boundary.final.ssm, work.final_row, work.head, channel, column);
    });
  }
  (at_cut ? StatePart::in<S::N>(p.cuts, work.at_cut(work.cut_after), at)
          : StatePart::of(p.boundary.final.ssm, work.final_row, p.shape, work, at))
      .store(state);
}

}  // namespace mamba3::hopper
