// A summary needs no recurrence: each token's term decays by one exponential of the dt between it and the tile's edge.
#include "common/launch.h"
#include "selective_scan/summary.cuh"

namespace mamba3::selective {
namespace {

enum Role { kSource, kDelta, kZ, kRoles };

struct Params {
  SummaryParams call;
  Wide wide[kRoles];
  Order order;
};

// Replaces dt with the sum of it that a term must cross: the later tokens', or backwards its own and the earlier ones'.
__device__ __forceinline__ float to_spans(Run& dt, float elapsed, bool backwards) {
  float total = 0, span = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const float other = of_run(elapsed, run);
    total += other;
    if (backwards ? run < own_run() : run > own_run()) span += other;
  }
  if (backwards) {
    for_tokens([&](int t) { dt[t] = span += dt[t]; });
  } else {
    for_tokens_reversed([&](int t) {
      const float own = dt[t];
      dt[t] = span;
      span += own;
    });
  }
  return total;
}

// Of a tile with marks, only the document at the edge that is handed on counts.
struct Edge {
  uint64_t tokens = ~uint64_t{0};
  int sequence = -1;  // whose own state enters among those tokens
  bool is_blocked = false;

  Edge() = default;

  __device__ __forceinline__ Edge(const TileMarks& marks, bool backwards) {
    const auto [starts, opens, closes, outside] = marks.sets;
    if (backwards) {
      tokens = ~starts & (starts - 1);  // before the first start
    } else if (starts != 0) {
      tokens = tokens << (kTile - 1 - __clzll(starts)) & ~outside;  // from the last start on
    }
    const uint64_t entries = (backwards ? closes : opens) & tokens;  // one at most
    if (entries != 0) sequence = marks.sequence[__ffsll(entries) - 1];
    is_blocked = (starts | entries) != 0;
  }
};

// Four blocks to an SM only cap the registers. Other numbers were not measured.
template <class T, bool kDocuments>
__global__ void __launch_bounds__(kThreads, 4) summarize(const __grid_constant__ Params params) {
  const SummaryParams& p = params.call;
  Tile<T>* tiles = reinterpret_cast<Tile<T>*>(shared);
  float* carried = reinterpret_cast<float*>(tiles + kRoles);
  const Counts& c = p.counts;
  // Nothing comes after the piece at the far end.
  const int piece = blockIdx.x % (c.pieces - 1) + p.backwards, ordinal = blockIdx.x / (c.pieces - 1);
  const Strip strip(c, ordinal / c.group_strips, ordinal % c.group_strips);
  const float bias = strip.own(0.f, p.in.delta_bias);
  const int count = c.last_tile(piece) - c.first_tile(piece) + 1;
  const auto tile_at = [&](int i) { return p.backwards ? c.last_tile(piece) - i : c.first_tile(piece) + i; };
  const auto load = [&](const Window& window, bool whole) {
    with_order(params.order, whole, [&](auto order) {
      for_roles(order, 0, kRoles, [&](int role) { tiles[role].load(order, params.wide[role], window); });
    });
  };

  strip.load_state(carried, {}, c);
  load({c, strip, tile_at(0)}, false);
  float elapsed = 0;  // since the last edge that was blocked
  Edge last_blocked;
  for (int i = 0; i < count; ++i) {
    ptx::wait_for_copies();
    __syncthreads();
    Run span, weight, side;
    tiles[kDelta].read(span, params.wide[kDelta]);
    tiles[kSource].read(weight, params.wide[kSource]);
    if (params.wide[kZ].data) {
      tiles[kZ].read(side, params.wide[kZ]);
      for_tokens([&](int t) { weight[t] *= silu(side[t]); });
    }
    __syncthreads();
    if (const Window next(c, strip, tile_at(i + 1)); i + 1 < count) load(next, next.is_whole());

    const Edge edge = kDocuments ? Edge(p.arranged.marks[strip.marks(c, tile_at(i))], p.backwards) : Edge();
    const uint32_t kept = of_own_run(edge.tokens);
    float own_elapsed = to_steps<T>(span, bias, p.softplus, c.tokens(tile_at(i)));
    if (edge.is_blocked) {
      keep_tokens(span, kept), keep_tokens(weight, kept);
      own_elapsed = sum_of(span), elapsed = 0, last_blocked = edge;
    }
    if (!p.backwards) for_tokens([&](int t) { weight[t] *= span[t]; });
    const float total = to_spans(span, own_elapsed, p.backwards);
    elapsed += total;

    const float* sides = p.arranged.sides + strip.sides(c, tile_at(i)) + p.backwards * kTile;
    const float* rates = p.arranged.rates + strip.rates(c) + own_channel();
#pragma unroll 1
    for (int first = 0; first < c.states; first += kRuns) {
      float sums[kRuns] = {};
#pragma unroll
      for (int j = 0; j < kRuns; ++j) {
        const float rate = rates[(first + j) * kStrip];
        read_side(side, sides + (first + j) * 2 * kTile);
        if (edge.is_blocked) keep_tokens(side, kept);
        for_tokens([&](int t) { sums[j] = fmaf(ptx::exp2(span[t] * rate), weight[t] * side[t], sums[j]); });
      }
      const int place = (first + own_run()) * kStrip;
      float& state = carried[place + own_channel()];
      state = fmaf(ptx::exp2(total * rates[place]), edge.is_blocked ? 0.f : state, deal_sums(sums, kWarpChannels));
    }
  }

  float* summary = p.summaries.own(c, strip, piece);
#pragma unroll 1
  for (int n = own_run(); n < c.states; n += kRuns) {
    const float constant = strip.own(1.f, (p.backwards ? p.in.C : p.in.B).constant, min(n, c.d_state - 1));
    float state = constant * carried[n * kStrip + own_channel()];
    if (last_blocked.sequence >= 0 && p.states && own_channel() < strip.channels && n < c.d_state) {
      const float rate = p.arranged.rates[strip.rates(c) + n * kStrip + own_channel()];
      const Cell cell{last_blocked.sequence, strip.first_channel + own_channel(), n};
      state = fmaf(ptx::exp2(elapsed * rate), cell.of(p.states), state);
    }
    summary[n * kStrip] = state;
  }
  if (own_run() == 0) summary[c.states * kStrip] = last_blocked.is_blocked ? Summaries::kBlocked : elapsed;
}

}  // namespace

cudaError_t launch_summaries(const SummaryParams& call, cudaStream_t stream) {
  const Shape& s = call.shape;
  Params p{call,
           {Wide::of(call.source, s), Wide::of(call.in.delta, s), Wide::of(call.backwards ? call.in.z : View<3>{}, s)}};
  p.order = common_order({p.wide[kSource], p.wide[kDelta], p.wide[kZ]});
  int shared_bytes = s.padded_states() * kStrip * sizeof(float);
  const void* kernel = kernel_for(call.source.element, [&]<class T>(T) {
    shared_bytes += kRoles * sizeof(Tile<T>);
    return call.has_documents ? summarize<T, true> : summarize<T, false>;
  });
  return launch(kernel, {s.batch * s.strips() * (call.counts.pieces - 1), kThreads, shared_bytes}, p, stream);
}

}  // namespace mamba3::selective
