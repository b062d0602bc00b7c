// The sizes of the hopper path. Plain C++: the planner and the kernels share it.
#pragma once

#include "mamba3/scan/geometry.h"

namespace mamba3::hopper {

using namespace scan;

extern const PathSpec kSpec;
extern const Path kPath;  // only in a CUDA build

constexpr int kSharedBytes = 227 * 1024;  // a block has an SM to itself
constexpr int kMaxAngles = angle_pitch(128);

constexpr int record_bytes(int d_state, bool with_states) {
  return 2 * kChannels * (kRows + with_states * 2 * d_state);
}

// A tile's bias gradient comes in a part for each rank or each warp, whichever are more.
constexpr int bias_parts(int rank) { return rank > 4 ? rank : 4; }

}  // namespace mamba3::hopper
