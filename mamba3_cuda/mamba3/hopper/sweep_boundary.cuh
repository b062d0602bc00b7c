// The state on its way into and out of a sweep: from and to the caller at a sequence's ends, the workspace at a cut.
#pragma once

#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

// A thread's part of a strand's state in memory.
struct StatePart {
  View<2> view;
  int64_t offset;

  template <int N>
  static __device__ __forceinline__ StatePart in(const CutBuffers& cuts, int64_t index, const Place& at) {
    return {{cuts.states, {N, 1}}, (index * kChannels + 16 * at.warp + at.g) * N + 2 * at.c};
  }

  static __device__ __forceinline__ StatePart of(const View<4>& ssm, int64_t row, const Work& work, const Place& at) {
    return {{ssm.data, {ssm.stride[2], 1}, ssm.element},
            ssm.offset(row, work.head, kChannels * work.slice + 16 * at.warp + at.g) + 2 * at.c};
  }

  template <int kCount>
  __device__ __forceinline__ void load(float (&state)[kCount]) const {
    with_element(view, offset, [&](const auto* from) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float2 pair = load_pair(from + i % 2 * 8 * view.stride[0] + i / 2 * 8);
        state[2 * i] = pair.x, state[2 * i + 1] = pair.y;
      }
    });
  }

  template <int kCount>
  __device__ __forceinline__ void store(const float (&state)[kCount]) const {
    with_element(view, offset, [&](auto* to) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        store_pair(to + i % 2 * 8 * view.stride[0] + i / 2 * 8, state[2 * i], state[2 * i + 1]);
      }
    });
  }
};

// The trapezoid's other half, which the token before the sequence still owes: S += (1 - sigmoid(trap_0)) dt_0 v k'.
template <class S>
__device__ __forceinline__ void add_previous_token(float (&state)[S::N / 2], const SweepParams& p, const Work& work,
                                                   typename S::Shared& shared, const Place& at) {
  using T = typename S::T;
  const StateViews& initial = p.boundary.initial;
  const Sequence& sequence = work.sequence;
  float* keys = shared.previous_key;
#pragma unroll
  for (int first = 0; first < S::R * S::N; first += kGroupThreads) {
    const int i = (first + at.thread) % (S::R * S::N);
    keys[i] = load<T>(initial.k, work.state_row, i / S::N, work.head, i % S::N);
  }
  const int channel = kChannels * work.slice + 16 * at.warp + at.g;
  const float weight = sigmoid(-load<T>(p.in.trap, sequence.row, work.head, sequence.begin)) *
                       load<T>(p.in.dt, sequence.row, work.head, sequence.begin);
  const float v[2] = {weight * load<T>(initial.v, work.state_row, work.head, channel),
                      weight * load<T>(initial.v, work.state_row, work.head, channel + 8)};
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
  if (work.resumed || (work.cut_before >= 0 && !work.summary)) {
    (work.resumed ? StatePart::of(p.boundary.initial.ssm, work.state_row, work, at)
                  : StatePart::in<S::N>(p.cuts, work.at_cut(work.cut_before), at))
        .load(state);
    if (!S::kBackwards && work.resumed && work.steps > 0) add_previous_token<S>(state, p, work, shared, at);
  } else {
#pragma unroll
    for (float& x : state) x = 0;
  }
  done_reading_state(p.shape);
}

// The last token's rotated key and raw value. An empty sequence keeps those it came with.
template <class S>
__device__ __forceinline__ void write_last_token(const SweepParams& p, const Work& work,
                                                 const typename S::Shared& shared, const Place& at) {
  using T = typename S::T;
  const StateViews &initial = p.boundary.initial, &final = p.boundary.final;
  const Sequence& sequence = work.sequence;
#pragma unroll 1
  for (int i = at.thread; work.slice == 0 && i < S::R * S::N; i += kGroupThreads) {
    const int r = i / S::N, n = i % S::N;
    float key = 0;
    if (work.steps > 0) {
      const auto& keys = shared.keys[(work.steps - 1) % S::kKeyStages].writers;
      key = *reinterpret_cast<const T*>(keys.bytes +
                                        keys.offset(r * S::kTokens + (sequence.length() - 1) % S::kTokens, n));
    } else if (work.resumed) {
      key = load<T>(initial.k, work.state_row, r, work.head, n);
    }
    store<T>(key, final.k, shared.work.final_row, r, work.head, n);
  }
  if (at.thread < kChannels) {
    const int channel = kChannels * work.slice + at.thread;
    float value = 0;
    if (work.steps > 0) {
      value = *p.in.v.template at<T>(sequence.row, sequence.end - 1, 0, work.head, channel);
    } else if (work.resumed) {
      value = load<T>(initial.v, work.state_row, work.head, channel);
    }
    store<T>(value, final.v, shared.work.final_row, work.head, channel);
  }
}

template <class S>
__device__ __forceinline__ void write_end_state(const float (&state)[S::N / 2], const SweepParams& p, const Work& work,
                                                const typename S::Shared& shared, const Place& at) {
  wait_to_write_state(p.shape);
  const bool at_cut = work.cut_after >= 0;
  if (work.skips_end || (!at_cut && !p.boundary.final.ssm)) return;
  (at_cut ? StatePart::in<S::N>(p.cuts, work.at_cut(work.cut_after), at)
          : StatePart::of(p.boundary.final.ssm, shared.work.final_row, work, at))
      .store(state);
  if (!S::kBackwards && !at_cut) write_last_token<S>(p, work, shared, at);
}

}  // namespace mamba3::hopper
