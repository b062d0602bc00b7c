// The choice of path for a call. Plain C++ without CUDA or torch, so every build has it and it needs no GPU to test.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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

inline std::string capability_of(const Device& device) {
  return std::to_string(device.major) + "." + std::to_string(device.minor);
}

// Of all the blocks on an SM together.
constexpr int shared_bytes_per_sm(const Device& device) {
  return 1024 * (device.major == 9 || device.major == 10 ? 228 : device.major == 8 && device.minor == 0 ? 164 : 100);
}

struct Plan {
  std::string_view path;
  int chunk_size;  // tokens per tile
  int64_t segments, shared_bytes, workspace_bytes;
  std::string reason;
  int64_t checkpoint_bytes = 0;  // that a forward would keep for this backward
};

// Throws std::invalid_argument, saying why, if the shape is illegal.
void check_limits(const Shape& shape);

// From the slowest to the fastest.
std::vector<std::string_view> path_names();

// Throws std::invalid_argument, saying why, if the shape is illegal or the forced path cannot serve it.
Plan plan(Op op, const Shape& shape, const Device& device, std::optional<std::string_view> forced);

}  // namespace mamba3
