#include "mamba3/portable/spec.h"

#include "mamba3/scan/path.h"

namespace mamba3::portable {
namespace {

Obstacle obstacle(Op, const Shape& shape, const Device& device) { return common_obstacle(shape, device); }

SweepSpec sweep(const Shape& shape, const Device& device) {
  const int card = 100 * device.major + 10 * device.minor;
  return {.tile_cost = 3,
          .shared_bytes = shared_bytes(element_bytes(shape)),
          // The sweep over more than two panels needs all of an SM's registers.
          .resident_blocks = panels(shape) > 2 ? 1 : resident_blocks(card, element_bytes(shape))};
}

// A layer is a panel, and each makes its own columns of dq and dk.
BackwardSpec backward(const Shape& shape, const Device&) {
  return {.layers = panels(shape),
          .key_layers = 1,
          .record_bytes = record_bytes(shape, true),
          .stateless_record_bytes = record_bytes(shape, false),
          .staged_bytes = kRows * kChannels * element_bytes(shape),
          .longest_span = kLongestSpan,
          .widens_under_norm = true};
}

View<5> take_rows(Arena& arena, const Shape& shape, int heads, DType dtype) {
  const int64_t P = padded_channels(shape), rank = heads * P, token = shape.rank * rank, row = shape.seqlen * token;
  return {arena.take<char>(shape.batch * row * bytes_of(dtype)), {row, token, rank, P, 1}, element_of(dtype)};
}

float* take_weights(Arena& arena, const Shape& shape) {
  return arena.take<float>(int64_t{shape.heads} * weight_count(shape));
}

Staging take_forward_staging(Arena& arena, const Shape& shape, const Device& device, const Split&,
                             const ForwardNeeds& needs) {
  Staging staging{take_weights(arena, shape)};
  if (slices(shape) > 1 && needs.norm) {
    staging.y = take_rows(arena, shape, shape.heads, DType::kFloat32);
    staging.span = choose_span(shape, shape.heads, device, kLongestSpan);
  }
  if (slices(shape) > 1 && needs.in_place) {
    const int64_t H = shape.heads, R = shape.rank, N = shape.d_state, A = shape.angles;
    staging.angle = {arena.take<float>(shape.sequences * H * A), {H * A, A, 1}};
    staging.k = {arena.take<float>(shape.sequences * R * H * N), {R * H * N, H * N, N, 1}};
  }
  return staging;
}

// dY takes the place of Y, unless the norm needs Y in float32.
Staging take_backward_staging(Arena& arena, const Shape& shape, const BackwardSchedule& schedule,
                              const BackwardNeeds& needs) {
  const View<5> dy = take_rows(arena, shape, schedule.round_heads, shape.dtype);
  const bool y_is_wider = needs.norm && shape.dtype != DType::kFloat32;
  const View<5> y = y_is_wider ? take_rows(arena, shape, schedule.round_heads, DType::kFloat32) : dy;
  return {take_weights(arena, shape), y, dy, schedule.span};
}

}  // namespace

const PathSpec kSpec{"portable", obstacle, sweep, backward, take_forward_staging, take_backward_staging};

}  // namespace mamba3::portable
