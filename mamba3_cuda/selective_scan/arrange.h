// A first pass over the small inputs, after which the scans can copy them to shared memory as they lie.
#pragma once

#include "selective_scan/documents.h"

namespace mamba3::selective {

// A thread of the scans owns a run of tokens in one channel.
constexpr int kRun = 16;
constexpr int kRuns = kTile / kRun;
constexpr int kThreads = kStrip * kRuns;

// Padded with zeros. A constant B or C appears as ones.
struct Arranged {
  float* sides;  // (batch, G, tiles, padded states, B and C, kTile), with the runs interleaved four tokens at a time
  float* rates;  // (strips, padded states, kStrip)
  TileMarks* marks;  // (batch, tiles), written only if there are documents

  static constexpr int kSpareFloats = 16 * 2 * kTile;  // after the rates, for loads that run ahead of their use

  static constexpr int64_t side_floats(const Shape& s) {
    return s.batch * s.groups * s.tiles() * s.padded_states() * 2 * kTile;
  }
  static constexpr int64_t floats_before_marks(const Shape& s) {
    return side_floats(s) + s.strips() * s.padded_states() * kStrip + kSpareFloats;
  }
  static constexpr int64_t floats(const Shape& s) {
    return floats_before_marks(s) + s.batch * s.tiles() * (sizeof(TileMarks) / sizeof(float));
  }
  static Arranged in(float* workspace, const Shape& s) {
    return {workspace, workspace + side_floats(s), reinterpret_cast<TileMarks*>(workspace + floats_before_marks(s))};
  }
};

cudaError_t launch_arrange(const Shape& shape, const Inputs& in, const Packing& packing, const Arranged& arranged,
                           cudaStream_t stream);

}  // namespace mamba3::selective
