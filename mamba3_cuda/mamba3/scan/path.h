// All that the planner and the schedule know of a GPU path. Plain C++: each path's spec.cpp fills one in.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "mamba3/plan.h"
#include "mamba3/scan/schedule.h"

namespace mamba3::scan {

// What a call lacks, worded to follow a path's name: "needs ...". Empty if the path serves it.
using Obstacle = std::optional<std::string>;

// What stands in the way of every kernel.
inline Obstacle common_obstacle(const Shape& shape, const Device& device) {
  if (device.major == 0) return "needs a CUDA device and a build with CUDA kernels";
  if (device.major < 8) return "needs compute capability 8.0 or later, not " + capability_of(device);
  if (shape.dtype == DType::kFloat64) return "needs bfloat16, float16 or float32 inputs";
  return std::nullopt;
}

// How a path's sweep takes up the card.
struct SweepSpec {
  double tile_cost;  // in the schedule's unit of time
  int shared_bytes;
  int resident_blocks;          // on an SM; also of the gradient kernel
  bool sweeps_leftovers_apart;  // a forward may have two Portions
  bool starts_early;            // as in Grid, and so do the kernels of scan/ around it
  int bundle_size = 1;          // the most items that a block can take
};

// How a path's backward divides its work, and what it keeps. BackwardSchedule explains the first two.
struct BackwardSpec {
  int layers, key_layers;
  int record_bytes, stateless_record_bytes;   // of a strand's tile: if the gradient kernel will run, and if not
  int state_bytes;                            // of S or dS, if they are RecordedStates and not in the record
  int staged_bytes;                           // of a strand's tile, beside its record
  int longest_span;                           // of the gate kernels; 0 if the sweep does their work
  int longest_run;                            // of tiles in a block of the gradient kernel; 0 if it takes one
  bool may_finish_keys, sums_biases_by_pair;  // as in BackwardSchedule
  bool reads_strand_weights;                  // its gradient kernel does, so the opening kernel lays them out
  bool widens_under_norm;                     // bfloat16 operands would miss the bound, so it takes float32 copies
};

struct PathSpec {
  std::string_view name;
  Obstacle (*obstacle)(Op op, const Shape& shape, const Device& device);
  SweepSpec (*sweep)(const Shape& shape, const Device& device);
  BackwardSpec (*backward)(const Shape& shape, const Device& device);
  // The buffers that only this path has. `split` is that of the first Portion.
  Staging (*take_forward_staging)(Arena& arena, const Shape& shape, const Device& device, const Split& split,
                                  const ForwardNeeds& needs);
  Staging (*take_backward_staging)(Arena& arena, const Shape& shape, const BackwardSchedule& schedule,
                                   const BackwardNeeds& needs);
  // It moves rows 16 bytes at a time. So the binding pads to whole_vectors, with zeros, every row and, unless pairs are
  // interleaved, each half of q and k.
  bool moves_whole_vectors = false;
};

}  // namespace mamba3::scan
