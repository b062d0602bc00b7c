// How a scan is spread over the card, and the workspace that takes. Plain C++: the planner and the launchers share it.
#pragma once

#include <array>
#include <cstdint>

#include "mamba3/scan/geometry.h"

namespace mamba3::scan {

// The unit of time is one fully scanned tile on the fastest path.
constexpr double kWaveCost = 4;        // of starting a wave of blocks, and of filling their pipelines
constexpr double kSummaryCost = 0.55;  // of one summarised tile
constexpr double kChainCost = 6;       // of two more launches, besides their waves
constexpr int kShortestSegment = 4;    // tiles

// A block of a sweep takes a bundle of work items (work.cuh) one after another, and so starts only once for all of
// them. Packed items are bundled by their cost, on the card (listing.cu). Others are dealt to the bundles in turn.
struct Bundling {
  int items;    // the first so many are bundled, and each later one has a block to itself
  int bundles;  // for packed items an upper bound
  int size;     // the most items in a bundle
  int shares;   // of the cost of all items: about so much makes a bundle. 0: they are dealt in turn

  // While bundles are listed.
  constexpr int slots() const { return shares + items / size + 1; }
};
constexpr int kMostListedBundles = 1024;  // and slots. More than that fill the card evenly in any order

// A sequence is cut after `lead_tiles`, and then after every `segment_tiles`. With too few strands for the card, the
// scan then takes three launches:
//   1. each lead is scanned in full, while each later segment is summarised: its end state, starting from zero;
//   2. the summaries are chained into the true state at each cut;
//   3. the later segments are scanned in full.
// With a few too many, it is a relay: each launch fills the card once, with segments whose predecessors have ended.
// A replay whose forward has kept a checkpoint at each cut takes one launch. Other packed sweeps choose the two
// lengths on the card, for the sequences that they find (listing.cu).
struct Split {
  int lead_tiles, segment_tiles;
  int cuts_per_row;  // of the batch; for packed sequences an upper bound. 0: nothing is cut.
  int cuts;
  int relay_blocks;  // of each launch of a relay; 0 if it is none
  float time;        // an estimate
  bool at_checkpoints;
  Bundling bundling;
  float blocks_per_strand;  // that the card holds at once; for that choice

  // The blocks of a strand that scan.
  constexpr int64_t places(const Shape& shape) const {
    return bundling.bundles + (shape.sequences + cuts - bundling.items);
  }
};

// What listing.cu finds out about packed sequences, for one sweep.
struct Listing {
  struct alignas(8) Bundle {
    int first, count;  // in `items`
  };

  struct Cuts {
    int lead_tiles, segment_tiles;
    int count;  // that are made
  };

  // Unless the cuts are at checkpoints.
  Cuts* cuts;
  int* first_cuts;     // of each sequence
  int* cut_sequences;  // of each cut
  Bundle* bundles;     // the costliest first, and those without items last
  int* items;
};

// A tile of a packed sequence. Those that are used come first, and no tokens remain in the others.
struct alignas(16) ListedTile {
  int sequence, token, remaining, starts_sequence;
};

// Hands out the parts of a workspace. With a null base it only adds up their sizes.
class Arena {
 public:
  explicit Arena(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  template <class T>
  T* take(int64_t count) {
    T* part = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += ceil_div<int64_t>(count * sizeof(T), 256) * 256;
    return part;
  }

  int64_t used() const { return used_; }

 private:
  char* base_;
  int64_t used_ = 0;
};

// Indexed by strand, then cut. Phases are in turns, and decays are base-2 logarithms.
struct CutBuffers {
  float* states;  // kChannels x padded_columns: the summary of the segment before the cut, then the state at the cut
  float* phases;  // angle_pitch, at the cut
  float* phase_sums;  // angle_pitch, over the segment before the cut
  float* decay_sums;  // over the segment before the cut
};

// The states and phases that a forward leaves for its backward's replay. The forward's own cuts would not do: its lead
// is short, so the replay's blocks would be uneven and one too many for the card.
struct Checkpoints {
  Split split;         // of the replay. Without cuts, nothing is kept
  CutBuffers at_cuts;  // of all heads
  int64_t bytes;

  Checkpoints() = default;
  // They lie at `base`, which may be null if only their size is wanted.
  Checkpoints(const PathSpec& path, const Shape& shape, const Device& device, void* base = nullptr);

  CutBuffers from_head(const Shape& shape, int first_head) const;
};

// Inputs in the order in which threads hold them.
struct Arranged {
  float* weights;  // (H, slices): the parameters
  float* rates;    // (tiles, panels with angles): those of shared angles
};

// What a path keeps between its own kernels. A null buffer is not needed.
struct Staging {
  float* weights;  // (H, the path's weight_count)
  View<5> y, dy;   // (B, S, R, heads of a round, padded_channels): Y before the norm, and its gradient
  int span;        // tokens to a block of the gate kernels
  // A snapshot of a pool's rows: one slice of a head overwrites them, and another may not have started by then.
  View<3> angle;  // (n, H, A)
  View<4> k;      // (n, R, H, N)
  float* rates;   // (B, S, kBlockAngles): shared angles, squashed once for all heads
  Arranged arranged;
  float* norm_sums;  // by record, if the slices of a head must exchange them
};

// Staging::span for these heads: short enough to fill the card.
int choose_span(const Shape& shape, int heads, const Device& device, int longest);

struct ForwardNeeds {
  bool norm = false;
  bool in_place = false;  // the initial and the final state are one pool
  bool squashes_shared_angles = true;
  bool batch_invariant = false;
};

// Heads that are swept together.
struct Portion {
  int first_head, heads;
  Split split;
  CutBuffers cuts;
};

struct ForwardBuffers {
  // The second has the few heads, if any, that would spoil the first one's fit to the card.
  std::array<Portion, 2> portions;
  Listing listing;
  Staging staging;
};

ForwardBuffers take_forward_buffers(Arena& arena, const PathSpec& path, const Shape& shape, const Device& device,
                                    const ForwardNeeds& needs);

// S at the start of each tile, or dS at its end. Unless the caller gives a state, S is zero at the start of a sequence,
// and likewise dS at its end. Those are then left out, so that a sequence of one tile or none takes no room.
struct RecordedStates {
  char* states;  // by tile, then strand
  bool has_ends;

  // What to take off the number of a tile of this sequence.
  constexpr int left_out(int sequence, bool is_adjoint) const { return has_ends ? 0 : sequence + !is_adjoint; }
};
// Stand in for those left out. If all SMs read one, few of L2's slices would serve them. Other counts were not
// measured.
constexpr int kZeroStates = 8;

// What the backward's sweeps leave for its gradient kernel. Indexed by tile, then strand.
struct Records {
  char* tiles;    // record_bytes each
  float* phases;  // angle_pitch each, at the tile's start
  bool with_states;
  RecordedStates apart[2];  // of the replay and of the adjoint pass
};

// Gradients of the weights per channel, still to be summed over blocks: (places, H, R, padded_channels).
struct ChannelSums {
  View<4> mimo_v;
  View<4> mimo_z;  // before the factor mimo_o norm_weight
  View<4> out;     // of the product of mimo_o and norm_weight
  View<4> skip;    // of D; R is 1
};

// Which parts of the backward a call needs.
struct BackwardNeeds {
  bool keys = true, biases = true, angles = true;
  bool gradient_kernel = true;  // for any of those, or for adt, dt or trap
  bool mimo_v = true, mimo_z = true, out = true, skip = true;
  bool angles_per_head = false;
  bool squashes_shared_angles = true;
  bool norm = false;
  bool initial_state = false;  // is given
  bool final_state = false;    // has a gradient
  bool final_frame = false;    // its ssm or k has, so they are computed again
};

// A block of the gradient kernel sums dq and dk over a chunk of heads of one group. To bound the records, a large call
// takes its chunks in several rounds. A head's work on a tile is shared by the blocks of several layers: slices, which
// each add to all of dq and dk, or panels, which each make their own columns.
struct BackwardSchedule {
  bool starts_early;  // as in SweepSpec
  int layers;
  int key_layers;                   // that add to the same columns
  int span;                         // as in Staging
  int64_t sweep_items, gate_items;  // of ChannelSums: for mimo_v, and for the others
  int bundled_items;                // of the replay
  int64_t tiles;                    // for packed sequences an upper bound
  int64_t tile_runs;                // a block takes every so many-th tile, and has one sum of the biases for them
  bool sums_biases_by_pair;         // as a thread holds them: by pair, side, padded rank and half
  int chunks, round_chunks;
  // Where no two blocks of a round add to the same dq and dk, the gradient kernel rounds and writes them itself. If
  // they come from several rounds, each carries its sums over to the next.
  bool finishes_keys, carries_keys;
  int round_heads;  // the most that a round has
  Split split;      // of the adjoint pass, and of a replay without checkpoints

  constexpr int bias_ranks(const Shape& shape) const { return sums_biases_by_pair ? padded_rank(shape) : shape.rank; }
  constexpr int first_head(const Shape& shape, int chunk) const { return int64_t{chunk} * shape.heads / chunks; }
};

BackwardSchedule schedule_backward(const PathSpec& path, const Shape& shape, const Device& device,
                                   const Checkpoints& checkpoints);

// Gradients of a token's scalars, as the gradient kernel leaves them.
enum TokenGradient { kOfAdt, kOfGamma, kOfRest, kOfPhaseStep, kTokenGradients };  // rest = dt - gamma

// A null buffer is not needed. "Part" is a chunk and a key layer.
struct BackwardBuffers {
  Listing replay_listing, adjoint_listing;
  ListedTile* listed_tiles;
  int64_t* used_tiles;
  CutBuffers cuts;
  Records records;
  Staging staging;
  float* weights;        // (H, slices, strand_weight_count)
  float* key_sums;       // (parts, q or k, B, S, R, padded_columns)
  float* carried_keys;   // (tiles, panels), then q and k as the threads hold them
  float* bias_sums;      // (tile runs, H, key layers), then by pair or (q or k, R, padded_columns)
  float* token_sums;     // (layers, B, H, S, kTokenGradients)
  float* final_ssm;      // (n, H, P, N)
  float* final_k;        // (n, R, H, N)
  float* final_v;        // (n, H, P)
  float* initial_dssm;   // (n, H, P, N)
  float* angle_offsets;  // (n, H, angle_pitch): what the final state adds to the gradient of every phase
  float* first_rest;     // (n, H): the gradient of the first token's `rest`
  float* zeroed;         // covers those below
  int64_t zeroed_count;
  float* angle_sums;  // (chunks, or H if the angles are per head, key layers, angle blocks, B, S, kBlockAngles)
  char* zero_states;
  ChannelSums channel_sums;
  int64_t mimo_v_items;  // of ChannelSums: the edges add to it by sequence
};

BackwardBuffers take_backward_buffers(Arena& arena, const PathSpec& path, const Shape& shape, const Device& device,
                                      const BackwardSchedule& schedule, const BackwardNeeds& needs);

}  // namespace mamba3::scan
