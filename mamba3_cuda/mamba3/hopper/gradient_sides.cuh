// The two sides of the gradient kernel. One makes dq and the other dk, with the same code: X is Q or K.
#pragma once

#include "mamba3/hopper/gradient_layout.cuh"
#include "mamba3/scan/factors.cuh"

namespace mamba3::hopper {

// Sixteen angles of an accumulator of N columns: two blocks of 16 columns, of which a thread has four pairs in each
// row.
template <int N, bool kInterleaved>
struct AngleGroup {
  static constexpr int kCount = N / 32;

  static constexpr int block(int group, int which) { return kInterleaved ? 2 * group + which : group + which * kCount; }
  // Of the group's 16 elements, those of pair k in row h; and where an element is in the accumulator.
  static constexpr int low(int k, int h) { return kInterleaved ? 4 * k + 2 * h : k / 2 * 4 + 2 * h + k % 2; }
  static constexpr int high(int k, int h) { return low(k, h) + (kInterleaved ? 1 : 8); }
  static constexpr int index(int group, int element) { return 8 * block(group, element / 8) + element % 8; }
};

template <class G, bool kInterleaved, int kBlocks>
class SideRole {
 public:
  using T = typename G::T;
  using Stage = typename G::Stage;
  using KeyTile = Tile<kRows, G::N>;
  using Group = AngleGroup<G::N, kInterleaved>;
  static constexpr int N = G::N;
  static constexpr int kTurnedGroups = 2 * kBlocks;

  __device__ __forceinline__ SideRole(const GradientParams& p, const TileWork& work, typename G::Shared& shared,
                                      int side)
      : p_(p), work_(work), shared_(shared), side_(side) {}

  __device__ __forceinline__ void run() {
    float sum[N / 2] = {};
    shared_.keys_loaded.wait(0);
    if (work_.remaining < G::kTokens) [[unlikely]] {
      clear_rows_past_end();
    }
    for (uint32_t step = 0; step < work_.heads; ++step) {
      Stage& stage = shared_.stages[step % 2];
      shared_.prepared.wait(step);
      shared_.crosses_ready.template wait_before<1>(step);  // so the other side has finished with the last X
      if (kBlocks > 0 || step == 0 || !has_plain_keys(p_.shape, p_.in)) rotate_keys(stage);
      float dx[N / 2];
      uint32_t operand[16];
      read_operand(operand, side_ == kQuerySide, stage.record.dy, stage.values);
      ptx::fence_async_shared();
      shared_.rotated_ready[step].arrive_warp();

      // dQ = dY S, or dK = V dS
      multiply(dx, operand, stage.state_of(side_), false);
      weigh_state_product(dx, stage);
      if (side_ < N / 64) contract_states(stage);
      // dQ += scores K, or dK += scores' Q. Both use the same rounded scores, so that their crosses cancel exactly.
      shared_.scores_ready.wait(step);
      read_operand(operand, side_ == kKeySide, stage.values, stage.values);
      multiply(dx, operand, shared_.rotated[1 - side_], true);

      if (kBlocks > 0) ptx::sync_threads(G::kSidesBarrier, 2 * kGroupThreads);  // the crosses overwrite the states
#pragma unroll
      for (int group = 0; group < kTurnedGroups; ++group) write_crosses(dx, stage, group);
      shared_.crosses_ready[step].arrive_warp();

      if (p_.dfinal.k && side_ == kKeySide && work_.remaining <= G::kTokens && work_.layer == 0) [[unlikely]] {
        add_final_key(dx, step);
      }
#pragma unroll
      for (int group = 0; group < kTurnedGroups; ++group) turn_back(dx, stage, group);
#pragma unroll
      for (int i = 0; i < N / 2; ++i) sum[i] += dx[i];
      if (p_.buffers.bias_sums) write_bias_sums(dx, step);
    }
    if (p_.buffers.key_sums) write_sum(sum);
  }

 private:
  __device__ __forceinline__ uint32_t row(int h) const { return 16 * at_.warp + 8 * h + at_.g; }
  __device__ __forceinline__ uint32_t token(int h) const { return (16 * at_.warp + 8 * h) % G::kTokens + at_.g; }
  __device__ __forceinline__ uint32_t rank(int h) const {
    return (16 * at_.warp + (G::R == 8 ? 8 * h : 0)) / G::kTokens;
  }
  __device__ __forceinline__ uint32_t position(int group) const { return 16 * (group % 2 ^ at_.g % 2) + 4 * at_.c; }

  __device__ __forceinline__ void read_group(uint32_t (&words)[8], const KeyTile& tile, int group) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::load_matrices<false>(words + 4 * i, tile.at_block(fragment_, Group::block(group, i)));
  }

  __device__ __forceinline__ void read_group(float (&x)[16], const KeyTile& tile, int group) const {
    uint32_t words[8];
    read_group(words, tile, group);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[2 * i] = unpack<T>(words[i]).x, x[2 * i + 1] = unpack<T>(words[i]).y;
  }

  __device__ __forceinline__ void read_turns(float2 (&turns)[4], const Stage& stage, int group, int h) const {
    const uint4 pairs = *reinterpret_cast<const uint4*>(&stage.turns[group / 2].pairs[token(h)][position(group)]);
    turns[0] = unpack<f16>(pairs.x), turns[1] = unpack<f16>(pairs.y);
    turns[2] = unpack<f16>(pairs.z), turns[3] = unpack<f16>(pairs.w);
  }

  // They may hold the next sequence, NaNs and all. Their dY and V are zero, so any finite value will do.
  __device__ __forceinline__ void clear_rows_past_end() const {
#pragma unroll 1
    for (int block = 0; block < N / 16; ++block) {
      uint32_t words[4];
      ptx::load_matrices<false>(words, shared_.raw[side_].at_block(fragment_, block));
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = token(i % 2) < work_.remaining ? words[i] : 0;
      ptx::store_matrices<false>(shared_.raw[side_].at_block(fragment_, block), words);
    }
    __syncwarp();
  }

  // Left operands go through registers, so that the sides differ in their loads and not in their products.
  template <class Rows, class Columns>
  __device__ __forceinline__ void read_operand(uint32_t (&a)[16], bool transposed, const Rows& rows,
                                               const Columns& columns) const {
    if (transposed) {
      const uint32_t fragment = std::is_same_v<Rows, Tile<kRows>> ? transposed_fragment_ : dy_fragment_;
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::load_matrices<true>(a + 4 * i, rows.at_row(fragment, 16 * i));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::load_matrices<false>(a + 4 * i, columns.at_block(fragment_, i));
    }
    wgmma::pin(a);
  }

  template <class Right>
  static __device__ __forceinline__ void multiply(float (&dx)[N / 2], const uint32_t (&left)[16], const Right& right,
                                                  bool accumulate) {
    if (accumulate) wgmma::pin(dx);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) wgmma::multiply<T>(dx, left + 4 * i, right.over_rows(i), accumulate || i > 0);
    wgmma::commit();
    wgmma::wait<0>();
    wgmma::pin(dx);
  }

  __device__ __forceinline__ void rotate_keys(const Stage& stage) const {
#pragma unroll
    for (int group = 0; group < Group::kCount; ++group) {
      float bias[16];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int h = i % 2, first = i / 2 * 8 + 2 * h;
        const float4 four = *reinterpret_cast<const float4*>(
            &stage.weights.bias[side_][rank(h)][16 * Group::block(group, i / 2) + 4 * at_.c]);
        bias[first] = four.x, bias[first + 1] = four.y, bias[first + 4] = four.z, bias[first + 5] = four.w;
      }
      uint32_t words[8];
      if (group < 2 || group < kTurnedGroups) {
        float x[16];
        read_group(x, shared_.raw[side_], group);
#pragma unroll
        for (int i = 0; i < 16; ++i) x[i] += bias[i];
#pragma unroll
        for (int h = 0; h < 2 && kBlocks > 0; ++h) {
          float2 turns[4];
          read_turns(turns, stage, group, h);
#pragma unroll
          for (int k = 0; k < 4; ++k) rotate(x[Group::low(k, h)], x[Group::high(k, h)], turns[k]);
        }
        pack_all<T>(words, x);
      } else {
        read_group(words, shared_.raw[side_], group);
#pragma unroll
        for (int i = 0; i < 8; ++i) words[i] = add_factored<T>(words[i], bias[2 * i], bias[2 * i + 1]);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::store_matrices<false>(shared_.rotated[side_].at_block(fragment_, Group::block(group, i)), words + 4 * i);
      }
    }
  }

  // S . dS and cross(S, dS) are on and beside the diagonal of S' dS. A warp takes eight rotary pairs.
  __device__ __forceinline__ void contract_states(Stage& stage) const {
    using Blocks = BlockTile<N>;
    const uint32_t eight = 4 * side_ + at_.warp, second = at_.lane / 8 % 2;
    const uint32_t octet = kInterleaved ? 2 * eight + second : eight + second * (N / 16);
    const uint32_t offset = at_.lane / 16 * Blocks::kBandBytes + octet * Blocks::kBlockBytes + at_.lane % 8 * 16;
    float left[4] = {}, right[4] = {};
#pragma unroll
    for (int band = 0; band < 8; band += 2) {
      uint32_t s[4], ds[4];
      ptx::load_matrices<true>(s, stage.record.states[0].address() + offset + band * Blocks::kBandBytes);
      ptx::load_matrices<true>(ds, stage.record.states[1].address() + offset + band * Blocks::kBandBytes);
      ptx::multiply_warp<std::is_same_v<T, bf16>>(left, s, ds[0], ds[2]);
      ptx::multiply_warp<std::is_same_v<T, bf16>>(right, s, ds[1], ds[3]);
    }
    const bool odd = at_.g % 2, on_diagonal = at_.g / 2 == at_.c;
    const float dot = !on_diagonal ? 0 : odd ? left[1] + right[3] : left[0] + right[2];
    if constexpr (kInterleaved) {
      // The even lane finishes the first octet's pair, and the odd one the second's.
      const float other = __shfl_xor_sync(kAllLanes, odd ? left[0] : right[3], 4);
      if (on_diagonal) stage.state_cross[8 * eight + 4 * odd + at_.c] = odd ? other - right[2] : left[1] - other;
    } else {
      if (on_diagonal) stage.state_cross[8 * eight + at_.g] = odd ? right[1] - left[3] : right[0] - left[2];
    }
    (&stage.state_dot[side_].x)[at_.warp] = warp_sum(dot);
  }

  // Takes what the scalars' and the angles' gradients need of the product with the state, and scales its rows.
  __device__ __forceinline__ void weigh_state_product(float (&dx)[N / 2], Stage& stage) const {
    const float* scales = side_ == kQuerySide ? stage.scalars.from_start : stage.scalars.to_end;
    const float scale[2] = {scales[token(0)], scales[token(1)]};
    float dots[2][2] = {}, crosses[8];
#pragma unroll
    for (int group = 0; group < Group::kCount; ++group) {
      float x[16];
      read_group(x, shared_.rotated[side_], group);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& element = dx[Group::index(group, i)];
        dots[i / 2 % 2][i % 2] = fmaf(x[i], element, dots[i / 2 % 2][i % 2]);
        element *= scale[i / 2 % 2];
      }
      if (side_ == kQuerySide && group < kTurnedGroups) {
#pragma unroll
        for (int k = 0; k < 4; ++k)
          crosses[group % 2 * 4 + k] = cross_of(x, dx, group, k, 0) + cross_of(x, dx, group, k, 1);
        if (group % 2) {
          reduce_scatter<8>(crosses, at_.lane);
          stage.query_cross[at_.warp][group / 2 * kBlockAngles + at_.g / 4 * 16 + 4 * at_.c + at_.g % 4] = crosses[0];
        }
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) stage.state_dots[side_][row(h)] = row_sum(dots[h][0] + dots[h][1]);
  }

  static __device__ __forceinline__ float cross_of(const float (&x)[16], const float (&dx)[N / 2], int group, int k,
                                                   int h) {
    const int low = Group::low(k, h), high = Group::high(k, h);
    return cross(x[low], x[high], dx[Group::index(group, low)], dx[Group::index(group, high)]);
  }

  __device__ __forceinline__ void write_crosses(const float (&dx)[N / 2], Stage& stage, int group) const {
    float x[16];
    read_group(x, shared_.rotated[side_], group);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      *reinterpret_cast<float4*>(&stage.crosses(side_)[group / 2][row(h)][position(group)]) = {
          cross_of(x, dx, group, 0, h), cross_of(x, dx, group, 1, h), cross_of(x, dx, group, 2, h),
          cross_of(x, dx, group, 3, h)};
    }
  }

  // The returned state holds the last token's K. The binding has made this gradient compact and float32.
  __device__ __forceinline__ void add_final_key(float (&dx)[N / 2], uint32_t step) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float* from = p_.dfinal.k.template at<float>(work_.sequence, rank(h), work_.first_head + step) + 2 * at_.c;
      const bool is_last = token(h) + 1 == work_.remaining;
#pragma unroll
      for (int i = 0; i < N / 4; ++i) {
        dx[i / 2 * 4 + 2 * h + i % 2] +=
            __uint_as_float(ptx::load_global_if<uint32_t>(is_last, from + i / 2 * 8 + i % 2));
      }
    }
  }

  __device__ __forceinline__ void turn_back(float (&dx)[N / 2], const Stage& stage, int group) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float2 turns[4];
      read_turns(turns, stage, group, h);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        rotate(dx[Group::index(group, Group::low(k, h))], dx[Group::index(group, Group::high(k, h))],
               {turns[k].x, -turns[k].y});
      }
    }
  }

  // Sums over the warp's rows of each rank.
  __device__ __forceinline__ void write_bias_sums(const float (&dx)[N / 2], uint32_t step) const {
    constexpr int kParts = bias_parts(G::R), kRanks = kParts / 4;
    float* to = bias_sums_of(p_, work_, step, 2 * kParts * N) + side_ * kParts * N;
#pragma unroll
    for (int h = 0; h < kRanks; ++h) {
      float sums[N / 4];
#pragma unroll
      for (int i = 0; i < N / 4; ++i) {
        const int first = i / 2 * 4 + i % 2;
        sums[i] = kRanks == 1 ? dx[first] + dx[first + 2] : dx[first + 2 * h];
      }
      reduce_scatter<N / 4>(sums, at_.lane);
#pragma unroll
      for (int j = 0; j < N / 64; ++j) {
        store_pair(to + (kRanks * at_.warp + h) * N + 8 * (N / 64 * at_.g + j) + 2 * at_.c, sums[2 * j],
                   sums[2 * j + 1]);
      }
    }
  }

  __device__ __forceinline__ void write_sum(const float (&sum)[N / 2]) const {
    const int64_t first_token = ((work_.part * 2 + side_) * p_.shape.batch + work_.row) * p_.shape.seqlen + work_.token;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (token(h) >= work_.remaining) continue;
      float* to = p_.buffers.key_sums + ((first_token + token(h)) * G::R + rank(h)) * N + 2 * at_.c;
#pragma unroll
      for (int j = 0; j < N / 8; ++j) store_pair(to + 8 * j, sum[4 * j + 2 * h], sum[4 * j + 2 * h + 1]);
    }
  }

  const GradientParams& p_;
  const TileWork& work_;
  typename G::Shared& shared_;
  const int side_;
  const Place at_;
  const uint32_t fragment_ = KeyTile::fragment(at_), transposed_fragment_ = KeyTile::transposed_fragment(at_);
  const uint32_t dy_fragment_ = BlockTile<kRows>::transposed_fragment(at_);
};

}  // namespace mamba3::hopper
