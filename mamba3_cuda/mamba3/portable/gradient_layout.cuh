// The shared memory of the portable gradient kernel. Its panels are used twice over for each head.
#pragma once

#include "mamba3/portable/operands.cuh"
#include "mamba3/scan/tiles.cuh"

namespace mamba3::portable {

template <class T>
struct GradientMemory {
  // With float32, the keys have to wait for the states' place.
  static constexpr bool kKeysHaveOwnPlace = !kIsWide<T>;

  union {
    struct {
      Panel<T> dy, values, states[kKeysHaveOwnPlace ? 4 : 2];  // a slice of each; S at the tile's start, dS at its end
    } in;
    Panel<float> dx[2];  // by Side: dQ and dK, and later cross(X, dX) in their first 32 columns
  };
  static_assert((2 + 2 * kKeysHaveOwnPlace) * sizeof(Panel<T>) >= sizeof(dx), "dx ends before the keys start");
  union {
    Panel<T> scores;
    struct {
      float bias[2][kRows / 4][kColumns];  // by Side: each four rows' sum of the gradient
      float cross_totals[kWarps][kBlockAngles];
    } late;
  };
  ClockMemory<T> clock;

  float state_dots[2][kRows];         // Q . (dY S) and K . (V dS)
  float edge_cross[4][kBlockAngles];  // each warp's part of cross(Q, from_start dY S) - decay cross(S, dS)
  float edge_dot[4];                  // each warp's part of decay S . dS
  // Each warp's sums of the pairs (Q K') * (dY V')...
  __device__ __forceinline__ auto& row_flow() { return clock.spare; }  // times M, over earlier tokens
  float column_flow[2][kRows];                                         // times M / w, over later tokens
  float column_same[2][kRows];                                         // over the same token
  float2 flow_totals[2];
  Cursors cursors;
  Cursor v_cursor, dy_cursor, token_sums, angle_sums;
  Cursor bias_sums;  // indexed by Side, in the token's place, and rank
  TileWork work;

  __device__ __forceinline__ void set_cursors(const GradientParams& p) {
    const Shape& shape = p.shape;
    const BackwardBuffers& buffers = p.buffers;
    const Course course{work.row, work.first_head, work.token, 1, 0};
    cursors.set(course, shape, p.in, p.keys, buffers.records, work.record(p, 0, 0), p.tiling.slices);
    cursors.biases = course.biases(buffers.staging.weights, shape, work.layer);
    cursors.channel_weights = course.channel_weights(buffers.staging.weights, shape, 0);
    v_cursor = course.rows(p.v, 0, shape.headdim), dy_cursor = course.rows(p.staged_dy, 0, padded_channels(shape));

    const int64_t token_line = (work.layer * shape.batch + work.row) * shape.heads + work.first_head;
    token_sums = Cursor::of(buffers.token_sums, true, (token_line * shape.seqlen + work.token) * kTokenGradients,
                            shape.seqlen * kTokenGradients, kTokenGradients);
    const int64_t plane = shape.batch * shape.seqlen * kBlockAngles, part_floats = angle_blocks(shape) * plane;
    const int part = p.angles_per_head ? work.first_head : work.part / p.schedule.layers;
    const int64_t first_angle =
        part * part_floats + work.layer * plane + (work.row * shape.seqlen + work.token) * kBlockAngles;
    angle_sums =
        Cursor::of(buffers.angle_sums, true, first_angle, p.angles_per_head ? part_floats : 0, kBlockAngles, 1);
    const int pitch = padded_columns(shape), side_floats = shape.rank * pitch;
    bias_sums = Cursor::of(buffers.bias_sums, true, (work.tile * shape.heads + work.first_head) * 2 * side_floats,
                           2 * side_floats, side_floats, pitch);
  }

  __device__ __forceinline__ Panel<T>& keys(int side) { return in.states[2 * kKeysHaveOwnPlace + side]; }

  static __device__ __forceinline__ GradientMemory& get() {
    static_assert(sizeof(GradientMemory) <= shared_bytes(sizeof(T)));
    return *reinterpret_cast<GradientMemory*>(dynamic_shared);
  }
};

}  // namespace mamba3::portable
