#include "mamba3/fragments/spec.h"

#include <algorithm>

#include "mamba3/portable/spec.h"
#include "mamba3/scan/path.h"

namespace mamba3::fragments {
namespace {

constexpr int kReservedSharedBytes = 1024;  // by the driver, for each block

// No caller reads these words: the panel kernels then serve the call, under the same name.
Obstacle obstacle(Op, const Shape& s, const Device& device) {
  if (const Obstacle common = common_obstacle(s, device)) return common;
  if (element_bytes(s) != 2 || panels(s) > kMostPanels) return "needs 16-bit inputs, and a d_state up to 128";
  return std::nullopt;
}

SweepSpec sweep(const Shape& shape, const Device& device) {
  const int bytes = sweep_shared_bytes(padded_rank(shape));
  return {
      .tile_cost = 1.5,
      .shared_bytes = bytes,
      .resident_blocks = std::min(kMostResidentBlocks, shared_bytes_per_sm(device) / (bytes + kReservedSharedBytes)),
      .bundle_size = kBundleSize};
}

// A layer is a panel of a slice.
BackwardSpec backward(const Shape& shape, const Device&) {
  return {.layers = panels(shape) * slices(shape),
          .key_layers = slices(shape),
          .record_bytes = record_bytes(shape, true),
          .stateless_record_bytes = record_bytes(shape, false),
          .may_finish_keys = true,
          .sums_biases_by_pair = true,
          .widens_under_norm = true};
}

// The rates fill whole tiles. With few heads or very short sequences that would be much memory for little gain.
Arranged take_arranged(Arena& arena, const Shape& shape) {
  const int64_t rates = tile_count(shape) * turned_panels(shape) * kBlockAngles * tile_tokens(shape);
  const int64_t y_bytes = shape.batch * shape.seqlen * shape.heads * padded_channels(shape) * element_bytes(shape);
  const bool is_small = int64_t{sizeof(float)} * rates <= std::max<int64_t>(1 << 20, y_bytes / 8);
  return {arena.take<float>(int64_t{shape.heads} * slices(shape) * weight_count(padded_rank(shape))),
          rates > 0 && is_small ? arena.take<float>(rates) : nullptr};
}

// A head of several slices borrows from the panel kernels: the gate kernel for a norm, and a snapshot of a pool.
Staging take_forward_staging(Arena& arena, const Shape& shape, const Device& device, const Split& split,
                             const ForwardNeeds& needs) {
  const bool joins_slices = slices(shape) > 1 && (needs.norm || needs.in_place);
  Staging staging = joins_slices ? portable::kSpec.take_forward_staging(arena, shape, device, split, needs) : Staging{};
  staging.arranged = take_arranged(arena, shape);
  return staging;
}

Staging take_backward_staging(Arena& arena, const Shape& shape, const BackwardSchedule& schedule,
                              const BackwardNeeds& needs) {
  const int64_t records = schedule.tiles * schedule.round_heads * slices(shape);
  return {.arranged = take_arranged(arena, shape),
          .norm_sums = needs.norm && slices(shape) > 1 ? arena.take<float>(records * kNormSums) : nullptr};
}

}  // namespace

const PathSpec kSpec{
    "portable", obstacle, sweep, backward, take_forward_staging, take_backward_staging, /*moves_whole_vectors=*/true};

}  // namespace mamba3::fragments
