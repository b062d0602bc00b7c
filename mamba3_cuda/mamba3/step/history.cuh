// A head's ring as a block sees it: where its entries are, and what they weigh in the state after the newest of them.
#pragma once

#include <array>

#include "mamba3/step/shared.cuh"

namespace mamba3::step {

// Neighbouring entries, counted by their age from the newest.
struct Span {
  unsigned newest, count;

  // The tokens from `begin` to `end`, and the one before them.
  static __device__ __forceinline__ Span of(const RingProgram& r, unsigned begin, unsigned end) {
    return {r.capacity.remainder(end), end - begin + 1};
  }

  __device__ __forceinline__ unsigned entry(const RingProgram& r, unsigned age) const {
    return min(newest - age, newest - age + r.layout.capacity);
  }

  // An age past the oldest gets the oldest.
  __device__ __forceinline__ unsigned entry_within(const RingProgram& r, unsigned age) const {
    return entry(r, min(age, count - 1));
  }

  __device__ __forceinline__ Span with_later(const RingProgram& r, unsigned tokens) const {
    return {min(newest + tokens, newest + tokens - r.layout.capacity), count + tokens};
  }
};

// If shared memory has room, it mirrors the entries at the same offsets. They are then read there, and written twice.
class History {
 public:
  __device__ __forceinline__ History(const RingProgram& ring, Slot slot, unsigned head)
      : r_(ring), start_(reinterpret_cast<char*>(ring.entries.at<int32_t>(slot.index, head))) {}

  __device__ __forceinline__ RingHeader& header() const { return *reinterpret_cast<RingHeader*>(start_); }

  __device__ __forceinline__ char* stored(unsigned offset) const { return start_ + RingLayout::kLine + offset; }

  __device__ __forceinline__ float* phases(unsigned entry) const {
    return reinterpret_cast<float*>(stored(r_.layout.entries() + entry * r_.layout.phase));
  }

  template <class Value>
  __device__ __forceinline__ const Value* at(unsigned entry, unsigned offset) const {
    offset += entry * r_.layout.entry;
    return reinterpret_cast<const Value*>(r_.is_mirrored ? shared + r_.mirror + offset : stored(offset));
  }

  template <class Value>
  __device__ __forceinline__ void put(unsigned entry, unsigned offset, Value value) const {
    offset += entry * r_.layout.entry;
    *reinterpret_cast<Value*>(stored(offset)) = value;
    if (r_.is_mirrored) *reinterpret_cast<Value*>(shared + r_.mirror + offset) = value;
  }

  // The usual instances fill a new entry in the mirror alone, and `publish` stores it by whole vectors.
  template <class Value>
  __device__ __forceinline__ void stage(const Program& p, unsigned entry, unsigned offset, Value value) const {
    if (!p.fills_warps) return put(entry, offset, value);
    *reinterpret_cast<Value*>(shared + r_.mirror + entry * r_.layout.entry + offset) = value;
  }

  // After a barrier. Their entries are shorter than a vector for each thread.
  __device__ __forceinline__ void publish(unsigned thread, unsigned entry) const {
    const unsigned offset = entry * r_.layout.entry + thread * kVectorBytes;
    if (thread * kVectorBytes >= r_.layout.entry) return;
    *reinterpret_cast<uint4*>(stored(offset)) = *reinterpret_cast<const uint4*>(shared + r_.mirror + offset);
  }

  // They can be read after ptx::wait_for_copies and a barrier.
  __device__ __forceinline__ void start_copies(const Program& p, Span span) const {
    if (!r_.is_mirrored) return;
    const unsigned first = span.entry(r_, span.count - 1) * r_.layout.entry, end = first + span.count * r_.layout.entry;
#pragma unroll 1
    for (unsigned i = first + threadIdx.x * kVectorBytes; i < end; i += block_threads(p) * kVectorBytes) {
      const unsigned offset = min(i, i - r_.layout.entries());
      ptx::copy_async<kVectorBytes>(shared + r_.mirror + offset, stored(offset));
    }
  }

  // At position 0, the State's own k and v become the entry before the first token.
  template <class T>
  __device__ __forceinline__ void begin(const Program& p, Slot slot, unsigned head) const {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < p.rank * p.d_state; i += block_threads(p)) {
      const unsigned rank = i / p.d_state, column = i % p.d_state;
      put(0, rank * r_.layout.key + column * sizeof(T), T(load<T>(p.pool.k, slot.index, rank, head, column)));
    }
#pragma unroll 1
    for (unsigned row = threadIdx.x; row < p.headdim; row += block_threads(p)) {
      put(0, r_.layout.values + row * sizeof(T), T(load<T>(p.pool.v, slot.index, head, row)));
    }
  }

 private:
  const RingProgram& r_;
  char* const start_;
};

// The state after a span's newest token is `decay` times the one after its oldest, plus each entry's V K' by a weight.
template <class T>
class Weights {
  static_assert(kMaxWindow + kMaxDraft <= 32, "a lane for each age");

 public:
  // For a whole warp. Log decays are summed from the newest token back, so that one of -inf forgets only its past.
  __device__ __forceinline__ Weights(const RingProgram& r, const History& history, Span span, unsigned age)
      : r_(r), history_(history), span_(span) {
    const unsigned oldest = span.count - 1;
    const EntryScalars scalars = *history.at<EntryScalars>(span.entry_within(r, age), r.layout.scalars);
    float log_decay = __shfl_up_sync(kAllLanes, scalars.log_decay, 1);
    float weight = __shfl_up_sync(kAllLanes, scalars.previous_weight, 1);
    if (age == 0) log_decay = weight = 0.f;
    if (age < oldest) weight += scalars.own_weight;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) log_decay = ptx::add_lane_below(log_decay, distance);
    const float own_decay = exp(static_cast<Precise<T>>(log_decay));
    own = age <= oldest ? own_decay * weight : 0.f;
    decay = __shfl_sync(kAllLanes, own_decay, oldest);
  }

  // For a whole warp. The left operand of a product: v at the thread's two rows, of the entry of this age and of the
  // next, times their weights and the rows' shares. Entries that do not exist repeat one that does, and weigh nothing.
  __device__ __forceinline__ void weigh(const Program& p, const Place& at, unsigned age, std::array<float, 2> shares,
                                        float (&values)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const T* const v = history_.at<T>(span_.entry_within(r_, age + i), r_.layout.values);
      const float weight = __shfl_sync(kAllLanes, own, age + i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        values[2 * i + half] = to_operand<T>(static_cast<float>(v[at.row_within(p, half)]) * weight * shares[half]);
      }
    }
  }

  float decay;
  float own;  // of the entry whose age is the lane

 private:
  const RingProgram& r_;
  const History& history_;
  const Span span_;
};

}  // namespace mamba3::step
