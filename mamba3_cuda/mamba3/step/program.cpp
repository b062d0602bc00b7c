#include "mamba3/step/program.h"

#include <algorithm>

namespace mamba3::step {
namespace {

// How far the prefetch runs ahead. On an H100, 16 to 40 KB are alike; at 128 KB, L2 drops lines before they are read.
constexpr int kPrefetchBytesPerSm = 32 * 1024;
constexpr int kEarlyBlocksPerSm = 4;

// An input with its axes named. Strides are in elements, and 0 for an axis that it lacks.
struct Strided {
  const void* data;
  Element element;
  int64_t sequence, head, token, row, last;
};

Strided source_of(Input input, const StepParams& p) {
  const auto rows = [](const Rows& x) -> Strided {
    return {x.data, x.element, x.stride[0], x.stride[3], x.stride[1], x.stride[2], x.stride[4]};
  };
  const auto per_sequence = [](const View<3>& x) -> Strided {
    return {x.data, x.element, x.stride[0], x.stride[1], 0, 0, x.stride[2]};
  };
  const auto per_rank = [](const View<3>& x) -> Strided {
    return {x.data, x.element, 0, x.stride[0], 0, x.stride[1], x.stride[2]};
  };
  const auto per_head = [](const View<2>& x) -> Strided {
    return {x.data, x.element, 0, x.stride[0], 0, 0, x.stride[1]};
  };
  const auto per_column = [](const View<1>& x) -> Strided { return {x.data, x.element, 0, 0, 0, 0, x.stride[0]}; };
  const View<1>& dt_bias = p.activations.dt_bias;
  const View<4>&k = p.pool.k, &angles = p.in.angles;
  // The ring has what the pool would give, and a flush lands nothing.
  if (p.ring.window && (input < kQ || p.shape.seqlen == 0)) return {};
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
    case kQWeight:
      return per_column(p.activations.q_weight);
    case kKWeight:
      return per_column(p.activations.k_weight);
    case kDtBias:
      return {dt_bias.data, dt_bias.element, 0, dt_bias.stride[0], 0, 0, 0};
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

// Whether every row is whole, aligned vectors.
bool has_vectors(const Strided& x, int length) {
  const int64_t elements = x.sequence | x.head | x.token | x.row | length;
  return x.last == 1 && (reinterpret_cast<uintptr_t>(x.data) | elements * bytes_of(x.element)) % kVectorBytes == 0;
}

Copy copy_of(Input input, const Strided& x, const Shape& s, const Landing& landing) {
  const int size = bytes_of(x.element), length = input == kD && x.last == 0 ? 1 : length_of(input, s);
  const bool spans_draft = s.packed && is_scalar(input);
  const int piece = has_vectors(x, length) && !spans_draft ? kVectorBytes / size : 1;
  return {.data = static_cast<const char*>(x.data),
          .sequence_stride = x.sequence * size,
          .head_stride = x.head * size,
          .token_stride = x.token * size,
          .row_stride = x.row * size,
          .piece_stride = x.last * piece * size,
          .to = static_cast<uint32_t>(landing.offset),
          .to_token_stride = static_cast<uint16_t>(landing.token_bytes),
          .count = static_cast<uint16_t>(length / piece),
          .rows = static_cast<uint8_t>(has_ranks(input) ? s.rank : 1),
          .piece_bytes = static_cast<uint8_t>(piece * size),
          .by_slot = input < kQ,
          .by_group = input == kQ || input == kK,
          .spans_draft = spans_draft};
}

Slots slots_of(const View<1>& x, int64_t rows) {
  const bool is_long = x && x.element == Element::kInt64;
  return {.data = static_cast<const char*>(x.data),
          .stride = x.stride[0] * (is_long ? 8 : 4),
          .limit = static_cast<unsigned>(is_long ? rows : std::min(rows, int64_t{1} << 31)),
          .has_high_word = is_long};
}

}  // namespace

Program::Program(const StepParams& p, const Device& device)
    : geometry(p.shape, !p.ring.window && p.shape.batch * p.shape.heads <= device.sm_count),
      heads(p.shape.heads),
      group_heads(p.shape.heads / p.shape.groups),
      headdim(p.shape.headdim),
      d_state(p.shape.d_state),
      angles(p.shape.angles),
      rank(p.shape.rank),
      rank_groups(ceil_div(p.shape.rank, kGroupRanks)),
      tokens(p.shape.seqlen),
      sequences(p.shape.batch),
      packed_tokens(p.packed_tokens),
      rows(p.rows),
      stores_every_token(p.stores_every_token),
      skip_per_channel(p.in.D.stride[1] != 0),
      seed_per_sequence(p.seed_per_sequence),
      is_packed(p.shape.packed),
      options(p.options),
      q_eps(p.activations.q_eps),
      k_eps(p.activations.k_eps),
      least_rate(p.activations.least_rate),
      softplus_rate(p.activations.softplus_rate),
      slots(slots_of(p.slots, p.rows)),
      seed(p.seed),
      bounds(p.in.cu_seqlens),
      out_slots(p.out_slots),
      pool(p.pool),
      y(p.y) {
  const View<4>& ssm = pool.ssm;
  ssm_has_vectors =
      has_vectors({ssm.data, ssm.element, ssm.stride[0], ssm.stride[1], 0, ssm.stride[2], ssm.stride[3]}, d_state);

  const bool is_one_piece = ssm_has_vectors && ssm.stride[2] == d_state;
  prefetch_bytes = headdim * d_state * bytes_of(ssm.element);
  prefetch_distance = ceil_div<int64_t>(kPrefetchBytesPerSm * device.sm_count, int64_t{prefetch_bytes} * heads);
  prefetch_end = is_one_piece ? std::max<int64_t>(p.shape.batch - prefetch_distance, 0) : 0;
  early_blocks = is_one_piece && device.major >= 9 ? kEarlyBlocksPerSm * device.sm_count : 0;

  set_layout(Layout(p.shape, device, p.ring.window > 0));
  for (int input = 0; input < kInputCount; ++input) {
    const Strided source = source_of(static_cast<Input>(input), p);
    const int bytes = source.data ? bytes_of(source.element) : 0;
    landings[input].element_bytes = bytes;
    selectors[input] = bytes == 4 ? 0x3210'3210 : bytes == 2 ? 0x3244'1044 : 0x7654'7654;
  }
  if (p.activations.dt_bias)
    landings[kAdt].element_bytes = landings[kDt].element_bytes = sizeof(float);  // see activate
}

RingProgram::RingProgram(const StepParams& p, const Device& device)
    : layout(p.shape, p.ring.window, p.ring.draft),
      window(p.ring.window),
      capacity(layout.capacity),
      heads(p.shape.heads),
      group_heads(p.shape.heads / p.shape.groups),
      entries(p.ring.entries),
      mimo_v(p.in.mimo_v),
      positions(slots_of(p.ring.positions, int64_t{kLastPosition} + 1)),
      mirror(Layout(p.shape, device, true).bytes),
      is_mirrored(static_cast<int>(mirror + layout.entries()) <= shared_bytes_per_sm(device) / 2 - 1024),
      scores(mirror + (is_mirrored ? layout.entries() : 0)) {}

Copies::Copies(const StepParams& p, const Program& program) {
  for (int index = 0; index < kInputCount; ++index) {
    const Input input = static_cast<Input>(index);
    const Strided source = source_of(input, p);
    if (input == kQ) token_begin = count;
    if (input == kQBias) token_end = count;
    if (source.data) all[count++] = copy_of(input, source, p.shape, program.landings[input]);
  }
}

}  // namespace mamba3::step
