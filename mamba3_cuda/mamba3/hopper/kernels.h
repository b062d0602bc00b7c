// The hopper kernels, as their launchers see them. sweep.cuh and gradient.cuh define them, and instances/ compiles
// them.
#pragma once

#include <cuda.h>

#include "mamba3/hopper/spec.h"
#include "mamba3/scan/backward.h"
#include "mamba3/scan/sweep.h"

namespace mamba3::hopper {

constexpr int kSweepThreads = 512, kGradientThreads = 384;

// As in Mamba-2: Q and K are q and k, for every head of a group.
constexpr bool has_plain_keys(const Shape& shape, const Inputs& in) {
  return shape.angles == 0 && !in.q_bias && !in.k_bias;
}

// The columns that a row of q or k takes in memory and in a tile, as PathSpec::moves_whole_vectors has them. States in
// registers and in the workspace have the same columns, and zeros after them.
constexpr int key_width(const Shape& shape, const Options& options) {
  return options.interleaved ? whole_vectors(shape.d_state) : 2 * whole_vectors(shape.d_state / 2);
}

struct SweepParams : SweepJob {
  bool from_snapshot;  // the initial angle and key are indexed by sequence, and not by slot
  CUtensorMap q_map, k_map, v_map, z_map, dy_map, out_map;
};

struct GradientParams : BackwardContext {
  uint32_t state_bytes;  // of a recorded S
  CUtensorMap v_map;
};

template <DType kDType, int N, Pass kPass>
const void* sweep_kernel_of_rank(int rank);

template <DType kDType>
const void* gradient_kernel_of_rank(int rank);

// Comes before a sweep. The job then reads `rates` in place of its angles.
cudaError_t launch_squash(SweepJob& job, float* rates, cudaStream_t stream);

}  // namespace mamba3::hopper
