// The portable kernels, as their launchers see them.
#pragma once

#include "mamba3/portable/spec.h"
#include "mamba3/scan/backward.h"
#include "mamba3/scan/sweep.h"

namespace mamba3::portable {

// Rows, and whether they can be moved 16 bytes at a time.
struct Source {
  Rows rows;
  bool is_aligned;
};

constexpr int kWarps = kThreads / 32;
constexpr int kFewOwn = 4, kMostOwn = kRows / kWarps;  // tokens to a warp

// What the kernels would otherwise keep working out from the shape.
struct Tiling {
  int tokens, panels, slices;
  int warp_tokens;     // kFewOwn if that is enough, or else kMostOwn
  unsigned per_token;  // 2^16 / tokens, rounded up
};

// What a sweep makes of a tile's result.
enum class Ending {
  kRaw,      // stores Y as it is, for the gate kernels
  kGated,    // y = sum over ranks of norm(Y) silu(z mimo_z) mimo_o
  kAdjoint,  // dv = sum over ranks of dV mimo_v
};

// Going forward, keys write the state and queries read it. Going backward it is the other way round.
enum Role { kWriters, kReaders };

struct SweepParams : SweepJob {
  Pass pass;
  Ending ending;
  Source keys[2];  // by Role
  Source values;   // v or dY
  Source extra;    // what the ending needs beside the result: z, v or nothing
  bool out_is_aligned;
  bool from_snapshot;  // the initial angle and key are indexed by sequence, and not by slot
  const float* weights;
  Tiling tiling;
};

struct GradientParams : BackwardContext {
  Source keys[2];  // q and k
  Source v, staged_dy;
  Tiling tiling;
};

// Defined in sweep.cuh and gradient.cuh, and compiled in instances/.
template <DType kDType>
const void* sweep_kernel_for(const SweepParams& params);

template <DType kDType>
const void* gradient_kernel_for();

// Comes before all sweeps. With a snapshot, they then read the pool's angles and keys from there.
cudaError_t launch_staging(const SweepJob& job, const Staging& staging, cudaStream_t stream);

// From the staged Y to y, or in the replay pass to dz and the staged dY. `is_aligned`: all rows, to four elements.
cudaError_t launch_gate(Pass pass, const SweepJob& job, const Staging& staging, bool is_aligned, cudaStream_t stream);

}  // namespace mamba3::portable
