#include "mamba3/scan/schedule.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "mamba3/scan/path.h"

namespace mamba3::scan {
namespace {

// Times, in the unit of kWaveCost.
constexpr double kHandOverCost = 0.5;   // of a state's trip through memory
constexpr double kLoneBlockCost = 0.7;  // of a tile in a block that has to itself an SM that could hold two
constexpr double kItemCost = 0.25;      // of going on to a bundle's next item
constexpr double kWorthwhile = 0.96;    // of a simpler plan's time
constexpr int kMostSplitWaves = 4, kMostRelaySegments = 8, kMostRelayWaves = 8;

// Packed bundles are uneven, so there should be several waves of them. Other counts were not measured.
constexpr int kPackedWaves = 4, kFewestShares = 4, kMostSharesPerItem = 4;

constexpr double kChunkCost = 3;  // of starting and ending a block of the gradient kernel, in heads

// Each further round has fewer strands to fill the card with, and more sums of dq and dk to keep.
constexpr double kOneRoundBytes = 0x1.8p30, kRoundBytes = 0x1p34, kMostRounds = 8;

// A model keeps checkpoints for every layer, so there are about two for each SM of an H100 at most. And one is a
// twentieth of the records of the tiles after it at most.
constexpr int64_t kMostCheckpointBytes = 9 << 20;
constexpr int kFewestTilesToCheckpoint = 16;

double count_waves(int64_t blocks, const SweepSpec& sweep, const Device& device) {
  const int places = device.sm_count * sweep.resident_blocks, rest = blocks % places;
  return blocks / places + (rest == 0 ? 0 : places > device.sm_count && rest <= device.sm_count ? kLoneBlockCost : 1);
}

int count_tiles(const Shape& shape) { return ceil_div<int64_t>(shape.seqlen, tile_tokens(shape)); }

Bundling bundle_packed(int items, const SweepSpec& sweep, int strands, const Device& device) {
  const int size = sweep.bundle_size, filling = kPackedWaves * device.sm_count * sweep.resident_blocks / strands;
  // A few items take no more blocks with small shares, and then only the least of them are strung together.
  const int64_t finest = int64_t{kMostSharesPerItem} * items;
  const int64_t wanted = items <= filling ? finest : std::min<int64_t>(std::max(filling, kFewestShares), finest);
  const int shares = size == 1 ? 1 : std::clamp<int64_t>(wanted, 0, kMostListedBundles / 2);
  const Bundling listed{items, std::min(items, shares + (items - 1) / size), size, shares};
  return items > 1 && listed.slots() <= kMostListedBundles ? listed : Bundling{items, ceil_div(items, size), size};
}

// The rows of a dense batch are bundled only if they are whole.
Split with_bundling(Split split, const SweepSpec& sweep, const Shape& shape, int heads, const Device& device) {
  const int items = shape.sequences + (shape.packed && split.at_checkpoints ? split.cuts : 0);
  const int strands = heads * slices(shape);
  split.bundling = shape.packed ? bundle_packed(items, sweep, strands, device) : Bundling{items, items, 1};
  if (shape.packed || split.cuts > 0) return split;
  for (int size = 2; size <= std::min(sweep.bundle_size, items); ++size) {
    const int bundles = ceil_div(items, size);
    const float time = count_waves(int64_t{bundles} * strands, sweep, device) *
                       (size * count_tiles(shape) * sweep.tile_cost + (size - 1) * kItemCost + kWaveCost);
    if (time < split.time) split.time = time, split.bundling = {items, bundles, size};
  }
  return split;
}

Split whole_sequences(const SweepSpec& sweep, const Shape& shape, int heads, const Device& device) {
  const double waves = count_waves(shape.batch * heads * slices(shape), sweep, device);
  const Split split{.time = float(waves * (count_tiles(shape) * sweep.tile_cost + kWaveCost))};
  return with_bundling(split, sweep, shape, heads, device);
}

Split choose_split(const SweepSpec& sweep, const Shape& shape, int heads, const Device& device) {
  // The host never sees the lengths of packed sequences, so it plans for the worst: that one of them has all the
  // tokens.
  const int64_t strands = shape.batch * heads * slices(shape);
  const int places = device.sm_count * sweep.resident_blocks;
  const int tiles = count_tiles(shape);
  const auto waves = [&](int64_t blocks) { return count_waves(blocks, sweep, device); };
  const double tile = sweep.tile_cost;

  Split best = whole_sequences(sweep, shape, heads, device);
  if (strands == 0 || strands > kMostRelayWaves * places) return best;
  const auto consider = [&](float time, int lead, int segment, int cuts_per_row, int relay_blocks) {
    if (time >= best.time * kWorthwhile) return;
    best = {lead, segment, cuts_per_row, static_cast<int>(cuts_per_row * shape.batch), relay_blocks, time};
    best = with_bundling(best, sweep, shape, heads, device);
    best.blocks_per_strand = float(places) / strands;
  };

  // A lead this long ends together with the summaries.
  for (int count = 1; count <= (shape.packed ? 1 : kMostSplitWaves); ++count) {
    const int64_t blocks_per_strand = count * places / strands;
    const int segment = std::max<int>(kShortestSegment, std::ceil(tiles / (blocks_per_strand + kSummaryCost)));
    const int lead = std::ceil(segment * kSummaryCost);
    if (blocks_per_strand < 2 || lead + segment >= tiles) continue;
    const int cuts = ceil_div(tiles - lead, segment);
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

// Of one strand at one cut.
int64_t state_floats(const Shape& shape) { return kChannels * padded_columns(shape); }

CutBuffers take_cut_buffers(Arena& arena, const Shape& shape, int heads, const Split& split) {
  const int64_t count = int64_t{split.cuts} * heads * slices(shape);
  const int pitch = angle_pitch(shape.d_state);
  return {arena.take<float>(count * state_floats(shape)), arena.take<float>(count * pitch),
          arena.take<float>(count * pitch), arena.take<float>(count)};
}

Listing take_listing(Arena& arena, const Shape& shape, int64_t items, const Split& split) {
  if (!shape.packed) return {};
  const int64_t bundles = std::min<int64_t>(items, kMostListedBundles);
  return {arena.take<Listing::Cuts>(1), arena.take<int>(split.cuts > 0 ? shape.sequences : 0),
          arena.take<int>(split.cuts), arena.take<Listing::Bundle>(bundles), arena.take<int>(items)};
}

// The tiles that are not their sequence's first. As many are not its last.
int64_t count_later_tiles(const Shape& shape) { return std::max<int64_t>(0, tile_count(shape) - shape.sequences); }

int count_rounds(const BackwardSpec& backward, const Shape& shape) {
  const double per_strand = double(tile_count(shape)) * (backward.record_bytes + backward.staged_bytes) +
                            2.0 * count_later_tiles(shape) * backward.state_bytes;
  const double all_records = per_strand * shape.heads * slices(shape);
  const int wanted =
      all_records <= kOneRoundBytes ? 1 : std::clamp(std::ceil(all_records / kRoundBytes), 2.0, kMostRounds);
  return std::min(wanted, shape.heads);
}

// The fewest runs with which the card takes no longer than with a block for each tile.
int64_t count_tile_runs(int64_t tiles, int64_t likely_tiles, int blocks_per_run, int longest_run, int places) {
  if (longest_run == 0 || tiles == 0) return tiles;
  const int64_t least_time = ceil_div<int64_t>(likely_tiles * blocks_per_run, places);
  for (int64_t waves = ceil_div<int64_t>(least_time, longest_run); waves <= least_time; ++waves) {
    const int64_t runs = std::min(tiles, waves * places / blocks_per_run);
    if (runs * longest_run >= tiles && waves * ceil_div(likely_tiles, runs) <= least_time * 1.01) return runs;
  }
  return tiles;
}

// Equal segments, if they make the replay faster than any Split without checkpoints.
Split choose_checkpoints(const PathSpec& path, const Shape& shape, const Device& device) {
  const int tiles = count_tiles(shape);
  if (tiles < 2 * kFewestTilesToCheckpoint || shape.sequences == 0) return {};
  const int64_t per_head = shape.batch * slices(shape);
  const int64_t most_cuts = kMostCheckpointBytes / (per_head * shape.heads * state_floats(shape) * int{sizeof(float)});
  if (most_cuts == 0) return {};
  const int64_t most_segments = std::min<int64_t>(most_cuts + 1, tiles / kFewestTilesToCheckpoint);

  const SweepSpec sweep = path.sweep(shape, device);
  const int heads = ceil_div(shape.heads, count_rounds(path.backward(shape, device), shape));
  const int64_t strands = per_head * heads;
  Split best{.time = choose_split(sweep, shape, heads, device).time};
  for (int blocks_per_sm = 1; blocks_per_sm <= 2 * sweep.resident_blocks; ++blocks_per_sm) {
    const int64_t segments = std::min(most_segments, blocks_per_sm * device.sm_count / strands);
    if (segments < 2) continue;
    const int segment = ceil_div<int64_t>(tiles, segments), cuts = ceil_div(tiles, segment) - 1;
    const float time = count_waves(strands * (cuts + 1), sweep, device) * (segment * sweep.tile_cost + kWaveCost);
    if (time < best.time * kWorthwhile) best = {segment, segment, cuts, int(cuts * shape.batch), 0, time, true};
  }
  return with_bundling(best, sweep, shape, heads, device);
}

}  // namespace

Checkpoints::Checkpoints(const PathSpec& path, const Shape& shape, const Device& device, void* base)
    : split(choose_checkpoints(path, shape, device)) {
  Arena arena(base);
  const int64_t count = int64_t{split.cuts} * shape.heads * slices(shape);
  at_cuts = {arena.take<float>(count * state_floats(shape)), arena.take<float>(count * angle_pitch(shape.d_state))};
  bytes = arena.used();
}

CutBuffers Checkpoints::from_head(const Shape& shape, int first_head) const {
  const int64_t first = int64_t{split.cuts} * first_head * slices(shape);
  return {at_cuts.states + first * state_floats(shape), at_cuts.phases + first * angle_pitch(shape.d_state)};
}

int choose_span(const Shape& shape, int heads, const Device& device, int longest) {
  const double even_share = double(shape.batch) * shape.seqlen * heads / (8 * device.sm_count);
  return std::clamp<double>(even_share, 16, longest);
}

ForwardBuffers take_forward_buffers(Arena& arena, const PathSpec& path, const Shape& shape, const Device& device,
                                    const ForwardNeeds& needs) {
  const SweepSpec sweep = path.sweep(shape, device);
  // Where a sequence is cut depends on the rest of the call, and a summary rounds otherwise than a scan.
  ForwardBuffers buffers{
      needs.batch_invariant
          ? std::array<Portion, 2>{{{0, shape.heads, whole_sequences(sweep, shape, shape.heads, device)}}}
          : choose_portions(sweep, shape, device)};
  for (Portion& portion : buffers.portions) portion.cuts = take_cut_buffers(arena, shape, portion.heads, portion.split);
  buffers.listing = take_listing(arena, shape, shape.sequences, buffers.portions[0].split);
  buffers.staging = path.take_forward_staging(arena, shape, device, buffers.portions[0].split, needs);
  return buffers;
}

BackwardSchedule schedule_backward(const PathSpec& path, const Shape& shape, const Device& device,
                                   const Checkpoints& checkpoints) {
  const SweepSpec sweep = path.sweep(shape, device);
  const BackwardSpec backward = path.backward(shape, device);
  const int group_heads = shape.heads / shape.groups;
  const int64_t tiles = tile_count(shape);
  const int rounds = count_rounds(backward, shape);

  // Short chunks fill the card, and long ones leave fewer sums to store and add.
  BackwardSchedule best{.starts_early = sweep.starts_early,
                        .layers = backward.layers,
                        .key_layers = backward.key_layers,
                        .tiles = tiles,
                        .sums_biases_by_pair = backward.sums_biases_by_pair};
  const int places = device.sm_count * sweep.resident_blocks;
  // A packed sequence leaves half a tile empty on average, and not the whole one that `tiles` allows for.
  const int64_t likely_tiles = shape.packed ? tiles - shape.sequences / 2 : tiles;
  double least_time = INFINITY;
  const int fewest = ceil_div(rounds, shape.groups), most = std::clamp(device.sm_count, fewest, group_heads);
  for (int per_group = fewest; per_group <= most; ++per_group) {
    const int chunks = per_group * shape.groups, round_chunks = ceil_div(chunks, rounds);
    const int64_t waves = ceil_div<int64_t>(likely_tiles * round_chunks * best.layers, places);
    const double time = waves * (ceil_div(group_heads, per_group) + kChunkCost);
    if (time < least_time * 0.97) least_time = time, best.chunks = chunks, best.round_chunks = round_chunks;
  }
  best.tile_runs = count_tile_runs(tiles, likely_tiles, best.round_chunks * best.layers, backward.longest_run, places);
  // Carried sums fill whole tiles, which very short sequences would make large.
  const bool may_carry = shape.groups == 1 && best.round_chunks == 1 &&
                         tiles * tile_tokens(shape) <= best.chunks * shape.batch * shape.seqlen;
  best.finishes_keys = backward.may_finish_keys && best.key_layers == 1 && (best.chunks == shape.groups || may_carry);
  best.carries_keys = best.finishes_keys && best.chunks > shape.groups;
  best.round_heads = ceil_div<int64_t>(int64_t{best.round_chunks} * shape.heads, best.chunks);
  best.split = choose_split(sweep, shape, best.round_heads, device);
  best.sweep_items = best.split.places(shape);
  best.gate_items = (checkpoints.bytes > 0 ? checkpoints.split : best.split).places(shape);
  best.bundled_items = (checkpoints.bytes > 0 ? checkpoints.split : best.split).bundling.items;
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
  const int state_bytes = needs.gradient_kernel ? backward.state_bytes : 0;
  const auto recorded_states = [&](bool has_ends) {
    const int64_t tiles = has_ends ? schedule.tiles : count_later_tiles(shape);
    return RecordedStates{arena.take<char>(tiles * schedule.round_heads * slices(shape) * state_bytes), has_ends};
  };
  const bool lists_tiles = shape.packed && needs.gradient_kernel;
  BackwardBuffers buffers{
      .replay_listing = take_listing(arena, shape, schedule.bundled_items, schedule.split),
      .adjoint_listing = take_listing(arena, shape, shape.sequences, schedule.split),
      .listed_tiles = lists_tiles ? arena.take<ListedTile>(schedule.tiles) : nullptr,
      .used_tiles = lists_tiles ? arena.take<int64_t>(1) : nullptr,
      .cuts = take_cut_buffers(arena, shape, schedule.round_heads, schedule.split),
      .records = {arena.take<char>(records * record_bytes),
                  arena.take<float>(records * pitch),
                  needs.gradient_kernel,
                  {recorded_states(needs.initial_state), recorded_states(needs.final_frame)}},
      .staging = path.take_backward_staging(arena, shape, schedule, needs),
      .weights = floats(backward.reads_strand_weights && needs.gradient_kernel,
                        head_parts * strand_weight_count(padded_rank(shape))),
      .key_sums = floats(needs.keys && !schedule.finishes_keys, parts * 2 * tokens * R * columns),
      .carried_keys = floats(needs.keys && schedule.carries_keys, schedule.tiles * 2 * kRows * columns),
      .bias_sums = floats(needs.biases, schedule.tile_runs * head_parts * 2 * schedule.bias_ranks(shape) * columns),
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
  buffers.zero_states = arena.take<char>(kZeroStates * state_bytes);
  buffers.mimo_v_items = std::max(schedule.sweep_items, needs.initial_state * shape.sequences);
  buffers.channel_sums = {sums(needs.mimo_v, buffers.mimo_v_items, R), sums(needs.mimo_z, schedule.gate_items, R),
                          sums(needs.out, schedule.gate_items, R), sums(needs.skip, schedule.gate_items, 1)};
  buffers.zeroed_count = (arena.used() - before_zeroed) / sizeof(float);
  return buffers;
}

}  // namespace mamba3::scan
