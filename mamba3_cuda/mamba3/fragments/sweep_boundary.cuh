// The state on its way into and out of a sweep: from and to the caller at a sequence's ends, the workspace at a cut.
#pragma once

#include "mamba3/fragments/sweep_layout.cuh"

namespace mamba3::fragments {

// Rows are channels. The columns of a panel are the rows of its keys: 8 low halves of pairs, their 8 high ones, and so
// on.
using State = Accumulator[kMostPanels];

template <class T, int R, Pass kPass>
class SweepBoundary {
  static constexpr bool kBackwards = kPass == Pass::kAdjoint;

 public:
  __device__ __forceinline__ SweepBoundary(const SweepParams& p, SweepMemory<R>& shared, const Place& at)
      : p_(p), shared_(shared), at_(at) {}

  // Into a state of zeros. The weights must be in shared memory.
  __device__ __forceinline__ void read(State& state) const {
    const bool from_cut = uniform(work_.cut_before >= 0 && !work_.summary), resumed = uniform(work_.resumed);
    if (!kBackwards && at_.thread < std::size(shared_.phases)) read_phase(at_.thread, from_cut);
    if (!from_cut && !resumed) return;
    if (kPass == Pass::kReplay && from_cut && p_.split.at_checkpoints) {
      return for_each_four(p_.cuts, work_.at_cut(work_.cut_before), state, [](const float4& from, float* x) {
        const float4 four = from;
        x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
      });
    }
    read_ssm(from_cut ? at_cut(work_.cut_before) : of(initial_.ssm, work_.state_row), state);
    if (!kBackwards && resumed && uniform(work_.steps) > 0) add_previous_token(state);
  }

  __device__ __forceinline__ void write(State& state) const {
    const KeyLayout layout(p_.options, at_);
    const bool to_cut = work_.cut_after >= 0;
    if (work_.skips_end || (!to_cut && !final_.ssm)) return;
    write_ssm(to_cut ? at_cut(work_.cut_after) : of(final_.ssm, work_.final_row), state);
    if (work_.summary && at_.thread == 0) p_.cuts.decay_sums[work_.at_cut(work_.cut_after)] = shared_.decay_sum;
    if (kBackwards) return;
    if (at_.thread < p_.shape.angles) write_phase(at_.thread, to_cut);
    if (!to_cut) write_last_token(layout);
  }

  // Between two tiles. A phase is read by the lanes that carry it, so that no barrier is needed.
  __device__ __forceinline__ void write_checkpoint(State& state, int64_t index) const {
    const CutBuffers& to = p_.checkpoints.at_cuts;
    for_each_four(to, index, state, [](float4& four, const float* x) { four = {x[0], x[1], x[2], x[3]}; });
#pragma unroll
    for (int panel = 0; panel < kMostPanels; ++panel) {
      const int angle = angle_of(panel, at_.thread);
      ptx::store_global_if(at_.c == 0, to.phases + index * angle_pitch(p_.shape.d_state) + angle,
                           shared_.phases[angle]);
    }
  }

 private:
  // A checkpoint is in the order of the threads' registers. Sorting it amid the tiles would spill some.
  template <class Visit>
  __device__ __forceinline__ void for_each_four(const CutBuffers& cuts, int64_t index, State& state,
                                                Visit visit) const {
    float4* const own =
        reinterpret_cast<float4*>(cuts.states + index * kChannels * padded_columns(p_.shape)) + at_.thread;
#pragma unroll
    for (int panel = 0; panel < kMostPanels; ++panel) {
      if (panel > 0 && panel >= panels(p_.shape)) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(own[(8 * panel + i) * kThreads], state[panel] + 4 * i);
    }
  }

  // A strand's state in memory, with N in the caller's order. At a cut it has its padding, as if N were that large.
  struct Stored {
    View<1> channels;
    int64_t offset;
    int pairs, height;  // all of a channel's, and the channels from the thread's first on

    __device__ __forceinline__ bool has(int channel, int pair) const { return channel < height && pair < pairs; }
  };

  __device__ __forceinline__ Stored at_cut(int cut) const {
    const int N = padded_columns(p_.shape);
    return {{p_.cuts.states, {N}}, (work_.at_cut(cut) * kChannels + 16 * at_.warp + at_.g) * N, N / 2, kChannels};
  }

  __device__ __forceinline__ Stored of(const View<4>& ssm, int64_t row) const {
    const int channel = first_channel(work_, at_);
    return {{ssm.data, {ssm.stride[2]}, ssm.element},
            ssm.offset(row, work_.head, channel),
            p_.shape.d_state / 2,
            p_.shape.headdim - channel};
  }

  // The dtype and the pairing are seen to apart from the loads and stores, whose code would otherwise be there six
  // times.
  __device__ __forceinline__ void read_ssm(const Stored& stored, State& state) const {
    if (stored.pairs % 2) return for_each_element(stored, state, [](const auto* from, float& x) { x = *from; });
    const Element element = stored.channels.element;
    if (element == Element::kFloat32) {
      for_each_pair<float>(stored, state, [](bool exists, const char* from, float* x) {
        const float2 pair = exists ? *reinterpret_cast<const float2*>(from) : float2{};
        x[0] = pair.x, x[1] = pair.y;
      });
    } else {
      for_each_pair<uint16_t>(stored, state, [](bool exists, const char* from, float* x) {
        x[0] = __uint_as_float(ptx::load_global_if<uint32_t>(exists, from));
      });
      element == Element::kBFloat16 ? unpack_all<bf16>(state) : unpack_all<f16>(state);
    }
    exchange_if_interleaved(state);
  }

  // Spoils the state. Only a forward writes to the caller's memory, whose dtype may be another than float32.
  __device__ __forceinline__ void write_ssm(const Stored& stored, State& state) const {
    if (stored.pairs % 2) return for_each_element(stored, state, [](auto* to, float x) { *to = x; });
    exchange_if_interleaved(state);
    const Element element = stored.channels.element;
    if (kPass != Pass::kForward || element == Element::kFloat32) {
      return for_each_pair<float>(stored, state, [](bool exists, char* to, const float* x) {
        if (exists) *reinterpret_cast<float2*>(to) = {x[0], x[1]};
      });
    }
    element == Element::kBFloat16 ? pack_all<bf16>(state) : pack_all<f16>(state);
    for_each_pair<uint16_t>(stored, state, [](bool exists, char* to, const float* x) {
      ptx::store_global_if(exists, reinterpret_cast<float*>(to), x[0]);
    });
  }

  // Between two neighbours and their 16-bit pair, whose bits take the place of the first.
  template <class Narrow>
  static __device__ __forceinline__ void unpack_all(State& state) {
#pragma unroll
    for (int i = 0; i < 32 * kMostPanels; i += 2) {
      const float2 pair = unpack<Narrow>(__float_as_uint(state[i / 32][i % 32]));
      state[i / 32][i % 32] = pair.x, state[i / 32][i % 32 + 1] = pair.y;
    }
  }

  template <class Narrow>
  static __device__ __forceinline__ void pack_all(State& state) {
#pragma unroll
    for (int i = 0; i < 32 * kMostPanels; i += 2) {
      state[i / 32][i % 32] = __uint_as_float(pack<Narrow>(state[i / 32][i % 32], state[i / 32][i % 32 + 1]));
    }
  }

  // An odd count of pairs splits the last quad, and leaves the second half of a row unaligned. That is rare, so this
  // loop is kept small, and indexes a copy in local memory.
  template <class Visit>
  __device__ __forceinline__ void for_each_element(const Stored& stored, State& state, Visit visit) const {
    float copy[32 * kMostPanels];
#pragma unroll
    for (int i = 0; i < 32 * kMostPanels; ++i) copy[i] = state[i / 32][i % 32];
    with_element(stored.channels, stored.offset, [&](auto* row) {
#pragma unroll 1
      for (int i = 0; i < 32 * panels(p_.shape); ++i) {
        const int channel = i / 2 % 2 * 8, pair = i / 8 * 8 + 2 * at_.c + i % 2;
        if (!stored.has(channel, pair)) continue;
        visit(row + channel * stored.channels.stride[0] + column_of(p_.shape, p_.options, pair, i / 4 % 2), copy[i]);
      }
    });
#pragma unroll
    for (int i = 0; i < 32 * kMostPanels; ++i) state[i / 32][i % 32] = copy[i];
  }

  // In each row of each block a thread has two rotary pairs, whose low halves are x[0] and x[1] and whose high halves
  // are x[4] and x[5]. Afterwards, each of those two is a pair of neighbours in memory.
  __device__ __forceinline__ void exchange_if_interleaved(State& state) const {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks * kMostPanels; ++i) {
      float* x = quad(state, i);
      const float low = x[1], high = x[4];
      x[1] = p_.options.interleaved ? high : low, x[4] = p_.options.interleaved ? low : high;
    }
  }

  static __device__ __forceinline__ float* quad(State& state, int i) {
    return state[i / (2 * kBlocks)] + i / 2 % kBlocks * 8 + i % 2 * 2;
  }

  // Calls visit(exists, address, x) for those neighbours x[0] and x[1].
  template <class Bits, class Visit>
  __device__ __forceinline__ void for_each_pair(const Stored& stored, State& state, Visit visit) const {
    const int per_pair = p_.options.interleaved ? 2 : 1, apart = p_.options.interleaved ? 2 : stored.pairs;
    const Bits* first = static_cast<const Bits*>(stored.channels.data) + stored.offset + per_pair * 2 * at_.c;
#pragma unroll
    for (int i = 0; i < 4 * kBlocks * kMostPanels; ++i) {
      const int pair = i / 4 * 8, channel = i / 2 % 2 * 8;
      const Bits* run = first + channel * stored.channels.stride[0] + i % 2 * apart;
      const char* address = ptx::displace(reinterpret_cast<const char*>(run), per_pair, sizeof(Bits) * pair);
      visit(stored.has(channel, pair + 2 * at_.c), const_cast<char*>(address), quad(state, i / 2) + i % 2 * 4);
    }
  }

  // Which column of N a row of the keys is, counting through the panels.
  __device__ __forceinline__ int column_at(int row) const {
    return column_of(p_.shape, p_.options, row / 16 * 8 + row % 8, row / 8 % 2);
  }

  __device__ __forceinline__ int64_t small_row() const {
    return p_.from_snapshot ? work_.sequence.index : work_.state_row;
  }

  // The trapezoid's other half, which the token before the sequence still owes: S += (1 - sigmoid(trap_0)) dt_0 v k'.
  __device__ __forceinline__ void add_previous_token(State& state) const {
    const Sequence& sequence = work_.sequence;
    const bool has_column = column_at(at_.thread) < p_.shape.d_state;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      shared_.previous_key[r][at_.thread] = has_column && has_rank<R>(p_.shape, r)
                                                ? load<T>(initial_.k, small_row(), r, work_.head, column_at(at_.thread))
                                                : 0;
    }
    const float rest = sigmoid(-load<T>(p_.in.trap, sequence.row, work_.head, sequence.begin)) *
                       load<T>(p_.in.dt, sequence.row, work_.head, sequence.begin);
    const auto owed = [&](int channel) {
      return channel < p_.shape.headdim ? rest * load<T>(initial_.v, work_.state_row, work_.head, channel) : 0;
    };
    const float v[2] = {owed(first_channel(work_, at_)), owed(first_channel(work_, at_) + 8)};
    __syncthreads();
#pragma unroll 1
    for (int r = 0; r < R; ++r) {
      const float2 mimo_v = load_pair(shared_.weights.mimo_v.parts[at_.warp][at_.g].by_rank[r]);
#pragma unroll
      for (int i = 0; i < 32 * kMostPanels; ++i) {
        const float key = shared_.previous_key[r][i / 4 * 8 + 2 * at_.c + i % 2];
        state[i / 32][i % 32] += (i / 2 % 2 ? v[1] * mimo_v.y : v[0] * mimo_v.x) * key;
      }
    }
  }

  __device__ __forceinline__ float initial_angle(int angle) const {
    return work_.resumed ? *initial_.angle.at<float>(small_row(), work_.head, angle) : 0;
  }

  __device__ __forceinline__ int64_t phase_at_cut(int cut, int angle) const {
    return work_.at_cut(cut) * angle_pitch(p_.shape.d_state) + angle;
  }

  __device__ __forceinline__ void read_phase(int angle, bool from_cut) const {
    shared_.phases[angle] = angle >= p_.shape.angles ? 0
                            : from_cut               ? p_.cuts.phases[phase_at_cut(work_.cut_before, angle)]
                                                     : wrap(plain_rate(initial_angle(angle)));
  }

  __device__ __forceinline__ void write_phase(int angle, bool to_cut) const {
    const float turns = shared_.phases[angle];
    if (to_cut) {
      (work_.summary ? p_.cuts.phase_sums : p_.cuts.phases)[phase_at_cut(work_.cut_after, angle)] = turns;
    } else if (final_.angle && work_.slice == 0) {
      *final_.angle.at<float>(work_.final_row, work_.head, angle) =
          work_.steps > 0 ? to_state_angle(turns) : initial_angle(angle);
    }
  }

  // The last token's raw value, and its key after bias and rotation. An empty sequence keeps those that it came with.
  __device__ __forceinline__ void write_last_token(const KeyLayout& layout) const {
    const Sequence& sequence = work_.sequence;
    const int thread = at_.thread, channel = kChannels * work_.slice + thread;
    if (thread < kChannels && channel < p_.shape.headdim) {
      float value = 0;
      if (work_.steps > 0) {
        value = *p_.in.v.at<T>(sequence.row, sequence.end - 1, 0, work_.head, channel);
      } else if (work_.resumed) {
        value = load<T>(initial_.v, work_.state_row, work_.head, channel);
      }
      store<T>(value, final_.v, work_.final_row, work_.head, channel);
    }
    if (work_.slice > 0 || column_at(thread) >= p_.shape.d_state) return;
#pragma unroll 1
    for (int r = 0; r < p_.shape.rank; ++r) {
      float key = 0;
      if (work_.steps > 0) {
        const int last = r * Columns<R>::kTokens + (sequence.length() - 1) % Columns<R>::kTokens;
        key = layout.element<T>(shared_.keys[thread / kColumns][kKeySide], thread % kColumns, last);
      } else if (work_.resumed) {
        key = load<T>(initial_.k, small_row(), r, work_.head, column_at(thread));
      }
      store<T>(key, final_.k, work_.final_row, r, work_.head, column_at(thread));
    }
  }

  const SweepParams& p_;
  SweepMemory<R>& shared_;
  const Place& at_;
  const StateViews &initial_ = p_.boundary.initial, &final_ = p_.boundary.final;
  const Work& work_ = shared_.work;
};

}  // namespace mamba3::fragments
