#include "mamba3/hopper/schedule.h"

#include <algorithm>
#include <cmath>

namespace mamba3::hopper {
namespace {

// Times in units of one fully scanned tile.
constexpr double kSummaryCost = 0.55;  // of one summarised tile
constexpr int kSplitCost = 10;         // of two more launches, and of filling the pipeline again
constexpr int kShortestSegment = 8;

}  // namespace

Split choose_split(const Shape& shape, int heads, const Device& device) {
  // The host never sees the lengths of packed sequences, so it plans for the worst: that one of them has all the tokens.
  const int64_t strands = shape.batch * heads * slices(shape);
  const int64_t blocks_per_strand = strands > 0 ? device.sm_count / strands : 0;
  if (blocks_per_strand < 2) return {};

  // A lead this long ends together with the summaries. Packed cuts are found by position, which needs equal lengths.
  const double lead_share = shape.packed ? 1 : kSummaryCost;
  const int tiles = ceil_div<int64_t>(shape.seqlen, tile_tokens(shape));
  const int segment = std::max<int>(kShortestSegment, std::ceil(tiles / (blocks_per_strand + lead_share)));
  const int lead = std::ceil(segment * lead_share);
  if (lead + segment + kSplitCost >= tiles) return {};

  const int cuts_per_row =
      shape.packed ? shape.seqlen / (int64_t{segment} * tile_tokens(shape)) : ceil_div(tiles - lead, segment);
  return {lead, segment, cuts_per_row, static_cast<int>(cuts_per_row * shape.batch)};
}

CutBuffers take_cut_buffers(Arena& arena, const Shape& shape, int heads, const Split& split) {
  const int64_t count = int64_t{split.cuts} * heads * slices(shape);
  return {arena.take<float>(count * kChannels * shape.d_state), arena.take<float>(count * kMaxAngles),
          arena.take<float>(count * kMaxAngles), arena.take<float>(count)};
}

}  // namespace mamba3::hopper
