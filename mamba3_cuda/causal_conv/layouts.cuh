// The two ways in which a warp covers a signal. In both, a thread takes a tile of tokens and channels at each step,
// and reads the tile's neighbours again from the cache, so threads tell each other nothing.
#pragma once

#include "causal_conv/causal_conv.h"
#include "common/pack.cuh"
#include "common/ptx_sm80.cuh"

namespace mamba3::conv {

// A warp takes `steps` steps along one of the `spans` of a row.
struct Schedule {
  int steps, spans;
  int lead;        // tokens before the first that are covered too, for the gradient of the history
  int64_t groups;  // of channels, one to a warp
};

// A dilation of d never mixes tokens of different phases, so a row is d lines, each with a plain convolution.
template <bool kDilated>
struct Place {
  int64_t row, channel, part;
  int token;  // the tile's first, counted along the line
  int phase = 0, tokens_of_phase = 0;

  __device__ __forceinline__ int length(const Params& params) const {
    return kDilated ? tokens_of_phase : params.seqlen;
  }

  // Where a token of the line lies in the row.
  __device__ __forceinline__ auto position(const Params& params, int index) const {
    if constexpr (kDilated) {
      return phase + int64_t{index} * params.filter.dilation;
    } else {
      return index;
    }
  }

  template <class T>
  __device__ __forceinline__ T* address(const Params& params, const View<3>& view, int index) const {
    return view.at<T>(row, channel, position(params, index));
  }

  static __device__ __forceinline__ int64_t stride(const Params& params, const View<3>& view) {
    return kDilated ? view.stride[2] * params.filter.dilation : view.stride[2];
  }
};

// Calls `visit(i, address)` for each token at.token + i, with i in [kBegin, kEnd), that the signal has.
template <class T, int kBegin, int kEnd, bool kDilated, class Visit>
__device__ __forceinline__ void for_existing(const Params& params, const Signal& signal, const Place<kDilated>& at,
                                             Visit visit) {
  const auto walk = [&](const View<3>& view, int first, unsigned length) {
    T* address = at.template address<T>(params, view, first + kBegin);
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i, address += at.stride(params, view)) {
      if (static_cast<unsigned>(first + i) < length) visit(i, address);
    }
  };
  walk(signal.tokens, at.token, at.length(params));
  const int before = params.filter.width - 1;
  if (signal.history && at.token + kBegin < 0) [[unlikely]] {
    walk(signal.history, at.token + before, before);
  }
}

// Lanes run along the channels. With packs of 1, any strides will do.
template <class Element, int kPack, int kTaps = kUsualWidth, bool kDilated = false>
struct ChannelsLast {
  using T = Element;
  using Place = conv::Place<kDilated>;
  static constexpr bool kIsUsual = kTaps == kUsualWidth && !kDilated;
  static constexpr int kWidth = kTaps;
  static constexpr int kChannels = kPack, kTokens = 8;
  static constexpr int kWarpChannels = 32 * kChannels, kWarpTokens = kTokens;

  static __device__ __forceinline__ Place place(const Params& params, const Schedule& schedule, unsigned warp) {
    const unsigned groups = schedule.groups, part = warp / groups;
    Place at{part / schedule.spans, (int64_t{warp % groups} * 32 + threadIdx.x % 32) * kChannels, part,
             static_cast<int>(part % schedule.spans) * schedule.steps * kWarpTokens - schedule.lead};
    if constexpr (kDilated) {
      const unsigned line = at.row, dilation = params.filter.dilation;
      at.row = line / dilation, at.phase = line % dilation;
      at.tokens_of_phase = (params.seqlen + dilation - 1 - at.phase) / dilation;
    }
    return at;
  }

  // Returns whether this thread holds the total.
  static __device__ __forceinline__ bool sum_over_tokens(float&) { return true; }

  template <int kBefore, int kAfter>
  class Reader {
   public:
    __device__ __forceinline__ Reader(const Params& params, const Signal& signal, const Place& at) {
      if (at.token >= kBefore && at.token + kTokens + kAfter <= at.length(params)) [[likely]] {
        const T* from = at.template address<T>(params, signal.tokens, at.token - kBefore);
#pragma unroll
        for (int i = 0; i < kRows; ++i, from += at.stride(params, signal.tokens)) rows_[i] = Row::load(from);
        // Rows this narrow leave too few bytes in flight, so the lanes share out a prefetch of the next tile.
        const int ahead = at.token + kTokens + kAfter + threadIdx.x % kTokens;
        if (sizeof(Row) < 8 && ahead < at.length(params))
          ptx::prefetch(at.template address<T>(params, signal.tokens, ahead));
        return;
      }
      for_existing<T, -kBefore, kTokens + kAfter>(params, signal, at,
                                                  [&](int i, const T* from) { rows_[kBefore + i] = Row::load(from); });
    }

    __device__ __forceinline__ float operator()(int token, int channel) const {
      return rows_[kBefore + token][channel];
    }

   private:
    using Row = Pack<T, kPack>;
    static constexpr int kRows = kBefore + kTokens + kAfter;

    Row rows_[kRows] = {};
  };

  class Writer {
   public:
    __device__ __forceinline__ void put(int token, const float (&values)[kChannels]) {
      rows_[token] = Pack<T, kPack>::of(values);
    }

    __device__ __forceinline__ void store(const Params& params, const Signal& signal, const Place& at) const {
      if (at.token >= 0 && at.token + kTokens <= at.length(params)) [[likely]] {
        T* to = at.template address<T>(params, signal.tokens, at.token);
#pragma unroll
        for (int i = 0; i < kTokens; ++i, to += at.stride(params, signal.tokens)) rows_[i].store(to);
        return;
      }
      for_existing<T, 0, kTokens>(params, signal, at, [&](int i, T* to) { rows_[i].store(to); });
    }

   private:
    Pack<T, kPack> rows_[kTokens];
  };
};

// Lanes run along the tokens of one channel. Tiles start where the output is aligned, so that rows of an odd length
// move in packs too.
template <class Element, int kTaps = kUsualWidth>
struct ChannelsFirst {
  using T = Element;
  using Place = conv::Place<false>;
  static constexpr bool kIsUsual = kTaps == kUsualWidth;
  static constexpr int kWidth = kTaps;
  static constexpr int kChannels = 1, kTokens = 16 / sizeof(T);
  static constexpr int kWarpChannels = 1, kWarpTokens = 32 * kTokens;

  static __device__ __forceinline__ int past_alignment(const T* element) {
    return reinterpret_cast<uintptr_t>(element) / sizeof(T) % kTokens;
  }

  static __device__ __forceinline__ Place place(const Params& params, const Schedule& schedule, unsigned warp) {
    const unsigned groups = schedule.groups, line = warp / schedule.spans;
    const int64_t row = line / groups, channel = line % groups;
    const int span = warp % schedule.spans;
    const View<3>& output = params.dx.tokens ? params.dx.tokens : params.y.tokens;
    const int start = -schedule.lead - past_alignment(output.at<T>(row, channel));
    return {row, channel, row * schedule.spans + span,
            start + span * schedule.steps * kWarpTokens + static_cast<int>(threadIdx.x % 32) * kTokens};
  }

  static __device__ __forceinline__ bool sum_over_tokens(float& value) {
    value = warp_sum(value);
    return threadIdx.x % 32 == 0;
  }

  template <int kBefore, int kAfter>
  class Reader {
   public:
    __device__ __forceinline__ Reader(const Params& params, const Signal& signal, const Place& at) {
      const T* from = signal.tokens.at<T>(at.row, at.channel) + at.token;
      constexpr int kAhead = (kAfter ? 2 : 1) * kWarpTokens;  // the backward's signals, and only they, have kAfter
      if (at.token + kAhead < params.seqlen) ptx::prefetch(from + kAhead);
      const bool inside =
          at.token >= (kBefore ? kEdge : 0) && at.token + kTokens + (kAfter ? kEdge : 0) <= params.seqlen;
      if (inside && past_alignment(from) == 0) [[likely]] {
#pragma unroll
        for (int i = 0; i < (kBefore ? kEdge : 0); i += kQuad) before_[i / kQuad] = Quad::load(from - kEdge + i);
        own_ = own_.load(from);
#pragma unroll
        for (int i = 0; i < (kAfter ? kEdge : 0); i += kQuad) after_[i / kQuad] = Quad::load(from + kTokens + i);
        return;
      }
      T elements[kEdge + kTokens + kEdge] = {};
      for_existing<T, -kBefore, kTokens + kAfter>(params, signal, at,
                                                  [&](int i, const T* from) { elements[kEdge + i] = *from; });
      memcpy(&before_, elements, sizeof(before_));
      memcpy(&own_, elements + kEdge, sizeof(own_));
      memcpy(&after_, elements + kEdge + kTokens, sizeof(after_));
    }

    __device__ __forceinline__ float operator()(int token, int) const {
      const auto of = [](const Quad* quads, int i) { return quads[i / kQuad][i % kQuad]; };
      return token < 0 ? of(before_, kEdge + token) : token < kTokens ? own_[token] : of(after_, token - kTokens);
    }

   private:
    static constexpr int kEdge = kWidth, kQuad = 4;
    using Quad = Pack<T, kQuad>;

    Quad before_[kEdge / kQuad], after_[kEdge / kQuad];
    Pack<T, kTokens> own_;
  };

  class Writer {
   public:
    __device__ __forceinline__ void put(int token, const float (&values)[1]) { values_[token] = values[0]; }

    __device__ __forceinline__ void store(const Params& params, const Signal& signal, const Place& at) const {
      if (at.token >= 0 && at.token + kTokens <= params.seqlen) [[likely]] {
        return Pack<T, kTokens>::of(values_).store(signal.tokens.at<T>(at.row, at.channel) + at.token);
      }
      for_existing<T, 0, kTokens>(params, signal, at, [&](int i, T* to) { *to = static_cast<T>(values_[i]); });
    }

   private:
    float values_[kTokens];
  };
};

}  // namespace mamba3::conv
