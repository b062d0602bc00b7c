// The sizes of the panel kernels: the portable path for float32, and for N above 128. Plain C++: the planner and the
// kernels share it.
#pragma once

#include "mamba3/scan/geometry.h"

namespace mamba3::portable {

using namespace scan;

extern const PathSpec kSpec;
extern const Path kPath;  // only in a CUDA build

constexpr int kThreads = 256;

// Whatever the shape. Two blocks of the 16-bit kernels fit an A100's SM, and one of any fits the 99 KB of a consumer
// card.
constexpr int shared_bytes(int element_bytes) { return element_bytes == 4 ? 101376 : 81 * 1024; }

// Blocks that run side by side on an SM, as its shared memory allows. `card` is as __CUDA_ARCH__ has it.
constexpr int resident_blocks(int card, int element_bytes) {
  const bool has_228_kb = card / 100 == 9 || card / 100 == 10, has_164_kb = card == 800;
  return has_228_kb || (has_164_kb && element_bytes == 2) ? 2 : 1;
}

// S and dS of a tile, a panel after another.
constexpr int record_bytes(const Shape& shape, bool with_states) {
  return with_states * 2 * kChannels * padded_columns(shape) * element_bytes(shape);
}

// Floats in a head's Weights.
constexpr int weight_count(const Shape& shape) {
  return 2 * shape.rank * padded_columns(shape) + (3 * shape.rank + 1) * padded_channels(shape);
}

// The most tokens that a block of the gate kernels takes.
constexpr int kLongestSpan = 128;

}  // namespace mamba3::portable
