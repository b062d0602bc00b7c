// The state on its way into and out of a sweep: from and to the caller at a sequence's ends, the workspace at a cut.
// It passes through shared memory, where a thread has one column of every fourth channel.
#pragma once

#include "mamba3/portable/sweep_layout.cuh"

namespace mamba3::portable {

template <class T>
class SweepBoundary {
 public:
  __device__ __forceinline__ explicit SweepBoundary(const SweepParams& p) : p_(p) {}

  template <int kPanels>
  __device__ __forceinline__ void read(Accumulator (&state)[kPanels]) const {
    const bool from_cut = uniform(work_.cut_before >= 0 && !work_.summary);
    if (threadIdx.x < std::size(shared_.phases) * kBlockAngles) read_phase(threadIdx.x, from_cut);
    if (!uniform(work_.resumed) && !from_cut) return;
#pragma unroll 1
    for (int panel = 0; panel < panels(p_.shape); ++panel) {
      const Column column = from_cut ? at_cut(work_.cut_before, panel) : of(initial_.ssm, work_.state_row, panel);
      float x[kOwn] = {};
      with_element(column.view, 0, [&](const auto* from) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          if (4 * i < column.channels) x[i] = static_cast<float>(from[4 * i * column.view.stride[0]]);
        }
      });
      if (!from_cut && !goes_backwards(p_) && work_.steps > 0) add_previous_token(x, panel, column.channels);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) staged_.at[first_channel() + 4 * i][threadIdx.x % kColumns] = x[i];
      __syncthreads();
      with_panel(state, panel, [&](Accumulator& own) { own = Accumulator::load(staged_); });
      __syncthreads();
    }
  }

  // The last token's key, after bias and rotation.
  __device__ __forceinline__ void write_key(const Panel<T>& keys, int panel, int token, int tokens) const {
    if (work_.skips_end) return;
    const PanelColumn column(p_.shape, p_.options.interleaved, panel, threadIdx.x % kColumns);
#pragma unroll 1
    for (int r = threadIdx.x / kColumns; r < p_.shape.rank && column.remaining > 0; r += 4) {
      const float key = keys.at[r * tokens + token][threadIdx.x % kColumns];
      store<Narrow<T>>(key, final_.k, work_.final_row, r, work_.head, column.index);
    }
  }

  template <int kPanels>
  __device__ __forceinline__ void write(Accumulator (&state)[kPanels]) const {
    const bool to_cut = uniform(work_.cut_after >= 0);
    if (uniform(work_.skips_end) || (!to_cut && !final_.ssm)) return;
#pragma unroll 1
    for (int panel = 0; panel < panels(p_.shape); ++panel) {
      __syncthreads();
      with_panel(state, panel, [&](const Accumulator& own) { own.store(staged_); });
      __syncthreads();
      const Column column = to_cut ? at_cut(work_.cut_after, panel) : of(final_.ssm, work_.final_row, panel);
      with_element(column.view, 0, [&](auto* to) {
#pragma unroll 4
        for (int down = 0; down < column.channels; down += 4) {
          to[down * column.view.stride[0]] = staged_.at[first_channel() + down][threadIdx.x % kColumns];
        }
      });
    }
    if (work_.summary && threadIdx.x == 0) p_.cuts.decay_sums[work_.at_cut(work_.cut_after)] = shared_.decay_sum;
    if (goes_backwards(p_)) return;
    if (threadIdx.x < p_.shape.angles) write_phase(threadIdx.x, to_cut);
    if (!to_cut) write_last_token();
  }

  // Between two tiles, when shared memory has no room for the state.
  template <int kPanels>
  __device__ __forceinline__ void write_checkpoint(const Accumulator (&state)[kPanels], int64_t index) const {
    const CutBuffers& to = p_.checkpoints.at_cuts;
    const int pitch = padded_columns(p_.shape), angle = threadIdx.x;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel >= panels(p_.shape)) break;
      float* const first = to.states + index * kChannels * pitch + kColumns * panel;
      Accumulator::for_each([&](int i, int j) {
        if (j % 2 == 0)
          store_pair(first + Accumulator::row(i) * pitch + Accumulator::column(j), state[panel](i, j),
                     state[panel](i, j + 1));
      });
    }
    if (angle >= p_.shape.angles) return;
    to.phases[index * angle_pitch(p_.shape.d_state) + angle] =
        to_turns(shared_.phases[angle / kBlockAngles][angle % kBlockAngles]);
  }

 private:
  static constexpr int kOwn = kChannels / 4;

  // From the thread's first channel on.
  struct Column {
    View<1> view;
    int channels;
  };

  static __device__ __forceinline__ int first_channel() { return threadIdx.x / kColumns; }
  __device__ __forceinline__ int channel() const { return kChannels * work_.slice + first_channel(); }
  __device__ __forceinline__ int64_t small_row() const {
    return p_.from_snapshot ? work_.sequence.index : work_.state_row;
  }

  // Cuts keep the order of the panels' columns.
  __device__ __forceinline__ Column at_cut(int cut, int panel) const {
    const int pitch = padded_columns(p_.shape);
    float* first = p_.cuts.states + (work_.at_cut(cut) * kChannels + first_channel()) * pitch;
    return {{first + kColumns * panel + threadIdx.x % kColumns, {pitch}}, kChannels - first_channel()};
  }

  __device__ __forceinline__ Column of(const View<4>& ssm, int64_t row, int panel) const {
    const PanelColumn column(p_.shape, p_.options.interleaved, panel, threadIdx.x % kColumns);
    const int64_t offset = ssm.offset(row, work_.head, channel(), column.index);
    const int channels = min(p_.shape.headdim - channel(), kChannels - first_channel());
    return {{static_cast<char*>(ssm.data) + offset * (ssm.element == Element::kFloat32 ? 4 : 2),
             {ssm.stride[2]},
             ssm.element},
            column.remaining > 0 ? channels : 0};
  }

  // The trapezoid's other half, which the token before the sequence still owes: S += (1 - sigmoid(trap_0)) dt_0 v k'.
  __device__ __forceinline__ void add_previous_token(float (&x)[kOwn], int panel, int channels) const {
    if (channels <= 0) return;
    const Sequence& sequence = work_.sequence;
    const int column = PanelColumn(p_.shape, p_.options.interleaved, panel, threadIdx.x % kColumns).index;
    const float rest = sigmoid(-load<Narrow<T>>(p_.in.trap, sequence.row, work_.head, sequence.begin)) *
                       load<Narrow<T>>(p_.in.dt, sequence.row, work_.head, sequence.begin);
    float keys[kOwn] = {};  // summed over ranks, each times its mimo_v
#pragma unroll 1
    for (int r = 0; r < p_.shape.rank; ++r) {
      const float key = rest * load<Narrow<T>>(initial_.k, small_row(), r, work_.head, column);
      const float* mimo_v = Weights(p_.weights, p_.shape, work_.head).channels(Weights::kMimoV, r) + channel();
#pragma unroll
      for (int i = 0; i < kOwn; ++i) keys[i] = fmaf(key, mimo_v[4 * i], keys[i]);
    }
    const int64_t first = initial_.v.offset(work_.state_row, work_.head, channel());
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t v = 4 * i < channels ? fetch<Narrow<T>>(initial_.v, first + 4 * i * initial_.v.stride[2]) : 0;
      x[i] = fmaf(keys[i], decode<Narrow<T>>(initial_.v, v), x[i]);
    }
  }

  __device__ __forceinline__ float initial_angle(int angle) const {
    return work_.resumed ? *initial_.angle.at<float>(small_row(), work_.head, angle) : 0;
  }

  __device__ __forceinline__ int64_t phase_at_cut(int cut, int angle) const {
    return work_.at_cut(cut) * angle_pitch(p_.shape.d_state) + angle;
  }

  __device__ __forceinline__ void read_phase(int angle, bool from_cut) const {
    Phase phase = 0;
    if (angle < p_.shape.angles && !goes_backwards(p_)) {
      phase = from_cut ? to_phase(p_.cuts.phases[phase_at_cut(work_.cut_before, angle)])
                       : phase_step<float>(precise_plain_rate(initial_angle(angle)), 1);
    }
    shared_.phases[angle / kBlockAngles][angle % kBlockAngles] = phase;
  }

  __device__ __forceinline__ void write_phase(int angle, bool to_cut) const {
    const float turns = to_turns(shared_.phases[angle / kBlockAngles][angle % kBlockAngles]);
    if (to_cut) {
      (work_.summary ? p_.cuts.phase_sums : p_.cuts.phases)[phase_at_cut(work_.cut_after, angle)] = turns;
    } else if (final_.angle && work_.slice == 0) {
      *final_.angle.at<float>(work_.final_row, work_.head, angle) =
          work_.steps > 0 ? to_state_angle(turns) : initial_angle(angle);
    }
  }

  // The last raw value. An empty sequence keeps the key and the value that it came with.
  __device__ __forceinline__ void write_last_token() const {
    const Sequence& sequence = work_.sequence;
    const int thread = threadIdx.x, channel = kChannels * work_.slice + thread;
    if (thread < kChannels && channel < p_.shape.headdim) {
      float value = 0;
      if (work_.steps > 0) {
        value = *p_.in.v.at<T>(sequence.row, sequence.end - 1, 0, work_.head, channel);
      } else if (work_.resumed) {
        value = load<Narrow<T>>(initial_.v, work_.state_row, work_.head, channel);
      }
      store<Narrow<T>>(value, final_.v, work_.final_row, work_.head, channel);
    }
    if (work_.steps > 0 || work_.slice > 0 || thread >= p_.shape.d_state) return;
#pragma unroll 1
    for (int r = 0; r < p_.shape.rank; ++r) {
      const float key = work_.resumed ? load<Narrow<T>>(initial_.k, small_row(), r, work_.head, thread) : 0;
      store<Narrow<T>>(key, final_.k, work_.final_row, r, work_.head, thread);
    }
  }

  const SweepParams& p_;
  const StateViews &initial_ = p_.boundary.initial, &final_ = p_.boundary.final;
  SweepMemory<T>& shared_ = SweepMemory<T>::get();
  const Work& work_ = shared_.work;
  Panel<float>& staged_ = shared_.stages[0].result;
};

}  // namespace mamba3::portable
