// How a block of the step kernel covers a head, and its shared memory. Plain C++, shared with the planner.
#pragma once

#include "common/view.h"
#include "mamba3/shape.h"

namespace mamba3::step {

constexpr int kTileRows = 16;      // channels of the state that a warp holds
constexpr int kTileColumns = 128;  // a wider state is two panels, each with its own warps
constexpr int kGroupRanks = 4;     // ranks in one product, whose depth of 8 takes this token and the previous one
constexpr int kMaxRanks = 2 * kGroupRanks;
constexpr int kMaxWarps = 8;
constexpr int kMaxDraft = 16;
constexpr int kMaxRound = 4;  // tokens that are prepared together, one by each thread of a quad
constexpr int kVectorBytes = 16;

// Sums that cross warps.
struct alignas(kVectorBytes) Sums {
  float second_panel[kMaxWarps / 2][4][32];
  float warp_squares[kMaxRanks][kMaxWarps];
  float head_squares[kMaxDraft][kMaxRanks];
};

// What a head reads besides `ssm`, in the order in which it is asked for.
enum Input : int {
  // From the pool, which is furthest away.
  kPreviousK,
  kPreviousV,
  kPhase,
  // Anew for each token.
  kQ,
  kK,
  kV,
  kZ,
  kAngles,
  // Once for all tokens. Those that may be single 16-bit elements come last, because their copies block.
  kQBias,
  kKBias,
  kMimoV,
  kMimoZ,
  kMimoO,
  kNormWeight,
  kQWeight,
  kKWeight,
  kDtBias,
  kAdt,
  kDt,
  kD,
  kTrap,
  kInputCount
};

constexpr bool is_scalar(Input input) { return input == kAdt || input == kDt || input == kTrap; }

// Elements in an input's row. The scalars have one for each token.
constexpr int length_of(Input input, const Shape& s) {
  if (input == kPreviousK || input == kQ || input == kK || input == kQBias || input == kKBias) return s.d_state;
  if (input == kQWeight || input == kKWeight) return s.d_state;
  if (input == kPhase || input == kAngles) return s.angles;
  if (is_scalar(input)) return static_cast<int>(s.seqlen);
  return input == kDtBias ? 1 : s.headdim;
}

constexpr bool has_tokens(Input input) { return input >= kQ && input <= kAngles; }

// The others are of the call's type or float32.
constexpr bool has_call_type(Input input) { return input >= kQ && input <= kZ; }

constexpr bool has_ranks(Input input) {
  return input == kPreviousK || input == kQ || input == kK || (input >= kQBias && input <= kMimoO);
}

// With SMs to spare, a block gets warps that hold no rows and only share the preparation. No bit of the result changes.
struct Geometry {
  unsigned panels;
  unsigned panel_warps;  // at least a thread for each column
  unsigned passes;       // over the channels, when a head does not fit in the block's registers

  constexpr explicit Geometry(const Shape& s, bool spare_sms = false)
      : panels(ceil_div(s.d_state, kTileColumns)),
        panel_warps(panels == 1 && (spare_sms || s.headdim > kTileRows * kMaxWarps / 2) ? kMaxWarps : kMaxWarps / 2),
        passes(ceil_div<unsigned>(s.headdim, kTileRows * panel_warps)) {}

  constexpr int threads() const { return 32 * panels * panel_warps; }
};

// From one token's 16-bit queries to the next one's, with as many bytes of padding as the others have.
constexpr int narrow_columns(int columns, int token_columns) { return columns + 2 * (token_columns - columns); }

// Offsets in shared memory: the sums, the inputs that have no ranks, and a record for each rank. A record holds the
// rank's operands and its row of each input, so that one stride leads from any of them to the next rank's. What is new
// for each token has `round` rows. A ring has the keys in its entries, and in their place the queries in 16 bits.
struct Layout {
  int round;
  bool has_ring;
  int keys;           // rotated, as pairs of this token's and the previous one's
  int queries;        // rotated
  int token_columns;  // from one token's operands to the next one's
  int inputs[kInputCount] = {}, token_bytes[kInputCount] = {};
  int rank_bytes, bytes;

  constexpr Layout(const Shape& s, int tokens, bool with_ring) : round(tokens), has_ring(with_ring) {
    const int columns = Geometry(s).panels * kTileColumns;
    // The padding puts the tokens that are read together in different banks: four of them, or with a ring two.
    token_columns = columns + (round == 1 ? 0 : has_ring ? 16 : 4);
    bytes = sizeof(Sums);
    place_inputs(s, false);
    keys = bytes;
    queries =
        keys + round * (has_ring ? narrow_columns(columns, token_columns) * 2 : 2 * token_columns * sizeof(float));
    bytes = queries + round * token_columns * sizeof(float);
    place_inputs(s, true);
    // One vector more than whole rows of banks puts four ranks in different banks.
    rank_bytes = ceil_div(bytes - keys, 128) * 128 + kVectorBytes;
    bytes = keys + s.rank * rank_bytes;
  }

  // With the longest round that leaves room for four blocks on an SM. No bit of the result depends on it.
  constexpr explicit Layout(const Shape& s, const Device& device = {9, 0}, bool with_ring = false)
      : Layout(s, s.seqlen > 1 ? kMaxRound : 1, with_ring) {
    while (round > 1 && bytes > shared_bytes_per_sm(device) / 4 - 1024) *this = Layout(s, round / 2, has_ring);
  }

 private:
  // With room up to the end of a tile, for any number of angles, and for float32 where that may come.
  constexpr void place_inputs(const Shape& s, bool with_ranks) {
    for (int index = 0; index < kInputCount; ++index) {
      const Input input = static_cast<Input>(index);
      if (has_ranks(input) != with_ranks || (has_ring && input == kPreviousK)) continue;
      const int length = input == kPhase || input == kAngles ? s.d_state / 2 : length_of(input, s);
      const int element_bytes = has_call_type(input) && s.dtype != DType::kFloat32 ? 2 : 4;
      const int room = ceil_div(length, kTileRows) * kTileRows * element_bytes;
      if (input == kPreviousV || input == kPhase) {
        // Read before Sums::second_panel is written. Only in its place does the largest shape fit in 99 KB.
        inputs[input] = input == kPhase ? sizeof(Sums::second_panel) / 2 : 0;
        continue;
      }
      inputs[input] = bytes;
      token_bytes[input] = has_tokens(input) ? room + (round > 1 ? kVectorBytes : 0) : 0;  // likewise for four tokens
      bytes += has_tokens(input) ? round * token_bytes[input] : room;
    }
  }
};

}  // namespace mamba3::step
