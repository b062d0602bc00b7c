// The sizes and the shared memory of a sweep, which all its roles agree on.
#pragma once

#include "mamba3/hopper/clock.cuh"
#include "mamba3/hopper/kernels.h"
#include "mamba3/hopper/record.cuh"
#include "mamba3/scan/work.cuh"

namespace mamba3::hopper {

// Registers of a thread, by role. Other splits were not measured. More for a role can make it spill more, so read the
// builder's report after a change.
template <Pass kPass, int R>
struct SweepRegisters {
  static constexpr int kLaunched = ptx::kRegistersPerSm / kSweepThreads;
  static constexpr bool kIsReplay = kPass == Pass::kReplay;
  static constexpr int kClock = kIsReplay && R == 2 ? 96 : 88, kRotation = kIsReplay && R <= 2 ? 96 : 104;
  static constexpr int kScores = kIsReplay && R > 1 ? 72 : 80, kState = kIsReplay ? 248 : 240;

  static_assert(kSweepThreads == 4 * kGroupThreads, "a warpgroup for each role");
  static_assert(kClock + kRotation + kScores + kState <= 4 * kLaunched,
                "a role would wait for ever for registers that no other gives up");
};

// What all the members of a block's bundle have in common.
struct Strand {
  int head, slice, group;
  int summary;      // then there is one member
  int record_step;  // from one step's record to the next one's
};

// A block's steps are numbered through all the members of its bundle, so that the rings never drain between them.
struct Bundle {
  Strand strand;
  uint32_t steps;
  uint32_t scans, members;  // the members after the scans are padding
};

// Where one member's tiles lie. Its token and record are those that step 0 would have.
struct alignas(16) Course {
  int row;
  uint32_t token;
  int end_token;  // of the sequence
  uint32_t end_step;
  uint32_t record, state_record;  // their numbers, which the card's memory keeps far below 2^32
  // What is special about the member. One without states costs the roles no look at its Work.
  enum Extra : uint32_t { kStartState = 1, kEndState = 2, kCheckpoints = 4, kLastScan = 8 };
  uint32_t extras;
  uint32_t zero_step;  // whose state the records leave out
};

__device__ __forceinline__ uint32_t record_number(uint32_t at_step_0, const Strand& strand, uint32_t step) {
  return at_step_0 + step * strand.record_step;
}

// Copies out of shared memory that ptxas knows to be the same in all lanes.
__device__ __forceinline__ Bundle uniform_copy(const Bundle& x) {
  const auto of = [&](int Strand::* field) { return int(uniform(x.strand.*field)); };
  const Strand strand{of(&Strand::head), of(&Strand::slice), of(&Strand::group), of(&Strand::summary),
                      of(&Strand::record_step)};
  return {strand, uniform(x.steps), uniform(x.scans), uniform(x.members)};
}

template <bool kWithRecord>
__device__ __forceinline__ Course uniform_copy(const Course& x) {
  Course copy{int(uniform(x.row)), uniform(x.token), int(uniform(x.end_token)), uniform(x.end_step)};
  copy.extras = uniform(x.extras);
  if constexpr (kWithRecord) {
    copy.record = uniform(x.record), copy.state_record = uniform(x.state_record), copy.zero_step = uniform(x.zero_step);
  }
  return copy;
}

template <class Type, int kN, int kR, Pass kThePass>
struct Sweep {
  using T = Type;
  static constexpr int N = kN, R = kR;
  static constexpr Pass kPass = kThePass;
  static constexpr bool kBackwards = kPass == Pass::kAdjoint;
  // Their scalars and own products. In this pass the scores have most time to spare.
  static constexpr bool kRecordsTokens = kPass == Pass::kReplay;
  static constexpr int kTokens = kRows / R;
  static constexpr int kOctets = kTokens / 8;  // column groups of an accumulator per rank
  static_assert(8 * kOctets * R == kRows, "ranks fill the tile, and share no column group");
  static_assert(sizeof(T) == 2 && (N == 64 || N == 128), "what wgmma::multiply takes");

  // A tile's keys pass through four hands: TMA, rotation, scores and state. The replay has no room for that many.
  // Values pass through three: TMA, state and the store. Other depths were not measured.
  static constexpr int kKeyStages = kPass == Pass::kReplay && R == 1 ? 3 : 4;
  static constexpr int kValueStages = 3;

  // Or else the clock is the porter. At rank 1 it has no time to spare, and the scores' first warps have less to mask.
  static constexpr bool kScoresArePorter = R == 1;

  enum NamedBarrier { kStateBarrier = 1 };

  // Going forward, queries read the state and keys write it. Going backward it is the other way round.
  struct Keys {
    Tile<kRows, N> writers, readers;
  };
  static_assert(sizeof(Keys) == 2 * kRows * N * sizeof(T), "the clock and the rotation reach readers from writers");

  // The pass's output takes the place of z, or of v. ldmatrix and stmatrix move no fewer than 16 rows.
  using TokenTile = Tile<(kTokens < 16 ? 16 : kTokens)>;
  struct ForwardValues {
    TokenTile v;
    Tile<kRows> z_then_out;
  };
  struct ReplayValues {
    TokenTile v, z_then_out;
    Tile<R == 8 ? kRows + 8 : kRows> dy;
  };
  struct AdjointValues {
    TokenTile v_then_out;
    BlockTile<kRows> dy;
  };
  using Values = std::conditional_t<kPass == Pass::kForward, ForwardValues,
                                    std::conditional_t<kPass == Pass::kReplay, ReplayValues, AdjointValues>>;

  static __device__ __forceinline__ const auto& out_of(const Values& values) {
    if constexpr (kBackwards) {
      return values.v_then_out;
    } else {
      return values.z_then_out;
    }
  }

  // For the two channels of each row of lanes.
  struct ChannelWeights {
    float2 v[R][32], half_z[R][32];
    float2 out[R][32];  // mimo_o norm_weight; with a gate, times half_z
  };

  struct Shared {
    Keys keys[kKeyStages];
    Values values[kValueStages];
    Tile<kRows> scores[2];
    Turns<kTokens> turns[2];
    Scalars<kTokens> scalars[kKeyStages];
    int remaining[kKeyStages];  // as in Stretch; guarded with the scalars
    Bundle bundle;
    Work works[kBundleSize];
    Course courses[kBundleSize];
    alignas(16) float steps[kGroupWarps][kTokens];  // dt, for each warp of the clock
    ChannelWeights weights;
    float2 column_sums[2][8][32];  // one row from each warp of the cluster
    float previous_key[R * N];

    // sweep.cuh has their table.
    Ring<kKeyStages> keys_loaded, keys_ready;
    Ring<2> later_turns_ready, turns_free, scores_ready, column_sums_ready;
    Ring<kValueStages> values_loaded;
    Ring<4> tile_done;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  static constexpr int kTokenStep = kBackwards ? -kTokens : kTokens;

  static __device__ __forceinline__ int record_step(const Work& work) {
    return kBackwards ? -work.strands : work.strands;
  }

  static __device__ __forceinline__ Course course_of(const SweepParams& p, const Work& work, uint32_t first_step) {
    const int first_tile = kBackwards ? work.tiles - 1 - work.first_step : work.first_step;
    const RecordedStates& states = p.records.apart[kBackwards];
    const int every = p.checkpoints.split.segment_tiles;
    const bool has_start = work.resumed || (work.cut_before >= 0 && !work.summary);
    const bool has_end = !work.skips_end && (work.cut_after >= 0 || p.boundary.final.ssm);
    const bool has_checkpoints = kPass == Pass::kForward && every > 0 && work.first_step + work.steps > every;
    const uint32_t record = uint32_t(work.first_record) - first_step * record_step(work);
    return {.row = work.sequence.row,
            .token = work.sequence.begin + first_tile * kTokens - first_step * uint32_t(kTokenStep),
            .end_token = work.sequence.end,
            .end_step = first_step + work.steps,
            .record = record,
            .state_record = record - uint32_t(states.left_out(work.sequence.index, kBackwards)) * work.strands,
            .extras =
                has_start * Course::kStartState | has_end * Course::kEndState | has_checkpoints * Course::kCheckpoints,
            .zero_step = !states.has_ends && work.first_step == 0 ? first_step : UINT32_MAX};
  }

  static __device__ __forceinline__ Course course_at(const Shared& shared, uint32_t member) {
    return uniform_copy<kPass != Pass::kForward>(shared.courses[member]);
  }

  // Past the course's last step it is empty, so that fetching ahead needs no special case.
  static __device__ __forceinline__ Stretch stretch_of(const Course& course, int head, uint32_t step) {
    const int token = course.token + step * uint32_t(kTokenStep);
    return {course.row, head, token, step < course.end_step ? course.end_token - token : 0};
  }

  static __device__ __forceinline__ int remaining_at(const Course& course, uint32_t step) {
    return stretch_of(course, 0, step).remaining;
  }

  static __device__ __forceinline__ TileRecord<R>& record_of(const SweepParams& p, const Strand& strand,
                                                             const Course& course, uint32_t step) {
    const uint64_t number = record_number(course.record, strand, step);
    return *reinterpret_cast<TileRecord<R>*>(p.records.tiles +
                                             number * uint32_t(record_bytes(R, p.records.with_states)));
  }

  static __device__ __forceinline__ BlockTile<N>& recorded_state(const SweepParams& p, const Strand& strand,
                                                                 const Course& course, uint32_t step) {
    return reinterpret_cast<BlockTile<N>*>(
        p.records.apart[kBackwards].states)[record_number(course.state_record, strand, step)];
  }
};

// The row of the initial angle and key. The first slice of a head overwrites those of a pool while the second may still
// need them, so then they come from a snapshot.
__device__ __forceinline__ int64_t angle_and_key_row(const SweepParams& p, const Work& work) {
  return p.from_snapshot ? work.sequence.index : work.state_row;
}

}  // namespace mamba3::hopper
