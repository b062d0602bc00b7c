// The shared memory of the gradient kernel.
#pragma once

#include "mamba3/fragments/channels.cuh"
#include "mamba3/fragments/kernels.h"
#include "mamba3/fragments/keys.cuh"
#include "mamba3/fragments/record.cuh"
#include "mamba3/scan/tiles.cuh"

namespace mamba3::fragments {

// What outlives a head's products, until its gradients along time are written.
template <int R>
struct HeadScalars {
  Scalars<Columns<R>::kTokens> scalars;  // w, gamma and to_end are divided by `unit`
  float unit[Columns<R>::kTokens];
  // By query row, summed over the keys of its own token:
  float own[kRows];         // (dY V') * (Q K')
  float own_scores[kRows];  // scores * (Q K')
};

// Where a block finds something for each of its heads.
template <class Object>
struct alignas(16) HeadCursor {
  Object* first;
  uint64_t step_bytes;

  __device__ __forceinline__ Object* operator[](uint32_t step) const {
    return reinterpret_cast<Object*>(reinterpret_cast<uintptr_t>(first) + step * step_bytes);
  }
};

// Which part of the work a block has, and where. A layer is one panel of one slice. Made once and kept in shared
// memory, because registers are too few.
template <int R>
struct GradientWork : TileWork {
  int panel, slice;
  Timelines timelines;
  HeadCursor<const Record<R>> records;
  HeadCursor<const Weights<R>> weights;
  HeadCursor<const float> phases;  // the panel's, at the tile's start
  HeadCursor<char> v;
  HeadCursor<float> token_sums, angle_sums;  // from the tile's first token
  HeadCursor<float> bias_sums;

  __device__ __forceinline__ void find(const GradientParams& p) {
    const Shape& shape = p.shape;
    const BackwardBuffers& buffers = p.buffers;
    // The blocks of the first panel start first, because they have the angles and take longer.
    const uint32_t per_panel = gridDim.x / p.sizes.panels;
    const TileWork own =
        find_tile(p, Columns<R>::kTokens, blockIdx.x % per_panel * p.sizes.panels + blockIdx.x / per_panel);
    static_cast<TileWork&>(*this) = own;
    panel = layer % p.sizes.panels, slice = layer / p.sizes.panels;
    timelines = Timelines::of(p.in, row);
    const uint64_t strands = slices(shape);
    const uint32_t number = own.record(p, 0, slice);
    records = {&Record<R>::of(buffers.records, p.sizes, number), strands * p.sizes.record_bytes};
    weights = {&Weights<R>::of(buffers.staging.arranged, shape, first_head, slice), strands * sizeof(Weights<R>)};
    phases = {&recorded_phase(buffers.records, number, kBlockAngles * panel), strands * kRecordedPhaseBytes};
    v = {start_of_strand(p.in.v, row, first_head, slice), p.in.v.stride[3] * sizeof(uint16_t)};

    const auto floats = [](float* buffer, int64_t first, int64_t step) {
      return HeadCursor<float>{buffer + first, step * sizeof(float)};
    };
    const int64_t line = (layer * shape.batch + row) * shape.heads + first_head;
    token_sums =
        floats(buffers.token_sums, (line * shape.seqlen + token) * kTokenGradients, shape.seqlen * kTokenGradients);
    const int64_t plane = shape.batch * shape.seqlen * kBlockAngles, part_floats = angle_blocks(shape) * plane;
    const int64_t angle_part = (p.angles_per_head ? first_head : part / p.schedule.layers) * strands + slice;
    angle_sums = floats(buffers.angle_sums,
                        angle_part * part_floats + panel * plane + (row * shape.seqlen + token) * kBlockAngles,
                        p.angles_per_head ? strands * part_floats : 0);
    const int64_t strand_floats = 2 * R * shape.d_state;
    bias_sums = floats(buffers.bias_sums, ((tile * shape.heads + first_head) * strands + slice) * strand_floats,
                       strands * strand_floats);
  }

  // The tile as a step sees it. After the last head it is empty.
  __device__ __forceinline__ Stretch at_step(int step) const {
    return {row, first_head + step, token, step < heads ? remaining : 0};
  }

  // The place of a step's head among the states of all sequences.
  __device__ __forceinline__ int64_t state(const Shape& shape, int step) const {
    return int64_t{sequence} * shape.heads + first_head + step;
  }

  __device__ __forceinline__ bool is_turned(const GradientParams& p) const { return panel < p.sizes.turned_panels; }

  // They are sums over all of N. The last panel takes them, which has less to do if it has no angles.
  __device__ __forceinline__ bool has_own_products(const GradientParams& p) const {
    return panel == p.sizes.panels - 1;
  }
};

template <int R>
struct GradientMemory {
  static constexpr int kTokens = Columns<R>::kTokens;

  // Of the tile.
  KeyTile raw_keys[2];                                                                 // by Side
  float2 rates[Columns<R>::kOctets][kThreads], drates[Columns<R>::kOctets][kThreads];  // a thread's own

  // Of the head.
  Tile dy, states[2];
  Tile values;  // V'; each warp's band first holds its channels of v
  Tile scores;
  float own_products[R][kRows];
  RowTable<R> biases[2], mimo_v;
  HeadScalars<R> heads[2];  // this one's, and the last or the next one's

  // Each warp's sums over its rows.
  float dots[2][kWarps][kTokens];  // by Side: Q . dQ, and K . dK / unit
  float dsteps[kWarps][kTokens];   // the gradient of dt, by way of the phases
  float entering[kWarps];          // Q . (from_start dY S) + decay S . dS, over the whole tile

  GradientWork<R> work;

  __device__ __forceinline__ TokenBand<R>& v(const Place& at) {
    static_assert(sizeof(TokenBand<R>) <= sizeof(Tile::Band));
    return *reinterpret_cast<TokenBand<R>*>(&values.bands[at.warp]);
  }
};

// Adds up x over the rows of the warp, for each token.
template <int kOwn>
__device__ __forceinline__ void write_column_sums(float* by_token, float (&x)[kOwn], const Place& at) {
  reduce_scatter<kOwn>(x, at.lane);
  if constexpr (kOwn == 16) {
    store_pair(by_token + 2 * at.lane, x[0], x[1]);
  } else if (at.g * kOwn % 8 == 0) {
    by_token[token_of(at.g * kOwn / 8, at.c)] = x[0];
  }
}

}  // namespace mamba3::fragments
