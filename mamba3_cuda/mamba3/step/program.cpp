#include "mamba3/step/program.h"

#include <initializer_list>

namespace mamba3::step {
namespace {

// An input with its axes named. Strides are in elements, and 0 for an axis that it lacks.
struct Source {
  const void* data;
  Element element;
  int64_t sequence, head, token, row, last;
};

Source source_of(Input input, const StepParams& p) {
  const auto rows = [](const Rows& x) -> Source {
    return {x.data, x.element, x.stride[0], x.stride[3], x.stride[1], x.stride[2], x.stride[4]};
  };
  const auto per_sequence = [](const View<3>& x) -> Source {
    return {x.data, x.element, x.stride[0], x.stride[1], 0, 0, x.stride[2]};
  };
  const auto per_rank = [](const View<3>& x) -> Source {
    return {x.data, x.element, 0, x.stride[0], 0, x.stride[1], x.stride[2]};
  };
  const auto per_head = [](const View<2>& x) -> Source {
    return {x.data, x.element, 0, x.stride[0], 0, 0, x.stride[1]};
  };
  const View<4>&k = p.pool.k, &angles = p.in.angles;
  switch (input) {
    case kPreviousK:
      return {k.data, k.element, k.stride[0], k.stride[2], 0, k.stride[1], k.stride[3]};
    case kPreviousV:
      return per_sequence(p.pool.v);
    case kPhase:
      return per_sequence(p.pool.angle);
    case kQ:
      return rows(p.in.q);
    case kK:
      return rows(p.in.k);
    case kV:
      return rows(p.in.v);
    case kZ:
      return rows(p.in.z);
    case kAngles:
      return {angles.data, angles.element, angles.stride[0], angles.stride[2], angles.stride[1], 0, angles.stride[3]};
    case kQBias:
      return per_rank(p.in.q_bias);
    case kKBias:
      return per_rank(p.in.k_bias);
    case kMimoV:
      return per_rank(p.in.mimo_v);
    case kMimoZ:
      return per_rank(p.in.mimo_z);
    case kMimoO:
      return per_rank(p.in.mimo_o);
    case kNormWeight:
      return per_head(p.in.norm_weight);
    case kD:
      return per_head(p.in.D);
    case kAdt:
      return per_sequence(p.in.adt);
    case kDt:
      return per_sequence(p.in.dt);
    default:
      return per_sequence(p.in.trap);
  }
}

int bytes_of(Element element) { return element == Element::kFloat32 ? 4 : 2; }

// Whether every row is whole, aligned vectors.
bool has_vectors(const Source& x, int length) {
  const int64_t elements = x.sequence | x.head | x.token | x.row | length;
  return x.last == 1 && (reinterpret_cast<uintptr_t>(x.data) | elements * bytes_of(x.element)) % kVectorBytes == 0;
}

Copy copy_of(Input input, const Source& x, const Extent& extent, int offset) {
  const int size = bytes_of(x.element);
  const int piece = has_vectors(x, extent.length) ? kVectorBytes / size : 1;
  return {.data = static_cast<const char*>(x.data),
          .sequence_stride = x.sequence * size,
          .head_stride = x.head * size,
          .token_stride = x.token * size,
          .row_stride = x.row * size,
          .piece_stride = x.last * piece * size,
          .to = static_cast<uint32_t>(offset),
          .pitch = static_cast<uint16_t>(extent.pitch() * size),
          .count = static_cast<uint16_t>(input == kD && x.last == 0 ? 1 : extent.length / piece),
          .rows = static_cast<uint16_t>(extent.rows),
          .piece_bytes = static_cast<uint16_t>(piece * size),
          .by_slot = input < kQ,
          .by_group = input == kQ || input == kK};
}

}  // namespace

Program::Program(const StepParams& p)
    : geometry(p.shape),
      heads(p.shape.heads),
      group_heads(p.shape.heads / p.shape.groups),
      headdim(p.shape.headdim),
      d_state(p.shape.d_state),
      angles(p.shape.angles),
      rank(p.shape.rank),
      tokens(p.shape.seqlen),
      key_pitch(extent_of(kK, p.shape).pitch()),
      channel_pitch(extent_of(kV, p.shape).pitch()),
      rows(p.rows),
      stores_every_token(p.stores_every_token),
      skip_per_channel(p.in.D.stride[1] != 0),
      options(p.options),
      slots(p.slots),
      seed(p.seed),
      out_slots(p.out_slots),
      pool(p.pool),
      y(p.y) {
  const View<4>& ssm = pool.ssm;
  ssm_has_vectors =
      has_vectors({ssm.data, ssm.element, ssm.stride[0], ssm.stride[1], 0, ssm.stride[2], ssm.stride[3]}, d_state);
  int offset = geometry.inputs_offset();
  for (int index = 0; index < kInputCount; ++index) {
    const Input input = static_cast<Input>(index);
    const Source source = source_of(input, p);
    const Extent extent = extent_of(input, p.shape);
    if (input == kQ) token_copies_begin = copy_count;
    if (input == kQBias) token_copies_end = copy_count;
    if (!source.data) continue;
    landings[input] = {offset, bytes_of(source.element)};
    copies[copy_count++] = copy_of(input, source, extent, offset);
    offset += extent.bytes();
  }
}

}  // namespace mamba3::step
