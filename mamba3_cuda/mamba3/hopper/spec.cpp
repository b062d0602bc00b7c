#include "mamba3/hopper/spec.h"

#include "mamba3/portable/spec.h"
#include "mamba3/scan/path.h"

namespace mamba3::hopper {
namespace {

using std::to_string;

// Names every change that the call would need. A step needs only the card.
Obstacle obstacle(Op op, const Shape& s, const Device& device) {
  if (device.major == 0) return common_obstacle(s, device);
  std::string needs;
  const auto require = [&](bool holds, const std::string& what) {
    if (!holds) needs += (needs.empty() ? "needs " : "; and ") + what;
  };
  require(device.major == 9 && device.minor == 0, "compute capability 9.0, not " + capability_of(device));
  if (op == Op::kStep) return needs.empty() ? common_obstacle(s, device) : needs;
  require(s.dtype == DType::kBFloat16 || s.dtype == DType::kFloat16, "bfloat16 or float16 inputs");
  require(s.d_state <= 128, "d_state up to 128, not " + to_string(s.d_state));
  require(s.headdim <= 128, "headdim up to 128, not " + to_string(s.headdim));
  return needs.empty() ? std::nullopt : Obstacle(needs);
}

SweepSpec sweep(const Shape&, const Device&) {
  return {.tile_cost = 1,
          .shared_bytes = kSharedBytes,
          .resident_blocks = 1,
          .sweeps_leftovers_apart = true,
          .starts_early = true,
          .bundle_size = kBundleSize};
}

// A layer is the panels of one slice that a block takes.
BackwardSpec backward(const Shape& shape, const Device&) {
  return {.layers = panels(shape) / gradient_panels(shape) * slices(shape),
          .key_layers = slices(shape),
          .record_bytes = record_bytes(padded_rank(shape), true),
          .stateless_record_bytes = record_bytes(padded_rank(shape), false),
          .state_bytes = state_bytes(shape),
          .longest_run = most_gradient_tiles(shape.rank),
          .may_finish_keys = true,
          .sums_biases_by_pair = true,
          .reads_strand_weights = true};
}

bool can_squash_ahead(const Shape& shape) { return shape.angles > 0 && angle_blocks(shape) == 1 && shape.heads >= 16; }

// At rank 1 the launch costs about as much as it saves on 1,500 tokens. Other ranks were not measured.
float* take_rates(Arena& arena, const Shape& shape, const Split& split, bool are_wanted) {
  const bool pays = (split.time - kWaveCost) * tile_tokens(shape) >= 1536 && can_squash_ahead(shape);
  return are_wanted && pays ? arena.take<float>(shape.batch * shape.seqlen * kBlockAngles) : nullptr;
}

// A head of two slices borrows from the panel kernels the snapshot of a pool.
Staging take_forward_staging(Arena& arena, const Shape& shape, const Device& device, const Split& split,
                             const ForwardNeeds& needs) {
  const bool takes_snapshot = slices(shape) > 1 && needs.in_place;
  Staging staging = takes_snapshot
                        ? portable::kSpec.take_forward_staging(arena, shape, device, split, {.in_place = true})
                        : Staging{};
  staging.rates = take_rates(arena, shape, split, needs.squashes_shared_angles);
  return staging;
}

Staging take_backward_staging(Arena& arena, const Shape& shape, const BackwardSchedule& schedule,
                              const BackwardNeeds& needs) {
  return {.rates = take_rates(arena, shape, schedule.split, needs.squashes_shared_angles)};
}

}  // namespace

const PathSpec kSpec{
    "hopper", obstacle, sweep, backward, take_forward_staging, take_backward_staging, /*moves_whole_vectors=*/true};

}  // namespace mamba3::hopper
