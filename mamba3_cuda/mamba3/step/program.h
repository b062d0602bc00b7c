// A call as the step kernel reads it. The host reduces the small inputs to one table of copies into shared memory,
// which the threads share out. Were every thread to work out its own addresses, that would be most of its instructions.
#pragma once

#include <bit>

#include "mamba3/step/ring_layout.h"
#include "mamba3/step/step.h"

namespace mamba3::step {

// `rows` rows of `count` pieces, once or for each token. Strides are in bytes.
struct alignas(8) Copy {
  const char* data;
  int64_t sequence_stride, head_stride, token_stride, row_stride, piece_stride;
  uint32_t to;
  uint16_t to_token_stride;  // 0: once
  uint16_t count;
  uint8_t rows;
  uint8_t piece_bytes;  // a vector if the rows allow it, and otherwise an element
  bool by_slot, by_group;
  bool spans_draft;  // a piece for each token of a packed draft, whatever `count` says
};

// Where an input lands. It keeps its dtype.
struct Landing {
  int offset, token_bytes;
  int element_bytes;  // 0: the input is absent
};

// An index that the kernel reads as a low word and, if there is one, a high word.
struct Slots {
  const char* data;  // null: sequence i has row i
  int64_t stride;    // in bytes
  unsigned limit;    // the rows of the pool that a low word can name
  bool has_high_word;
};

// The released models' sizes have instances of the kernel to themselves, for one token and for several.
enum class Instance { kAnySizes, kUsualToken, kUsualDraft };

constexpr Shape usual_shape(int rank) {
  return {.seqlen = kMaxDraft, .headdim = 64, .d_state = kTileColumns, .rank = rank, .dtype = DType::kBFloat16};
}

struct Program {
  Program(const StepParams& params, const Device& device);

  Geometry geometry;
  unsigned heads, group_heads, headdim, d_state, angles, rank, rank_groups, tokens, round;
  unsigned sequences, packed_tokens;
  unsigned first_token = 0;                           // of a packed draft; a block sets it, and `tokens`
  unsigned rows;                                      // of the pool
  unsigned keys, queries, rank_bytes, token_columns;  // see Layout
  // A sequence before `prefetch_end` fetches the state of the one `prefetch_distance` further on into L2.
  unsigned prefetch_distance, prefetch_bytes, prefetch_end;
  unsigned early_blocks;     // those that may start while the grid before is running
  bool fills_tiles = false;  // known at compile time, or false
  bool fills_warps = false;  // likewise, that every warp has rows: the usual instances with a ring
  bool ssm_has_vectors, stores_every_token, skip_per_channel, seed_per_sequence, is_packed;
  Options options;
  float q_eps, k_eps, least_rate;  // see Activations
  bool softplus_rate;
  Slots slots;
  View<1> seed, bounds;
  View<2> out_slots;
  StateViews pool;
  Rows y;
  Landing landings[kInputCount] = {};
  // For a byte permutation of an aligned word of an input and a default, whose low half is zero. They give an element
  // in the high bytes, or the default if the input is absent. The low selector is for even elements, and the high for
  // odd.
  uint32_t selectors[kInputCount] = {};

  constexpr unsigned input_row(unsigned sequence) const { return is_packed ? first_token : sequence; }

  constexpr Instance instance() const {
    if (headdim != kUsual.headdim || d_state != kUsual.d_state || !ssm_has_vectors || options.keep_ranks) {
      return Instance::kAnySizes;
    }
    if (tokens == 1 && rank_groups == 1 && !is_packed) return Instance::kUsualToken;
    return round == kMaxRound ? Instance::kUsualDraft : Instance::kAnySizes;
  }

  // Changes nothing in a 16-bit program of that instance, but shows the compiler what is in it.
  template <Instance kInstance, bool kHasRing = false>
  constexpr void assume() {
    fills_tiles = kInstance != Instance::kAnySizes, fills_warps = fills_tiles && kHasRing;
    if constexpr (kInstance != Instance::kAnySizes) {
      constexpr Geometry usual(kUsual);
      constexpr Layout layout(kUsual, kInstance == Instance::kUsualToken ? 1 : kMaxRound, kHasRing);
      if (kInstance == Instance::kUsualToken) tokens = rank_groups = 1, is_packed = false;
      headdim = kUsual.headdim, d_state = kUsual.d_state;
      ssm_has_vectors = true, options.keep_ranks = false;
      geometry.panels = usual.panels, geometry.passes = usual.passes;
      if (kHasRing) geometry.panel_warps = usual.panel_warps;
      set_layout(layout);
    }
  }

 private:
  static constexpr Shape kUsual = usual_shape(0);

  constexpr void set_layout(const Layout& layout) {
    round = layout.round, keys = layout.keys, queries = layout.queries, rank_bytes = layout.rank_bytes;
    token_columns = layout.token_columns;
    for (int input = 0; input < kInputCount; ++input) {
      landings[input].offset = layout.inputs[input], landings[input].token_bytes = layout.token_bytes[input];
    }
  }
};

// Division of numbers below 2^31, by a multiplication.
struct Divisor {
  unsigned value, shift, multiplier;

  constexpr explicit Divisor(unsigned by)
      : value(by), shift(31 + std::bit_width(by - 1)), multiplier(ceil_div<uint64_t>(uint64_t{1} << shift, by)) {}

  constexpr unsigned quotient(unsigned x) const { return uint64_t{x} * multiplier >> shift; }
  constexpr unsigned remainder(unsigned x) const { return x - quotient(x) * value; }
};

// What a call with a ring has besides.
struct RingProgram {
  RingProgram(const StepParams& params, const Device& device);

  RingLayout layout;
  Divisor window, capacity, heads, group_heads;
  View<3> entries, mimo_v;
  Slots positions;
  unsigned mirror;   // where shared memory has a copy of the entries,
  bool is_mirrored;  // if it has room
  unsigned scores;   // where the usual instances have their ScoredEntries, which is the end for the others

  constexpr unsigned shared_bytes(const Program& p, Instance instance) const {
    const unsigned scored = instance == Instance::kAnySizes ? 0 : p.round * ceil_div(layout.capacity, kScoredEntries);
    return scores + scored * sizeof(ScoredEntries);
  }

  // As Program::assume. A kRank of 0 stands for any.
  template <Instance kInstance, int kRank>
  constexpr void assume(Program& p) {
    p.assume<kInstance, true>();
    if constexpr (kInstance != Instance::kAnySizes) {
      constexpr RingLayout usual(usual_shape(kRank), 0, 0);
      is_mirrored = true, layout.key = usual.key, p.rank_groups = 1;
      if (kRank == 0) return;
      p.rank = kRank, mirror = p.keys + kRank * p.rank_bytes;
      layout.values = usual.values, layout.scalars = usual.scalars, layout.entry = usual.entry;
    }
  }
};

struct Copies {
  Copies(const StepParams& params, const Program& program);

  unsigned count = 0;
  unsigned token_begin = 0, token_end = 0;  // those that are repeated for each token
  Copy all[kInputCount] = {};
};

}  // namespace mamba3::step
