// How the hopper kernels cut up a call, and the workspace that takes. Plain C++: the planner and the launchers share it.
#pragma once

#include <cstdint>

#include "common/view.h"
#include "mamba3/plan.h"

namespace mamba3::hopper {

constexpr int kRows = 64;      // of a tile: ranks times tokens, ranks outermost
constexpr int kChannels = 64;  // a head is scanned in slices of this many channels; a strand is one slice of one head
constexpr int kMaxAngles = 64;
constexpr int kSharedBytes = 227 * 1024;  // a block has an SM to itself

constexpr int tile_tokens(const Shape& shape) { return kRows / shape.rank; }
constexpr int slices(const Shape& shape) { return shape.headdim / kChannels; }

// A sequence is cut after `lead_tiles`, and then after every `segment_tiles`. The scan then takes three launches:
//   1. each lead is scanned in full, while each later segment is summarised: its end state, starting from zero;
//   2. the summaries are chained into the true state at each cut;
//   3. the later segments are scanned in full.
struct Split {
  int lead_tiles, segment_tiles;
  int cuts_per_row;  // of the batch; for packed sequences an upper bound. 0: nothing is cut.
  int cuts;
};

Split choose_split(const Shape& shape, int heads, const Device& device);

// Hands out the parts of a workspace. With a null base it only adds up their sizes.
class Arena {
 public:
  explicit Arena(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  template <class T>
  T* take(int64_t count) {
    T* part = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += ceil_div<int64_t>(count * sizeof(T), 256) * 256;
    return part;
  }

  int64_t used() const { return used_; }

 private:
  char* base_;
  int64_t used_ = 0;
};

// Indexed by cut, then strand. Phases are in turns, and decays are base-2 logarithms.
struct CutBuffers {
  float* states;      // kChannels x N: the summary of the segment before the cut, then the state at the cut
  float* phases;      // kMaxAngles, at the cut
  float* phase_sums;  // kMaxAngles, over the segment before the cut
  float* decay_sums;  // over the segment before the cut
};

CutBuffers take_cut_buffers(Arena& arena, const Shape& shape, int heads, const Split& split);

}  // namespace mamba3::hopper
