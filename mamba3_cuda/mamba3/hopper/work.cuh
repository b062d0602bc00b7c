// Which tiles a block of a sweep scans. Blocks work this out from cu_seqlens, so the host never reads it.
//
// The work items are: the lead of each sequence; the segment after each cut; and, for packed input, the margins outside
// all sequences. Each item has a block per strand.
#pragma once

#include "mamba3/hopper/sweep.h"
#include "mamba3/hopper/tile.cuh"
#include "mamba3/sequence.cuh"

namespace mamba3::hopper {

struct Segment {
  Sequence sequence;
  int tiles;                  // of the whole sequence
  int first_step, steps;      // tiles in the order of the sweep
  int cut_before, cut_after;  // -1 at the sequence's own ends
};

// Returns false if the item is a cut that no sequence makes. The cuts of a packed sequence are numbered from
// begin / (tokens of a segment), which leaves room for them before the next sequence's.
__device__ __forceinline__ bool find_segment(const SweepParams& p, int item, int tokens, Segment& segment) {
  const Sequences sequences{p.shape, p.in.cu_seqlens};
  const Split& split = p.split;
  const int cut = item - static_cast<int>(p.shape.sequences);
  const int span = split.segment_tiles * tokens;
  if (cut < 0) {
    segment.sequence = sequences[item];
  } else if (p.shape.packed) {
    segment.sequence = sequences.last_where([&](int, int begin) { return begin < (cut + int64_t{1}) * span; });
  } else {
    segment.sequence = sequences[cut / split.cuts_per_row];
  }
  segment.tiles = segment.steps = ceil_div(segment.sequence.length(), tokens);
  segment.first_step = 0;
  segment.cut_before = segment.cut_after = -1;
  if (split.cuts == 0) return true;

  const int first_cut = p.shape.packed ? segment.sequence.begin / span : segment.sequence.row * split.cuts_per_row;
  if (cut >= 0) {
    if (cut < first_cut) return false;
    segment.first_step = split.lead_tiles + (cut - first_cut) * split.segment_tiles;
    segment.cut_before = cut;
    if (segment.first_step >= segment.tiles) return false;
  }
  segment.steps = min(cut < 0 ? split.lead_tiles : split.segment_tiles, segment.tiles - segment.first_step);
  if (segment.first_step + segment.steps < segment.tiles) segment.cut_after = cut < 0 ? first_cut : cut + 1;
  return true;
}

struct Work : Segment {
  int item, strand, strands;
  int head, slice;
  int64_t state_row;
  bool resumed;  // starts from the caller's state
  bool summary;  // only the end state is wanted

  // Every thread finds the same work. Unless told so, the compiler treats all that depends on it as divergent.
  __device__ __forceinline__ void make_uniform() {
    for (int* field : {&sequence.row, &sequence.begin, &sequence.end, &tiles, &first_step, &steps, &cut_before, &cut_after}) {
      *field = uniform(*field);
    }
    resumed = uniform(resumed), summary = uniform(summary);
  }

  __device__ __forceinline__ int64_t at_cut(int cut) const { return int64_t{cut} * strands + strand; }
};

}  // namespace mamba3::hopper
