#include "mamba3/scan/schedule.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace mamba3::scan {
namespace {

// Times in units of one fully scanned tile of the hopper path.
constexpr double kSummaryCost = 0.55;   // of one summarised tile
constexpr double kWaveCost = 4;         // of starting a wave of blocks, and of filling their pipelines
constexpr double kChainCost = 4;        // of two more launches, besides that
constexpr double kHandOverCost = 0.5;   // of a state's trip through memory
constexpr double kLoneBlockCost = 0.7;  // of a tile in a block that has to itself an SM that could hold two
constexpr double kPortableTile = 3;
constexpr double kWorthwhile = 0.96;  // of a simpler plan's time
constexpr int kShortestSegment = 4, kMostSplitWaves = 4, kMostRelaySegments = 8, kMostRelayWaves = 8;

constexpr double kChunkCost = 3;  // of starting and ending a block of the gradient kernel, in heads

// Each further round has fewer strands to fill the card with, and more sums of dq and dk to keep.
constexpr double kOneRoundBytes = 0x1.8p30, kRoundBytes = 0x1p34, kMostRounds = 8;

// The sweep over more than two panels needs all of an SM's registers.
int resident_blocks(Path path, const Shape& shape, const Device& device) {
  if (path == Path::kHopper || panels(shape) > 2) return 1;
  return portable::resident_blocks(100 * device.major + 10 * device.minor, element_bytes(shape));
}

int record_bytes(Path path, const Shape& shape, bool with_states) {
  return path == Path::kHopper ? hopper::record_bytes(shape.d_state, with_states)
                               : portable::record_bytes(shape, with_states);
}

// Short enough to fill the card.
int choose_span(const Shape& shape, int heads, const Device& device) {
  const double even_share = double(shape.batch) * shape.seqlen * heads / (8 * device.sm_count);
  return std::clamp<double>(even_share, 16, portable::kLongestSpan);
}

Split choose_split(Path path, const Shape& shape, int heads, const Device& device) {
  // The host never sees the lengths of packed sequences, so it plans for the worst: that one of them has all the
  // tokens.
  const int64_t strands = shape.batch * heads * slices(shape);
  const int places = device.sm_count * resident_blocks(path, shape, device);
  const int tiles = ceil_div<int64_t>(shape.seqlen, tile_tokens(shape));
  const auto waves = [&](int64_t blocks) {
    const int rest = blocks % places;
    return blocks / places + (rest == 0 ? 0 : places > device.sm_count && rest <= device.sm_count ? kLoneBlockCost : 1);
  };

  const double tile = path == Path::kHopper ? 1 : kPortableTile;

  Split best{.time = float(waves(strands) * (tiles * tile + kWaveCost))};
  if (strands == 0 || strands > kMostRelayWaves * places) return best;
  const auto consider = [&](float time, int lead, int segment, int cuts_per_row, int relay_blocks) {
    if (time >= best.time * kWorthwhile) return;
    best = {lead, segment, cuts_per_row, static_cast<int>(cuts_per_row * shape.batch), relay_blocks, time};
  };

  // A lead this long ends together with the summaries. Packed cuts are found by position, which needs equal lengths.
  const double lead_share = shape.packed ? 1 : kSummaryCost;
  for (int count = 1; count <= (shape.packed ? 1 : kMostSplitWaves); ++count) {
    const int64_t blocks_per_strand = count * places / strands;
    const int segment = std::max<int>(kShortestSegment, std::ceil(tiles / (blocks_per_strand + lead_share)));
    const int lead = std::ceil(segment * lead_share);
    if (blocks_per_strand < 2 || lead + segment >= tiles) continue;
    const int cuts =
        shape.packed ? shape.seqlen / (int64_t{segment} * tile_tokens(shape)) : ceil_div(tiles - lead, segment);
    const double each_stage = waves(strands * std::min<int64_t>(cuts, blocks_per_strand));
    consider(each_stage * ((lead + segment) * tile + 2 * kWaveCost) + kChainCost, lead, segment, cuts, 0);
  }

  for (int count = 2; !shape.packed && strands > places && count <= kMostRelaySegments; ++count) {
    const int segment = std::max(kShortestSegment, ceil_div(tiles, count)), cuts = ceil_div(tiles, segment) - 1;
    if (cuts < 1) break;
    consider(waves(strands * (cuts + 1)) * (segment * tile + kWaveCost + kHandOverCost), segment, segment, cuts,
             places);
  }
  return best;
}

// The most heads that fill whole waves or, with too few strands for that, leave each strand one more block.
int heads_that_fit(const Shape& shape, const Device& device) {
  const int64_t per_head = shape.batch * slices(shape), strands = per_head * shape.heads, places = device.sm_count;
  if (strands == 0) return 0;
  return (strands > places ? strands / places * places : places / ceil_div(places, strands)) / per_head;
}

std::array<Portion, 2> choose_portions(Path path, const Shape& shape, const Device& device) {
  const Portion whole{0, shape.heads, choose_split(path, shape, shape.heads, device)};
  const int fit = heads_that_fit(shape, device), rest = shape.heads - fit;
  if (path != Path::kHopper || shape.packed || fit == 0 || rest == 0) return {whole};
  const Portion first{0, fit, choose_split(path, shape, fit, device)};
  const Portion second{fit, rest, choose_split(path, shape, rest, device)};
  if (first.split.time + second.split.time >= whole.split.time * kWorthwhile) return {whole};
  return {first, second};
}

// The launch costs about as much as it saves on twenty tiles. From rank 2 on, the sweep has time to spare for it.
bool pays_to_squash_ahead(const Shape& shape, const Split& split) {
  return shape.rank == 1 && shape.angles > 0 && angle_blocks(shape) == 1 && shape.heads >= 16 &&
         split.time >= 24 + kWaveCost;
}

CutBuffers take_cut_buffers(Arena& arena, const Shape& shape, int heads, const Split& split) {
  const int64_t count = int64_t{split.cuts} * heads * slices(shape);
  const int pitch = angle_pitch(shape.d_state);
  return {arena.take<float>(count * kChannels * padded_columns(shape)), arena.take<float>(count * pitch),
          arena.take<float>(count * pitch), arena.take<float>(count)};
}

View<5> take_rows(Arena& arena, const Shape& shape, int heads, DType dtype) {
  const int64_t P = padded_channels(shape), rank = heads * P, token = shape.rank * rank, row = shape.seqlen * token;
  const Element element = dtype == DType::kFloat32    ? Element::kFloat32
                          : dtype == DType::kBFloat16 ? Element::kBFloat16
                                                      : Element::kFloat16;
  return {arena.take<char>(shape.batch * row * (dtype == DType::kFloat32 ? 4 : 2)), {row, token, rank, P, 1}, element};
}

float* take_weights(Arena& arena, const Shape& shape) {
  return arena.take<float>(int64_t{shape.heads} * portable::weight_count(shape));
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

ForwardBuffers take_forward_buffers(Arena& arena, Path path, const Shape& shape, const Device& device,
                                    const ForwardNeeds& needs) {
  ForwardBuffers buffers{choose_portions(path, shape, device)};
  for (Portion& portion : buffers.portions) portion.cuts = take_cut_buffers(arena, shape, portion.heads, portion.split);
  if (path == Path::kHopper) {
    if (needs.squashes_shared_angles && pays_to_squash_ahead(shape, buffers.portions[0].split)) {
      buffers.rates = arena.take<float>(shape.batch * shape.seqlen * kBlockAngles);
    }
    return buffers;
  }
  Staging& staging = buffers.staging;
  staging.weights = take_weights(arena, shape);
  if (slices(shape) > 1 && needs.norm) {
    staging.y = take_rows(arena, shape, shape.heads, DType::kFloat32);
    staging.span = choose_span(shape, shape.heads, device);
  }
  if (slices(shape) > 1 && needs.in_place) {
    const int64_t H = shape.heads, R = shape.rank, N = shape.d_state, A = shape.angles;
    staging.angle = {arena.take<float>(shape.sequences * H * A), {H * A, A, 1}};
    staging.k = {arena.take<float>(shape.sequences * R * H * N), {R * H * N, H * N, N, 1}};
  }
  return buffers;
}

BackwardSchedule schedule_backward(Path path, const Shape& shape, const Device& device) {
  const bool is_hopper = path == Path::kHopper;
  const int tokens = tile_tokens(shape), group_heads = shape.heads / shape.groups;
  const int64_t tiles =
      shape.packed ? shape.sequences + shape.seqlen / tokens : shape.batch * ceil_div<int64_t>(shape.seqlen, tokens);
  const int staged_bytes = is_hopper ? 0 : kRows * kChannels * element_bytes(shape);
  const double all_records =
      double(tiles) * shape.heads * slices(shape) * (record_bytes(path, shape, true) + staged_bytes);
  const int wanted_rounds =
      all_records <= kOneRoundBytes ? 1 : std::clamp(std::ceil(all_records / kRoundBytes), 2.0, kMostRounds);
  const int rounds = std::min(wanted_rounds, shape.heads);

  // Short chunks fill the card, and long ones leave fewer sums to store and add.
  BackwardSchedule best{.path = path,
                        .layers = is_hopper ? slices(shape) : panels(shape),
                        .key_layers = is_hopper ? slices(shape) : 1,
                        .bias_parts = is_hopper ? hopper::bias_parts(shape.rank) : shape.rank,
                        .tiles = tiles};
  const int places = device.sm_count * resident_blocks(path, shape, device);
  double least_time = INFINITY;
  for (int per_group = ceil_div(rounds, shape.groups); per_group <= std::min(group_heads, device.sm_count);
       ++per_group) {
    const int chunks = per_group * shape.groups, round_chunks = ceil_div(chunks, rounds);
    const int64_t waves = ceil_div<int64_t>(tiles * round_chunks * best.layers, places);
    const double time = waves * (ceil_div(group_heads, per_group) + kChunkCost);
    if (time < least_time * 0.97) least_time = time, best.chunks = chunks, best.round_chunks = round_chunks;
  }
  best.round_heads = ceil_div<int64_t>(int64_t{best.round_chunks} * shape.heads, best.chunks);
  best.split = choose_split(path, shape, best.round_heads, device);
  best.span = choose_span(shape, best.round_heads, device);
  best.sweep_items = shape.sequences + best.split.cuts;
  best.gate_items = is_hopper ? best.sweep_items : shape.batch * ceil_div<int64_t>(shape.seqlen, best.span);
  return best;
}

BackwardBuffers take_backward_buffers(Arena& arena, const Shape& shape, const BackwardSchedule& schedule,
                                      const BackwardNeeds& needs) {
  const int64_t H = shape.heads, R = shape.rank, P = shape.headdim, N = shape.d_state;
  const int64_t tokens = shape.batch * shape.seqlen, states = shape.sequences * H;
  const int64_t head_parts = H * schedule.key_layers, parts = int64_t{schedule.chunks} * schedule.key_layers;
  const int64_t columns = padded_columns(shape), channels = padded_channels(shape), pitch = angle_pitch(N);
  const bool is_hopper = schedule.path == Path::kHopper;
  const int64_t records = schedule.tiles * schedule.round_heads * slices(shape);
  const auto floats = [&](bool needed, int64_t count) { return needed ? arena.take<float>(count) : nullptr; };
  BackwardBuffers buffers{
      .cuts = take_cut_buffers(arena, shape, schedule.round_heads, schedule.split),
      .records = {arena.take<char>(records * record_bytes(schedule.path, shape, needs.gradient_kernel)),
                  arena.take<float>(records * pitch), needs.gradient_kernel},
      .staging = is_hopper ? Staging{} : take_backward_staging(arena, shape, schedule, needs),
      .rates = floats(is_hopper && needs.squashes_shared_angles && pays_to_squash_ahead(shape, schedule.split),
                      tokens * kBlockAngles),
      .weights = floats(is_hopper && needs.gradient_kernel, head_parts * hopper::weight_count(R, N)),
      .key_sums = floats(needs.keys, parts * 2 * tokens * R * columns),
      .bias_sums = floats(needs.biases, schedule.tiles * head_parts * 2 * schedule.bias_parts * columns),
      .token_sums = floats(needs.gradient_kernel, kTokenGradients * tokens * H * schedule.layers),
      .final_ssm = floats(needs.final_frame, states * P * N),
      .final_k = floats(needs.final_frame, states * R * N),
      .final_v = floats(needs.final_frame, states * P),
      .initial_dssm = floats(needs.initial_state, states * P * N),
      .angle_offsets = floats(needs.final_state, states * pitch),
      .first_rest = floats(needs.initial_state, states),
      .zeroed = arena.take<float>(0),
  };
  const int64_t before_zeroed = arena.used();
  const auto sums = [&](bool needed, int64_t items, int64_t ranks) {
    return View<4>{floats(needed, items * H * ranks * channels), {H * ranks * channels, ranks * channels, channels, 1}};
  };
  buffers.angle_sums =
      floats(needs.angles, (needs.angles_per_head ? head_parts : parts) * tokens * angle_blocks(shape) * kBlockAngles);
  buffers.channel_sums = {sums(needs.mimo_v, schedule.sweep_items, R), sums(needs.mimo_z, schedule.gate_items, R),
                          sums(needs.out, schedule.gate_items, R), sums(needs.skip, schedule.gate_items, 1)};
  buffers.zeroed_count = (arena.used() - before_zeroed) / sizeof(float);
  return buffers;
}

}  // namespace mamba3::scan
