// Which tiles a block of a sweep scans. Blocks work this out from cu_seqlens, so the host never reads it.
//
// The work items are: the lead of each sequence; the segment after each cut; and, for packed input, the margins before
// and after all sequences. For each strand, a block takes a bundle of items or a single one (Bundling).
#pragma once

#include "common/lanes.cuh"
#include "mamba3/scan/sweep.h"
#include "mamba3/scan/tiles.cuh"

namespace mamba3::scan {

struct Segment {
  Sequence sequence;
  int tiles;                  // of the whole sequence
  int first_step, steps;      // tiles in the order of the sweep
  int cut_before, cut_after;  // -1 at the sequence's own ends
};

__device__ __forceinline__ int first_cut_of(const Shape& shape, const Sequence& sequence, int span) {
  return shape.packed ? sequence.begin / span : sequence.row;
}

__device__ __forceinline__ bool has_listed_cuts(const SweepJob& p) {
  return p.shape.packed && p.split.cuts > 0 && !p.split.at_checkpoints;
}

__device__ __forceinline__ Listing::Cuts cuts_of(const SweepJob& p) {
  if (has_listed_cuts(p)) return *p.listing.cuts;
  return {p.split.lead_tiles, p.split.segment_tiles, p.split.cuts};
}

// Returns false if the item is a cut that no sequence makes. The cuts of a packed sequence are numbered as listed or,
// at checkpoints, from begin / (tokens of a segment), which leaves room for them before the next sequence's. In a dense
// batch all first cuts come before all second ones. Either way, the numbers of a sequence's cuts are `batch` apart.
__device__ __forceinline__ bool find_segment(const SweepJob& p, int item, int tokens, Segment& segment) {
  if (p.shape.sequences == 0) return false;
  const Sequences sequences{p.shape, p.in.cu_seqlens};
  const Listing::Cuts split = cuts_of(p);
  const int cut = item - static_cast<int>(p.shape.sequences);
  const int span = split.segment_tiles * tokens, batch = p.shape.batch;
  if (cut >= split.count) return false;
  if (cut < 0 || !p.split.at_checkpoints || !p.shape.packed) {
    segment.sequence = sequences[cut < 0 ? item : p.shape.packed ? p.listing.cut_sequences[cut] : cut % batch];
  } else {
    segment.sequence = sequences.last_where([&](int, int begin) { return begin < (cut + int64_t{1}) * span; });
  }
  segment.tiles = segment.steps = ceil_div(segment.sequence.length(), tokens);
  segment.first_step = 0;
  segment.cut_before = segment.cut_after = -1;
  if (split.count == 0 || segment.tiles <= split.lead_tiles) return cut < 0;

  const int first_cut =
      has_listed_cuts(p) ? p.listing.first_cuts[segment.sequence.index] : first_cut_of(p.shape, segment.sequence, span);
  if (cut >= 0) {
    if (cut < first_cut) return false;
    segment.first_step = split.lead_tiles + (cut - first_cut) / batch * split.segment_tiles;
    segment.cut_before = cut;
    if (segment.first_step >= segment.tiles) return false;
  }
  segment.steps = min(cut < 0 ? split.lead_tiles : split.segment_tiles, segment.tiles - segment.first_step);
  if (segment.first_step + segment.steps < segment.tiles) segment.cut_after = cut < 0 ? first_cut : cut + batch;
  return true;
}

__device__ __forceinline__ int64_t state_row_of(const Boundary& boundary, const Sequence& sequence) {
  return boundary.slots ? load_index(boundary.slots, sequence.index) : sequence.index;
}

// A sequence whose slot is outside the pool is not scanned.
__device__ __forceinline__ bool is_padding(const Boundary& boundary, int64_t state_row) {
  return boundary.slots && (state_row < 0 || state_row >= boundary.rows);
}

enum class Task : uint8_t { kNothing, kZeros, kScan };

// The panel sweep has no shared memory to spare for a larger one.
struct Work : Segment {
  Task task;       // the two blocks of a cluster agree on it
  bool resumed;    // starts from the caller's state
  bool summary;    // only the end state is wanted
  bool skips_end;  // the end state has no row, or the chain has made it and the next segment may be reading it
  int place;       // of the block among those of its strand
  int strand, strands;
  int head, slice;
  int at_first_cut;  // of the strand, in CutBuffers
  int64_t state_row, final_row, first_record;

  __device__ __forceinline__ int64_t at_cut(int cut) const { return at_first_cut + cut; }
};

// The steps ahead of which a forward writes a checkpoint. Without kWritesAny, no code is left of them.
template <bool kWritesAny>
class CheckpointSteps {
 public:
  // Whole warps call this and `take`. The block's step `first` is the work's first.
  __device__ __forceinline__ CheckpointSteps(const SweepJob& p, const Work& work, uint32_t first = 0,
                                             bool may_have_any = true) {
    const int every = p.checkpoints.split.segment_tiles;
    if (!kWritesAny || every == 0 || !may_have_any) return;
    const int taken = work.first_step == 0 ? 0 : (work.first_step - 1) / every;
    next_ = uniform(work.summary ? kNever : first + (taken + 1) * every - work.first_step);
    taken_ = uniform(taken);
  }

  __device__ __forceinline__ bool is_due(uint32_t step) const { return kWritesAny && step == next_; }

  __device__ __forceinline__ uint32_t next_or(uint32_t end) const { return kWritesAny ? min(next_, end) : end; }

  // Where the one that is due lies in Checkpoints::at_cuts. Moves on to the next.
  __device__ __forceinline__ int64_t take(const SweepJob& p, const Work& work) {
    const Split& split = p.checkpoints.split;
    const int first = first_cut_of(p.shape, work.sequence, split.segment_tiles * tile_tokens(p.shape));
    next_ += split.segment_tiles;
    return int64_t{work.head * slices(p.shape) + work.slice} * split.cuts + first + taken_++ * p.shape.batch;
  }

 private:
  static constexpr uint32_t kNever = UINT32_MAX;

  uint32_t next_ = kNever;
  int taken_ = 0;  // in the whole sequence
};

__device__ __forceinline__ Work work_of(const SweepJob& p, int item, int tokens, bool backwards) {
  const Shape& shape = p.shape;
  Work work{};
  work.strands = p.heads * slices(shape), work.strand = (p.first_block + blockIdx.x) % work.strands;
  work.head = p.first_head + work.strand / slices(shape), work.slice = work.strand % slices(shape);
  if (const int margin = item - shape.sequences - p.split.cuts; margin >= 0) {
    const int bound = Sequences{shape, p.in.cu_seqlens}.bound(margin == 0 ? 0 : shape.sequences);
    work.sequence.begin = margin == 0 ? 0 : bound, work.sequence.end = margin == 0 ? bound : shape.seqlen;
    work.task = work.sequence.length() > 0 ? Task::kZeros : Task::kNothing;
    return work;
  }
  if (!find_segment(p, item, tokens, work)) return work;

  const Boundary& boundary = p.boundary;
  const int index = work.sequence.index;
  const bool is_lead = work.cut_before < 0;
  work.state_row = state_row_of(boundary, work.sequence);
  if (is_padding(boundary, work.state_row)) {
    work.task = is_lead && work.steps > 0 ? Task::kZeros : Task::kNothing;
    return work;
  }
  work.resumed = is_lead && boundary.initial.ssm && (!boundary.has_state || *boundary.has_state.at<bool>(index));
  work.summary = !is_lead && p.summarises;
  work.final_row = boundary.out_slots ? load_index(boundary.out_slots, index) : work.state_row;
  work.skips_end = work.cut_after >= 0 ? !p.summarises && p.split.relay_blocks == 0
                                       : boundary.out_slots && (work.final_row < 0 || work.final_row >= boundary.rows);
  work.at_first_cut = work.strand * p.split.cuts;
  // An empty sequence only hands its state on.
  const bool stays =
      work.resumed && boundary.final.ssm.data == boundary.initial.ssm.data && work.final_row == work.state_row;
  const bool is_idle = work.steps == 0 && (!boundary.final.ssm || work.skips_end || stays);
  work.task = is_idle || (work.summary && work.cut_after < 0) ? Task::kNothing : Task::kScan;
  const int first_tile = backwards ? work.tiles - 1 - work.first_step : work.first_step;
  work.first_record = (first_tile_number(shape, work.sequence, tokens) + first_tile) * work.strands + work.strand;
  return work;
}

// The work of one member of this block's bundle. Past the last there is nothing to do.
__device__ __forceinline__ Work find_work(const SweepJob& p, int member, int tokens, bool backwards) {
  const Bundling& bundling = p.split.bundling;
  const int place = (p.first_block + blockIdx.x) / (p.heads * slices(p.shape));
  int64_t item = -1;
  if (place >= bundling.bundles) {
    if (member == 0) item = bundling.items + (place - bundling.bundles);
  } else if (bundling.shares > 0) {
    const Listing::Bundle bundle = p.listing.bundles[place];
    if (member < bundle.count) item = p.listing.items[bundle.first + member];
  } else if (const int64_t dealt = place + int64_t{member} * bundling.bundles; dealt < bundling.items) {
    item = dealt;
  }
  Work work = item < 0 ? Work{} : work_of(p, item, tokens, backwards);
  work.place = place;
  return work;
}

}  // namespace mamba3::scan
