// The sizes of a call and of a card. Every kernel includes this, and <string> here would add seconds to each one's
// build.
#pragma once

#include <cstdint>

#include "common/dtype.h"

namespace mamba3 {

enum class Op { kForward, kBackward, kStep };

struct Shape {
  int64_t batch, seqlen;
  int64_t sequences;  // equals batch unless packed
  bool packed;        // the sequences lie end to end along seqlen, and batch is 1
  int heads, groups, headdim, d_state, angles, rank;
  DType dtype;
};

struct Device {
  int major, minor, sm_count;  // major 0: the CPU, or a build without CUDA kernels
};

// Of all the blocks on an SM together.
constexpr int shared_bytes_per_sm(const Device& device) {
  return 1024 * (device.major == 9 || device.major == 10 ? 228 : device.major == 8 && device.minor == 0 ? 164 : 100);
}

}  // namespace mamba3
