// The choice of path for a call. Plain C++ without CUDA or torch, so every build has it and it needs no GPU to test.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "mamba3/shape.h"

namespace mamba3 {

inline std::string capability_of(const Device& device) {
  return std::to_string(device.major) + "." + std::to_string(device.minor);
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
