// The sizes of the hopper path. Plain C++: the planner and the kernels share it.
#pragma once

#include "mamba3/scan/geometry.h"

namespace mamba3::hopper {

using namespace scan;

extern const PathSpec kSpec;
extern const Path kPath;  // only in a CUDA build

constexpr int kSharedBytes = 227 * 1024;  // a block has an SM to itself
constexpr int kBundleSize = 32;           // the most items that a block of a sweep takes
constexpr int kMaxAngles = angle_pitch(128);

// Of the template's R.
constexpr int record_bytes(int rank, bool with_states) {
  const int small_parts = ceil_div(4 * kRows * rank + 6 * 4 * kRows / rank, 128) * 128;
  return 2 * kChannels * kRows + with_states * small_parts;
}
constexpr int state_bytes(const Shape& shape) { return 2 * kChannels * padded_columns(shape); }

// Of a block of the gradient kernel, as its shared memory allows.
constexpr int most_gradient_tiles(int rank) { return rank == 1 ? 4 : 16; }

// Of a block of the gradient kernel, which has the registers to turn only one of them.
constexpr int gradient_panels(const Shape& shape) { return angle_blocks(shape) > 1 ? 1 : panels(shape); }

}  // namespace mamba3::hopper
