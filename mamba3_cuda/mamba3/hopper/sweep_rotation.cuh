// The role of a sweep that makes Q and K out of q and k.
#pragma once

#include "mamba3/hopper/sweep_layout.cuh"
#include "mamba3/scan/factors.cuh"

namespace mamba3::hopper {

// Four neighbouring rotary pairs of one row: 16 bytes in a row if interleaved, or twice 8 bytes half the key_width
// apart.
template <int N, bool kInterleaved>
struct Quad {
  static constexpr int kBlocks = N / 2 / kBlockAngles, kPieces = kInterleaved ? 1 : 2, kPieceWords = 4 / kPieces;
  uint32_t words[4];

  // The quads that the call lacks have the columns after its own, which TMA has filled with zeros.
  static __device__ __forceinline__ int column(int quad, int piece, int width) {
    if (kInterleaved) return 8 * quad;
    return 4 * quad + (8 * quad < width ? piece * width / 2 : piece ? N / 2 : width / 2);
  }

  // Where the pieces of a thread's quads lie in a tile, from the offset of its first piece.
  class Pieces {
   public:
    __device__ __forceinline__ Pieces(int quad, int width) {
      const auto offset = [&](int block, int piece) {
        return Tile<kRows, N>::offset(0, column(8 * block + quad, piece, width));
      };
#pragma unroll
      for (int i = 1; i < kBlocks * kPieces && !kInterleaved; ++i)
        flips_[i] = ptx::opaque(offset(i / 2, i % 2) ^ offset(0, 0));
    }

    // `down` rows on, within an aligned run of rows.
    __device__ __forceinline__ uint32_t move(uint32_t offset, int block, int piece, int down) const {
      if (kInterleaved) return (offset ^ 16 * down) + block * Tile<kRows, N>::kPanelBytes + 128 * down;
      return (offset ^ flips_[2 * block + piece] ^ 16 * down) + 128 * down;
    }

   private:
    uint32_t flips_[kBlocks * kPieces] = {};
  };

  __device__ __forceinline__ void load(uint32_t tile, const Pieces& pieces, uint32_t offset, int block, int down) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      ptx::load_shared<kPieceWords>(words + 2 * i, tile + pieces.move(offset, block, i, down));
    }
  }

  __device__ __forceinline__ void store(uint32_t tile, const Pieces& pieces, uint32_t offset, int block,
                                        int down) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      ptx::store_shared<kPieceWords>(tile + pieces.move(offset, block, i, down), words + 2 * i);
    }
  }

  template <class T>
  __device__ __forceinline__ void add(const float (&factored_bias)[8]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = add_factored<T>(words[i], factored_bias[2 * i], factored_bias[2 * i + 1]);
  }

  template <class T>
  __device__ __forceinline__ void add_and_turn(const float (&bias)[8], const float2 (&turns)[4]) {
    float x[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<T>(words[i]);
      x[2 * i] = pair.x + bias[2 * i], x[2 * i + 1] = pair.y + bias[2 * i + 1];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) rotate(x[kInterleaved ? 2 * i : i], x[kInterleaved ? 2 * i + 1 : i + 4], turns[i]);
    pack_all<T>(words, x);
  }
};

// The biases of a thread's quads. Code that runs once misses the instruction cache, so the lanes that need the
// same biases each read and factor a share. On an H100 that takes 1.4 us off a forward of 512 tokens.
template <class S, bool kInterleaved, int kSides, int kBlocks>
__device__ __forceinline__ void read_biases(float (&bias)[kSides][kBlocks][8], const SweepParams& p, int head,
                                            const Place& at) {
  constexpr int kShare = S::R == 8 ? 8 : 4, kSharers = 2 * 8 / kShare;
  const int sharer = at.lane / 8 % kSharers, rank = at.thread / 8 * 4 / S::kTokens;
  const View<3>& view = (sharer % 2 == 0) == S::kBackwards ? p.in.q_bias : p.in.k_bias;
  const int64_t stride = view.stride[2];
  uint32_t bits[kBlocks][kShare] = {};
  const auto fetch_as = [&]<class Bits>(Bits) {
#pragma unroll
    for (int i = 0; i < kBlocks * kShare; i += 4) {
      const int block = i / kShare, quad = 8 * block + at.lane % 8, piece = (sharer / 2 * kShare + i % kShare) / 4;
      const int pairs = rank < p.shape.rank ? p.shape.d_state / 2 : 0, pair = 4 * quad + (kInterleaved ? 2 * piece : 0);
      const Bits* from = view.at<Bits>(head, rank, kInterleaved ? 2 * pair : pair + piece * pairs);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        bits[block][i % kShare + j] =
            ptx::load_global_if<Bits>(pair + (kInterleaved ? j / 2 : j) < pairs, from + j * stride);
      }
    }
  };
  if (view) view.element == Element::kFloat32 ? fetch_as(uint32_t{}) : fetch_as(uint16_t{});
  float own[kBlocks][kShare];
#pragma unroll
  for (int i = 0; i < kBlocks * kShare; ++i) {
    own[i / kShare][i % kShare] = decode<typename S::T>(view, bits[i / kShare][i % kShare]);
  }
  if (angle_blocks(p.shape) < kBlocks) factor_pairs<typename S::T>(own[kBlocks - 1]);
#pragma unroll
  for (int i = 0; i < kSides * kBlocks * 8; ++i) {
    const int side = i / 8 / kBlocks, block = i / 8 % kBlocks, source = side + i % 8 / kShare * 2;
    bias[side][block][i % 8] = __shfl_sync(kAllLanes, own[block][i % kShare], at.lane % 8 + 8 * source, 8 * kSharers);
  }
}

// Adds the biases to q and k and turns them, in place. A thread has four rows of one rank, and a quad of each block.
template <class S, bool kInterleaved, bool kSummary, bool kPlainKeys = false>
__device__ __forceinline__ void rotation_role(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared) {
  using T = typename S::T;
  using Quad = Quad<S::N, kInterleaved>;
  constexpr int kMaxBlocks = S::N / 2 / kBlockAngles;
  constexpr int kTurnRowBytes = kBlockAngles * sizeof(uint32_t);
  constexpr int kSides = kSummary ? 1 : 2;  // writers, then readers
  static_assert(kGroupThreads / 8 * 4 == kRows && 8 * 4 == kBlockAngles, "eight threads share four rows of a block");
  static_assert(S::kTokens % 4 == 0, "those rows have one rank");
  const Place at;
  const int own_quad = at.thread % 8, first_row = at.thread / 8 * 4, first_token = first_row % S::kTokens;

  const int width = key_width(p.shape, {.interleaved = kInterleaved});
  const uint32_t first_offset = kept(Tile<kRows, S::N>::offset(first_row, Quad::column(own_quad, 0, width)));
  const typename Quad::Pieces pieces(own_quad, width);
  const uint32_t first_turn =
      kept((first_token * kBlockAngles + Turns<S::kTokens>::column(first_token, 4 * own_quad)) * sizeof(uint32_t));

  float bias[kSides][kMaxBlocks][8];
  ptx::follow_earlier_grids();
  if constexpr (!kPlainKeys) read_biases<S, kInterleaved>(bias, p, bundle.strand.head, at);

  uint32_t turn = 0;
  const auto make_tile = [&]<bool kTurnsAll>(uint32_t step) {
    const auto tile = [&](int side) {
      return shared.keys[step % S::kKeyStages].writers.address() + side * sizeof(Tile<kRows, S::N>);
    };
    // Two rows at a time, of the blocks from `low` to `high`; only the lowest is turned. The loop stays rolled, because
    // all the roles together must fit in the instruction cache, which holds about 2,000 instructions on an H100.
    const auto transform = [&](int low, int high) {
      uint32_t offset = first_offset, turns_at = ptx::shared_address(&shared.turns[turn % 2]) + first_turn;
#pragma unroll 1
      for (int pair = 0; pair < 2; ++pair, offset = pieces.move(offset, 0, 0, 2), turns_at += 2 * kTurnRowBytes) {
        Quad quads[kMaxBlocks][2][kSides];
        uint32_t pairs[2][4];
#pragma unroll
        for (int i = 0; i < (high - low + 1) * 2 * kSides; ++i) {
          const int block = high - i / kSides / 2, down = i / kSides % 2, side = i % kSides;
          quads[block][down][side].load(tile(side), pieces, offset, block, down);
        }
#pragma unroll
        for (int down = 0; down < 2; ++down) ptx::load_shared<4>(pairs[down], turns_at + down * kTurnRowBytes);
#pragma unroll
        for (int i = 0; i < (high - low + 1) * 2 * kSides; ++i) {
          const int block = high - i / kSides / 2, down = i / kSides % 2, side = i % kSides;
          const float2 turns[4] = {unpack<f16>(pairs[down][0]), unpack<f16>(pairs[down][1]),
                                   unpack<f16>(pairs[down][2]), unpack<f16>(pairs[down][3])};
          Quad& quad = quads[block][down][side];
          block == low ? quad.template add_and_turn<T>(bias[side][block], turns)
                       : quad.template add<T>(bias[side][block]);
          quad.store(tile(side), pieces, offset, block, down);
        }
      }
      shared.turns_free[turn++].arrive_warp_if(true);
    };
    shared.keys_loaded.wait(step);
    const int remaining = shared.remaining[step % S::kKeyStages];
    if constexpr (kPlainKeys) {
      shared.turns_free[turn++].arrive_warp();
    } else if constexpr (kTurnsAll) {
      transform(kMaxBlocks - 1, kMaxBlocks - 1);
      shared.later_turns_ready.wait(step);
      transform(0, 0);
    } else {
      transform(0, kMaxBlocks - 1);
    }
    // Rows past the end may hold the next sequence, NaNs and all.
    if (remaining < S::kTokens) [[unlikely]] {
#pragma unroll 1
      for (int down = 0; down < 4; ++down) {
        if (first_token + down < remaining) continue;
#pragma unroll
        for (int i = 0; i < kSides * kMaxBlocks; ++i)
          Quad{}.store(tile(i % kSides), pieces, first_offset, i / kSides, down);
      }
    }
    ptx::fence_async_shared();
    shared.keys_ready[step].arrive_warp_if(true);
  };
  // Each has a loop of its own, with no other code to jump over.
  if (!kPlainKeys && kMaxBlocks > 1 && angle_blocks(p.shape) > 1) {
    for (uint32_t step = 0; step < bundle.steps; ++step) make_tile.template operator()<true>(step);
  } else {
    for (uint32_t step = 0; step < bundle.steps; ++step) make_tile.template operator()<false>(step);
  }
}

}  // namespace mamba3::hopper
