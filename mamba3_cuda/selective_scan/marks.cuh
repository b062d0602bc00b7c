// A thread's view of the marks of a tile.
#pragma once

#include "selective_scan/runs.cuh"

namespace mamba3::selective {

__device__ __forceinline__ uint32_t of_own_run(uint64_t tokens) {
  return static_cast<uint32_t>(tokens >> own_run() * kRun) & ((1u << kRun) - 1);
}

__device__ __forceinline__ void keep_tokens(Run& run, uint32_t kept) {
  for_tokens([&](int t) { run[t] = kept >> t & 1 ? run[t] : 0.f; });
}

// One element of the states of packed sequences, which are (n, dim, N) in float32.
struct Cell {
  int sequence, channel, state;

  __device__ __forceinline__ float& of(const View<3>& states) const {
    return *states.at<float>(sequence, channel, state);
  }
};

// By default nothing is marked, and the compiler removes all that depends on it.
class Marks {
 public:
  Marks() = default;

  __device__ __forceinline__ explicit Marks(const TileMarks& tile) : sequences_(tile.sequence + own_run() * kRun) {
    const TokenSets sets = tile.sets;
    any_ = (sets.starts | sets.closes) != 0;
    starts_ = of_own_run(sets.starts), outside_ = of_own_run(sets.outside);
    ends_ = ptx::opaque(of_own_run(sets.opens) | of_own_run(sets.closes) << kRun);
  }

  // In the whole tile, so the same for all threads.
  __device__ __forceinline__ bool any() const { return any_; }

  // The rest are about this thread's run.
  __device__ __forceinline__ bool has_start() const { return starts_ != 0; }
  __device__ __forceinline__ bool starts(int t) const { return starts_ >> t & 1; }
  __device__ __forceinline__ bool has_outside() const { return outside_ != 0; }

  __device__ __forceinline__ void clear_outside(Run& run) const {
    if (has_outside()) keep_tokens(run, ~outside_);
  }

  // Call `visit(t, cell)` for state n of each sequence that opens or closes at t, unless `states` is absent.
  template <class Visit>
  __device__ __forceinline__ void for_opening(const View<3>& states, const Counts& c, const Strip& strip, int n,
                                              Visit visit) const {
    for_cells(states ? ends_ % (1u << kRun) : 0, c, strip, n, visit);
  }
  template <class Visit>
  __device__ __forceinline__ void for_closing(const View<3>& states, const Counts& c, const Strip& strip, int n,
                                              Visit visit) const {
    for_cells(states ? ends_ >> kRun : 0, c, strip, n, visit);
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_cells(uint32_t tokens, const Counts& c, const Strip& strip, int n,
                                            Visit visit) const {
    if (tokens != 0 && own_channel() < strip.channels && n < c.d_state) {
      for_tokens([&](int t) {
        if (tokens >> t & 1) visit(t, Cell{sequences_[t], strip.first_channel + own_channel(), n});
      });
    }
    __syncwarp();
  }

  const int* sequences_ = nullptr;
  uint32_t starts_ = 0, outside_ = 0;
  uint32_t ends_ = 0;  // opens, and closes above them: the backward has no register to spare
  bool any_ = false;
};

template <bool kDocuments>
__device__ __forceinline__ Marks marks_of(const Arranged& arranged, const Counts& c, const Strip& strip, int tile) {
  return kDocuments ? Marks(arranged.marks[strip.marks(c, tile)]) : Marks();
}

// Whether states enter and leave at the ends of the rows, and not at the tokens that open and close sequences.
template <bool kDocuments>
__device__ __forceinline__ bool rows_have_states(const Packing& packing) {
  return !kDocuments || !packing.cu_seqlens;
}

}  // namespace mamba3::selective
