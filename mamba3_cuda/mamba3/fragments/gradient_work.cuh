// What the warps of a gradient kernel tell each other through shared memory, with mma.sync and with wgmma alike.
#pragma once

#include "mamba3/fragments/keys.cuh"
#include "mamba3/scan/tiles.cuh"

namespace mamba3::fragments {

// Where a block finds something for each of its heads.
template <class Object>
struct alignas(16) HeadCursor {
  Object* first;
  uint64_t step_bytes;

  __device__ __forceinline__ Object* operator[](uint32_t step) const {
    return reinterpret_cast<Object*>(reinterpret_cast<uintptr_t>(first) + step * step_bytes);
  }
};

// A block's work on one tile: some panels of one slice, for a chunk of heads. It is made once and kept in shared
// memory, because registers are too few.
struct GradientWork : TileWork {
  int panel, slice;                          // its first panel, which alone may have angles
  int is_turned;                             // it has
  int has_own_products;                      // they are sums over all of N, so they go with the last panel
  HeadCursor<const float> phases;            // the first panel's, at the tile's start
  HeadCursor<float> token_sums, angle_sums;  // from the tile's first token
  HeadCursor<float> bias_sums;

  // `bias_item` is the place of the bias sums to which the tile adds.
  __device__ __forceinline__ void locate(const BackwardContext& p, const TileWork& own, int block_panels,
                                         int64_t bias_item) {
    const Shape& shape = p.shape;
    const BackwardBuffers& buffers = p.buffers;
    static_cast<TileWork&>(*this) = own;
    const int slice_layers = panels(shape) / block_panels;
    panel = layer % slice_layers, slice = layer / slice_layers;
    is_turned = panel < turned_panels(shape), has_own_products = panel + block_panels == panels(shape);

    const auto floats = [](auto* buffer, int64_t first, int64_t step) {
      return HeadCursor{buffer + first, step * sizeof(float)};
    };
    const int64_t strands = slices(shape), pitch = angle_pitch(shape.d_state);
    const float* const recorded_phases = buffers.records.phases;
    phases = floats(recorded_phases, own.record(p, 0, slice) * pitch + kBlockAngles * panel, strands * pitch);
    const int64_t line = (layer * shape.batch + row) * shape.heads + first_head;
    token_sums =
        floats(buffers.token_sums, (line * shape.seqlen + token) * kTokenGradients, shape.seqlen * kTokenGradients);
    const int64_t plane = shape.batch * shape.seqlen * kBlockAngles, part_floats = angle_blocks(shape) * plane;
    const int64_t angle_part = (p.angles_per_head ? first_head : part / p.schedule.layers) * strands + slice;
    angle_sums = floats(buffers.angle_sums,
                        angle_part * part_floats + panel * plane + (row * shape.seqlen + token) * kBlockAngles,
                        p.angles_per_head ? strands * part_floats : 0);
    const int64_t strand_floats = 2 * padded_rank(shape) * padded_columns(shape);
    bias_sums = floats(buffers.bias_sums, ((bias_item * shape.heads + first_head) * strands + slice) * strand_floats,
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
};

// What outlives a head's products, until its gradients along time are written.
template <int R>
struct HeadScalars {
  // What is rare about some token of the tile.
  enum Trait : uint32_t {
    kHasUnit = 1,  // its unit is not 1
    kCancels = 2,  // its w is much smaller than its gamma
  };

  Scalars<Columns<R>::kTokens> scalars;  // w, gamma and to_end are divided by `unit`
  float unit[Columns<R>::kTokens];
  // By query row, summed over the keys of its own token:
  float own[kRows];                                         // (dY V') * (Q K')
  float own_scores[kRows];                                  // scores * (Q K')
  uint32_t warp_traits[ceil_div(Columns<R>::kTokens, 32)];  // a word for each warp of the clock

  __device__ __forceinline__ bool has(Trait trait) const {
    return (warp_traits[0] | warp_traits[std::size(warp_traits) - 1]) & trait;
  }
};

// The sums over one panel that its warps leave.
template <int R>
struct alignas(16) PanelSums {
  float dots[2][kWarps][Columns<R>::kTokens];  // by Side: Q . dQ, and K . dK / unit
  float entering[kThreads / 4];                // Q . (from_start dY S) + decay S . dS, over the whole tile
};

// The gradient of dt by way of the phases, summed over each warp's angles.
template <int R>
using PhaseSums = float[kWarps][Columns<R>::kTokens];

// One head of a tile.
template <int R>
struct Head {
  const GradientWork& work;
  int step;
  const HeadScalars<R>& times;
};

// The token of the first sum that reduce_scatter leaves a thread. With 16 tokens to a thread, it has the next one's
// too.
template <int kOwn>
__device__ __forceinline__ int summed_token(const Place& at) {
  return kOwn == 16 ? 2 * at.lane : token_of(at.g * kOwn / 8, at.c);
}

template <int kOwn>
__device__ __forceinline__ void store_column_sums(float* by_token, const float (&x)[kOwn], const Place& at) {
  if constexpr (kOwn == 16) {
    store_pair(by_token + summed_token<kOwn>(at), x[0], x[1]);
  } else if (at.g * kOwn % 8 == 0) {
    by_token[summed_token<kOwn>(at)] = x[0];
  }
}

// Adds up x over the rows of the warp, for each token.
template <int kOwn>
__device__ __forceinline__ void write_column_sums(float* by_token, float (&x)[kOwn], const Place& at) {
  reduce_scatter<kOwn>(x, at.lane);
  store_column_sums(by_token, x, at);
}

}  // namespace mamba3::fragments
