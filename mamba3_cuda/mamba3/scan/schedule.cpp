#include "mamba3/scan/schedule.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "mamba3/scan/path.h"

namespace mamba3::scan {
namespace {

// Times, in the unit of kWaveCost.
constexpr double kSummaryCost = 0.55;   // of one summarised tile
constexpr double kChainCost = 4;        // of two more launches, besides their waves
constexpr double kHandOverCost = 0.5;   // of a state's trip through memory
constexpr double kLoneBlockCost = 0.7;  // of a tile in a block that has to itself an SM that could hold two
constexpr double kWorthwhile = 0.96;    // of a simpler plan's time
constexpr int kShortestSegment = 4, kMostSplitWaves = 4, kMostRelaySegments = 8, kMostRelayWaves = 8;

constexpr double kChunkCost = 3;  // of starting and ending a block of the gradient kernel, in heads

// Each further round has fewer strands to fill the card with, and more sums of dq and dk to keep.
constexpr double kOneRoundBytes = 0x1.8p30, kRoundBytes = 0x1p34, kMostRounds = 8;

Split choose_split(const SweepSpec& sweep, const Shape& shape, int heads, const Device& device) {
  // The host never sees the lengths of packed sequences, so it plans for the worst: that one of them has all the
  // tokens.
  const int64_t strands = shape.batch * heads * slices(shape);
  const int places = device.sm_count * sweep.resident_blocks;
  const int tiles = ceil_div<int64_t>(shape.seqlen, tile_tokens(shape));
  const auto waves = [&](int64_t blocks) {
    const int rest = blocks % places;
    return blocks / places + (rest == 0 ? 0 : places > device.sm_count && rest <= device.sm_count ? kLoneBlockCost : 1);
  };

  const double tile = sweep.tile_cost;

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

std::array<Portion, 2> choose_portions(const SweepSpec& sweep, const Shape& shape, const Device& device) {
  const Portion whole{0, shape.heads, choose_split(sweep, shape, shape.heads, device)};
  const int fit = heads_that_fit(shape, device), rest = shape.heads - fit;
  if (!sweep.sweeps_leftovers_apart || shape.packed || fit == 0 || rest == 0) return {whole};
  const Portion first{0, fit, choose_split(sweep, shape, fit, device)};
  const Portion second{fit, rest, choose_split(sweep, shape, rest, device)};
  if (first.split.time + second.split.time >= whole.split.time * kWorthwhile) return {whole};
  return {first, second};
}

CutBuffers take_cut_buffers(Arena& arena, const Shape& shape, int heads, const Split& split) {
  const int64_t count = int64_t{split.cuts} * heads * slices(shape);
  const int pitch = angle_pitch(shape.d_state);
  return {arena.take<float>(count * kChannels * padded_columns(shape)), arena.take<float>(count * pitch),
          arena.take<float>(count * pitch), arena.take<float>(count)};
}

}  // namespace

int choose_span(const Shape& shape, int heads, const Device& device, int longest) {
  const double even_share = double(shape.batch) * shape.seqlen * heads / (8 * device.sm_count);
  return std::clamp<double>(even_share, 16, longest);
}

ForwardBuffers take_forward_buffers(Arena& arena, const PathSpec& path, const Shape& shape, const Device& device,
                                    const ForwardNeeds& needs) {
  ForwardBuffers buffers{choose_portions(path.sweep(shape, device), shape, device)};
  for (Portion& portion : buffers.portions) portion.cuts = take_cut_buffers(arena, shape, portion.heads, portion.split);
  buffers.staging = path.take_forward_staging(arena, shape, device, buffers.portions[0].split, needs);
  return buffers;
}

BackwardSchedule schedule_backward(const PathSpec& path, const Shape& shape, const Device& device) {
  const SweepSpec sweep = path.sweep(shape, device);
  const BackwardSpec backward = path.backward(shape, device);
  const int group_heads = shape.heads / shape.groups;
  const int64_t tiles = tile_count(shape);
  const double all_records =
      double(tiles) * shape.heads * slices(shape) * (backward.record_bytes + backward.staged_bytes);
  const int wanted_rounds =
      all_records <= kOneRoundBytes ? 1 : std::clamp(std::ceil(all_records / kRoundBytes), 2.0, kMostRounds);
  const int rounds = std::min(wanted_rounds, shape.heads);

  // Short chunks fill the card, and long ones leave fewer sums to store and add.
  BackwardSchedule best{.starts_early = sweep.starts_early,
                        .layers = backward.layers,
                        .key_layers = backward.key_layers,
                        .bias_parts = backward.bias_parts,
                        .tiles = tiles};
  const int places = device.sm_count * sweep.resident_blocks;
  double least_time = INFINITY;
  const int fewest = ceil_div(rounds, shape.groups), most = std::clamp(device.sm_count, fewest, group_heads);
  for (int per_group = fewest; per_group <= most; ++per_group) {
    const int chunks = per_group * shape.groups, round_chunks = ceil_div(chunks, rounds);
    const int64_t waves = ceil_div<int64_t>(tiles * round_chunks * best.layers, places);
    const double time = waves * (ceil_div(group_heads, per_group) + kChunkCost);
    if (time < least_time * 0.97) least_time = time, best.chunks = chunks, best.round_chunks = round_chunks;
  }
  best.round_heads = ceil_div<int64_t>(int64_t{best.round_chunks} * shape.heads, best.chunks);
  best.split = choose_split(sweep, shape, best.round_heads, device);
  best.sweep_items = best.gate_items = shape.sequences + best.split.cuts;
  if (backward.longest_span > 0) {
    best.span = choose_span(shape, best.round_heads, device, backward.longest_span);
    best.gate_items = shape.batch * ceil_div<int64_t>(shape.seqlen, best.span);
  }
  return best;
}

BackwardBuffers take_backward_buffers(Arena& arena, const PathSpec& path, const Shape& shape, const Device& device,
                                      const BackwardSchedule& schedule, const BackwardNeeds& needs) {
  const int64_t H = shape.heads, R = shape.rank, P = shape.headdim, N = shape.d_state;
  const int64_t tokens = shape.batch * shape.seqlen, states = shape.sequences * H;
  const int64_t head_parts = H * schedule.key_layers, parts = int64_t{schedule.chunks} * schedule.key_layers;
  const int64_t columns = padded_columns(shape), channels = padded_channels(shape), pitch = angle_pitch(N);
  const BackwardSpec backward = path.backward(shape, device);
  const int record_bytes = needs.gradient_kernel ? backward.record_bytes : backward.stateless_record_bytes;
  const int64_t records = schedule.tiles * schedule.round_heads * slices(shape);
  const auto floats = [&](bool needed, int64_t count) { return needed ? arena.take<float>(count) : nullptr; };
  BackwardBuffers buffers{
      .cuts = take_cut_buffers(arena, shape, schedule.round_heads, schedule.split),
      .records = {arena.take<char>(records * record_bytes), arena.take<float>(records * pitch), needs.gradient_kernel},
      .staging = path.take_backward_staging(arena, shape, schedule, needs),
      .weights = floats(backward.reads_strand_weights && needs.gradient_kernel, head_parts * strand_weight_count(R, N)),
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
