// With too few strips to fill the card, sequences are cut into pieces. A first pass finds what each piece would hand on
// if nothing entered it, and the scan of a piece starts by folding in the summaries of those that come before.
#pragma once

#include <cmath>

#include "selective_scan/marks.cuh"
#include "selective_scan/tile.cuh"

namespace mamba3::selective {

// A piece's summary is (padded states + 1, kStrip), with the sum of its dt in the last row.
struct Summaries {
  static constexpr float kBlocked = -INFINITY;  // in place of that sum: a document starts, so nothing passes through

  float* data;  // (batch, strips, pieces, a summary)

  static int64_t floats(const Shape& s, const Counts& c) {
    return c.pieces == 1 ? 0 : s.batch * s.strips() * c.pieces * (c.states + 1) * kStrip;
  }

  __device__ __forceinline__ float* own(const Counts& c, const Strip& strip, int piece) const {
    return data + (int64_t{strip.ordinal(c)} * c.pieces + piece) * (c.states + 1) * kStrip + own_channel();
  }

  // Moves what Strip::load_state has loaded from an end of the sequence up to `piece`.
  template <bool kBackwards, bool kDocuments>
  __device__ __forceinline__ void advance(float* carried, const Counts& c, const Strip& strip, const float* rates,
                                          int piece) const {
    const int count = kBackwards ? c.pieces - 1 - piece : piece;
    if (count == 0) return;
#pragma unroll 1
    for (int n = own_run(); n < c.states; n += kRuns) {
      const float rate = rates[strip.rates(c) + n * kStrip + own_channel()];
      float state = carried[n * kStrip + own_channel()];
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        const float* summary = own(c, strip, kBackwards ? c.pieces - 1 - i : i);
        const float elapsed = summary[c.states * kStrip], added = summary[n * kStrip];
        state = kDocuments && elapsed == kBlocked ? added : fmaf(ptx::exp2(rate * elapsed), state, added);
      }
      carried[n * kStrip + own_channel()] = state;
    }
  }
};

// As many as keep `blocks` busy, or 1 if that is fewer than `least`.
inline int64_t count_pieces(const Shape& s, int blocks, int least) {
  constexpr int64_t kMost = 64;  // each folds in all that come before it; not measured
  const int64_t pieces = std::min({blocks / std::max<int64_t>(1, s.batch * s.strips()), s.tiles(), kMost});
  return pieces < least ? 1 : pieces;
}

// Forwards it sums dt u B, with u as the `source`; backwards, dy silu(z) C, with dy.
struct SummaryParams {
  Shape shape;
  Counts counts;
  Inputs in;
  View<3> source;
  View<3> states;  // with cu_seqlens: the initial ones or, backwards, the gradients of the last ones
  bool has_documents, softplus, backwards;
  Arranged arranged;
  Summaries summaries;
};

cudaError_t launch_summaries(const SummaryParams& params, cudaStream_t stream);

}  // namespace mamba3::selective
