// The backward scan. Tiles go from last to first, and each recomputes its states h from the forward's checkpoint. With
// a = exp(dt A), dy the gradient before the gate, and g that of h:
//
//   g_t = dy_t C_t + a_t+1 g_t+1          w_t = g_t a_t h_t-1
//   over the state, in registers:         ddt_t = sum w_t A         d(dt u)_t = sum g_t B_t
//   over tokens:                          dA = sum w_t dt_t
//   over channels:                        dB_t = sum g_t dt_t u_t   dC_t = sum dy_t h_t
//
// Where a document starts, a is 0. That parts finite values only, but a NaN would reach dA in any case.
#include "common/launch.h"
#include "reduce/sum_parts.h"
#include "selective_scan/summary.cuh"
#include "selective_scan/sums.cuh"

namespace mamba3::selective {
namespace {

// As many as the registers allow. With their eight warps, Nsight Compute shows an H100 issuing in 52% of its cycles.
constexpr int kBlocksPerSM = 2;
static_assert(11 * kRun < ptx::kRegistersPerSm / (kThreads * kBlocksPerSM),
              "run_states keeps eleven runs in registers");

enum Role { kU, kDelta, kZ, kDy, kRoles };
enum Parameter { kA, kConstantB, kConstantC, kParameters };

struct Params {
  BackwardParams call;
  Counts counts;
  Wide wide[kRoles], gradients[kDy];
  Order order;
  Arranged arranged;
  Summaries summaries;
  int64_t pitch;                        // of a row of dB or dC
  int slices;                           // blocks that share the strips of one group in one sequence
  PartialSums sides, states, channels;  // of dB and dC; of each Parameter; of dD and ddelta_bias
};

struct Stage {
  float sides[kStateStep][2][kTile];
  float next_rates[kStateStep][kStrip];  // of the state after each
  float checkpoints[kStateStep][kStrip];
};

// What a block, and what a thread, needs only between tiles and has no registers to spare for.
struct Job {
  Strip strip;
  int slice, piece;
};
struct Own {
  float bias, skip, first_rate, dbias, dskip;
};

// The carried gradient of the state follows it.
template <class T>
struct Shared {
  Tile<T> tiles[kRoles];
  Stage stages[2];
  Job job;
  Own own[kThreads];
  float4 side_terms[kStateStep][2][kThreads];                // what each thread got from sum_quad
  float state_terms[kParameters][kStateStep][kThreads + 8];  // each thread's sum over its run
};

struct Tokens {
  Run dt, drive, dy;  // drive is dt u
  Run y, ddt, ddrive;
  float elapsed;

  // Of the state that comes next. Its exponentials are taken while the one before keeps the other units busy.
  Run decay;
  float rate, run_decay;
};

template <bool kConstant, bool kMarked, class T>
__device__ __forceinline__ void run_states(Tokens& x, Shared<T>& s, const Stage& stage, float* carried, int first,
                                           const Params& p, const Strip& strip, const Marks& marks) {
  const View<3>&initial = p.call.in.initial_state, &dlast = p.call.dlast_state;
#pragma unroll 1
  for (int i = 0; i < kStateStep; ++i) {
    Run B, C, h, g = {};
    const float next_rate = stage.next_rates[i][own_channel()];
    read_side(B, stage.sides[i][0]);
    read_side(C, stage.sides[i][1]);
    if constexpr (kConstant) {
      const int n = min(first + i, p.counts.d_state - 1);
      const float own_B = strip.own(1.f, p.call.in.B.constant, n), own_C = strip.own(1.f, p.call.in.C.constant, n);
      for_tokens([&](int t) { B[t] *= own_B, C[t] *= own_C; });
    }

    const Chain chain(kMarked && marks.has_start() ? 0.f : x.run_decay);
    if constexpr (kMarked) {
      for_tokens([&](int t) { h[t] = x.drive[t] * B[t]; });
      marks.for_opening(initial, p.counts, strip, first + i,
                        [&](int t, Cell cell) { h[t] = fmaf(x.decay[t], cell.of(initial), h[t]); });
      for_tokens([&](int t) { x.decay[t] = marks.starts(t) ? 0.f : x.decay[t], g[t] = x.dy[t] * C[t]; });
      marks.for_closing(dlast, p.counts, strip, first + i, [&](int t, Cell cell) { g[t] += cell.of(dlast); });
    }
    float leaving, returning;
    for_tokens([&](int t) {
      if (!kMarked) h[t] = x.drive[t] * B[t];
      leaving = t == 0 ? h[t] : fmaf(x.decay[t], leaving, h[t]);
    });
    const float entering = chain.link<false>(stage.checkpoints[i][own_channel()], leaving);
    for_tokens_reversed([&](int t) {
      const float direct = kMarked ? g[t] : x.dy[t] * C[t];
      returning = t == kRun - 1 ? direct : fmaf(x.decay[t + 1], returning, direct);
    });
    returning *= x.decay[0];
    float* boundary = carried + (first + i) * kStrip + own_channel();
    float later = chain.link<true>(Chain::take<true>(boundary), returning);
    chain.leave<true>(boundary, later, returning);

    const auto before = [&](int t) { return t == 0 ? entering : h[t - 1]; };
    for_tokens([&](int t) {
      h[t] = fmaf(x.decay[t], before(t), h[t]);
      x.y[t] = fmaf(C[t], h[t], x.y[t]);
    });
    const float4 dC_quad = sum_quad<T>([&](int t) { return x.dy[t] * h[t]; });

    float dA = 0;
    for_tokens_reversed([&](int t) {
      g[t] = kMarked ? g[t] + later : fmaf(x.dy[t], C[t], later);
      later = x.decay[t] * g[t];
      x.decay[t] = ptx::exp2(x.dt[t] * next_rate);
      const float w = later * before(t);
      dA = fmaf(w, x.dt[t], dA);
      x.ddt[t] = fmaf(w, x.rate, x.ddt[t]);
      x.ddrive[t] = fmaf(g[t], B[t], x.ddrive[t]);
    });
    if constexpr (kMarked) {
      marks.for_opening(initial, p.counts, strip, first + i, [&](int t, Cell cell) {
        const float dinitial = ptx::exp2(x.dt[t] * x.rate) * g[t], w = dinitial * cell.of(initial);
        cell.of(p.call.gradients.initial_state) = dinitial;
        dA = fmaf(w, x.dt[t], dA);
        x.ddt[t] = fmaf(w, x.rate, x.ddt[t]);
      });
    }
    x.rate = next_rate;
    x.run_decay = ptx::exp2(x.elapsed * next_rate);
    s.side_terms[i][1][threadIdx.x] = dC_quad;
    s.side_terms[i][0][threadIdx.x] = sum_quad<T>([&](int t) { return g[t] * x.drive[t]; });
    s.state_terms[kA][i][threadIdx.x] = dA;
    if constexpr (kConstant) {
      float dB = 0, dC = 0;
      for_tokens([&](int t) { dB = fmaf(g[t], x.drive[t], dB), dC = fmaf(x.dy[t], h[t], dC); });
      s.state_terms[kConstantB][i][threadIdx.x] = dB;
      s.state_terms[kConstantC][i][threadIdx.x] = dC;
    }
  }
}

// Where the stages of a tile come from. A thread copies 16 bytes of B and C, and the first two warps one array each.
struct StageSource {
  const float *sides, *scalars;

  __device__ __forceinline__ StageSource(const Params& p, const Strip& strip, int tile) {
    sides = p.arranged.sides + strip.sides(p.counts, tile) + 4 * threadIdx.x;
    scalars = threadIdx.x < 32 ? p.arranged.rates + strip.rates(p.counts) + kStrip
                               : p.call.checkpoints + strip.checkpoints(p.counts, tile);
    scalars += 4 * (threadIdx.x % 32);
  }

  __device__ __forceinline__ void load_next(Stage& stage) {
    static_assert(sizeof(stage.sides) == 16 * kThreads && sizeof(stage.next_rates) == 16 * 32);
    float* to = reinterpret_cast<float*>(&stage) + 4 * threadIdx.x;
    ptx::copy_async<16>(to, sides);
    if (threadIdx.x < 64) ptx::copy_async<16>(to + 4 * kThreads, scalars);
    sides += kStateStep * 2 * kTile, scalars += kStateStep * kStrip;
  }
};

// All the states of a tile, whose first stage is in stages[0].
template <bool kConstant, bool kMarked, class T>
__device__ __forceinline__ void run_stages(Tokens& x, Shared<T>& s, float* carried, const Params& p, int tile,
                                           StageSource source, const Marks& marks) {
  const auto& [strip, slice, piece] = s.job;
  const Counts& c = p.counts;
  // After each stage, a warp collects dB and dC for one of its states, and a thread dA for one state of its channel.
  static_assert(kStateStep == kWarps && kStateStep == kRuns);
  const unsigned thread = ptx::opaque(threadIdx.x);  // or these would take registers for the whole kernel
  const int warp = thread / 32, side = thread % 32 / 16, token = thread % 16 * 4;
  const int side_states = token < c.tokens(tile) ? c.d_state - warp : 0;
  const int channel = ptx::opaque(own_channel());
  const int own_states = channel < strip.channels ? c.d_state - own_run() : 0;
  float* side_total =
      p.sides.at(slice, side, (int64_t{strip.row} * c.d_state + warp) * p.pitch + int64_t{tile} * kTile + token);
  const bool is_first_strip = strip.index == slice, is_first_tile = tile == c.last_tile(piece);
  float* state_total =
      p.states.at(strip.batch * c.pieces + piece, 0, int64_t{strip.first_channel + channel} * c.d_state + own_run());

  for (int first = 0; first < c.states; first += kStateStep, side_total += kStateStep * p.pitch) {
    const int turn = first / kStateStep % 2;
    const bool has_next = first + kStateStep < c.states;
    if (has_next) source.load_next(s.stages[turn ^ 1]);
    run_states<kConstant, kMarked>(x, s, s.stages[turn], carried, first, p, strip, marks);
    ptx::wait_for_copies();
    __syncthreads();

    const float4 side_sum = collect_quads(s.side_terms[warp][side], token);
    if (first < side_states) accumulate(side_total, side_sum, is_first_strip);
#pragma unroll
    for (int plane = 0; plane < (kConstant ? kParameters : 1); ++plane) {
      const float sum = collect_runs(s.state_terms[plane][own_run()]);
      if (kMarked && plane >= p.states.planes) break;
      if (first < own_states) accumulate(state_total + plane * p.states.columns + first, sum, is_first_tile);
    }
    if (has_next) __syncthreads();
  }
}

// Replaces the tiles of u, delta and z with their gradients.
template <class T>
__device__ __forceinline__ void finish_tokens(Tokens& x, Shared<T>& s, const Params& p, int tokens) {
  Own own = s.own[threadIdx.x];
  constexpr float kLn2 = 0.6931471805599453f;
  Run other;
  s.tiles[kU].read(other, p.wide[kU]);
  for_tokens([&](int t) {
    own.dskip = fmaf(x.dy[t], other[t], own.dskip);
    x.y[t] = fmaf(own.skip, other[t], x.y[t]);
    x.ddt[t] = fmaf(x.ddrive[t], other[t], kLn2 * x.ddt[t]);
    other[t] = fmaf(x.ddrive[t], x.dt[t], own.skip * x.dy[t]);
  });
  s.tiles[kU].write(other, p.wide[kU]);

  if (p.call.softplus) {
    s.tiles[kDelta].read(other, p.wide[kDelta]);
    for_tokens([&](int t) { x.ddt[t] *= sigmoid(other[t] + own.bias); });
  }
  s.tiles[kDelta].write(x.ddt, p.wide[kDelta]);
  if (tokens < kTile) for_tokens([&](int t) { x.ddt[t] = own_run() * kRun + t < tokens ? x.ddt[t] : 0.f; });
  for_tokens([&](int t) { own.dbias += x.ddt[t]; });
  s.own[threadIdx.x] = own;

  if (p.call.in.z) {
    s.tiles[kZ].read(other, p.wide[kZ]);
    s.tiles[kDy].read(x.dy, p.wide[kDy]);
    for_tokens([&](int t) { other[t] = x.dy[t] * x.y[t] * silu_slope(other[t]); });
    s.tiles[kZ].write(other, p.wide[kZ]);
  }
}

template <bool kDocuments, class T>
__device__ __forceinline__ void run_strip(Shared<T>& s, const Params& p) {
  const Strip& strip = s.job.strip;
  const int& piece = s.job.piece;
  float* carried = reinterpret_cast<float*>(&s + 1);
  const Counts& c = p.counts;
  const Inputs& in = p.call.in;
  Own& own = s.own[threadIdx.x];
  own = {strip.own(0.f, in.delta_bias), strip.own(0.f, in.D), p.arranged.rates[strip.rates(c) + own_channel()], 0, 0};

  const bool has_states = rows_have_states<kDocuments>(p.call.packing);
  strip.load_state(carried, has_states ? p.call.dlast_state : View<3>{}, c);
  p.summaries.advance<true, kDocuments>(carried, c, strip, p.arranged.rates, piece);
  for (int tile = c.last_tile(piece); tile >= c.first_tile(piece); --tile) {
    const Window window(c, strip, tile);
    StageSource source(p, strip, tile);
    source.load_next(s.stages[0]);
    with_order(p.order, window.is_whole(), [&](auto order) {
      for_roles(order, 0, kRoles, [&](int role) { s.tiles[role].load(order, p.wide[role], window); });
      if (tile == 0) return;
      for_roles(order, 0, kRoles, [&](int role) { Tile<T>::prefetch(order, p.wide[role], {c, strip, tile - 1}); });
      ptx::prefetch(p.call.checkpoints + strip.checkpoints(c, tile - 1) + threadIdx.x);
    });
    const Marks marks = marks_of<kDocuments>(p.arranged, c, strip, tile);
    ptx::wait_for_copies();
    __syncthreads();

    Tokens x;
    if (marks.has_outside()) {  // in the tiles, since finish_tokens reads them again
#pragma unroll 1
      for (int role = 0; role < kRoles; ++role) {
        s.tiles[role].read(x.y, p.wide[role]);
        marks.clear_outside(x.y);
        s.tiles[role].write(x.y, p.wide[role]);
      }
    }
    s.tiles[kDelta].read(x.dt, p.wide[kDelta]);
    s.tiles[kU].read(x.drive, p.wide[kU]);
    s.tiles[kDy].read(x.dy, p.wide[kDy]);
    if (in.z) {
      s.tiles[kZ].read(x.y, p.wide[kZ]);
      for_tokens([&](int t) { x.dy[t] *= silu(x.y[t]); });
    }
    x.elapsed = to_steps<T>(x.dt, own.bias, p.call.softplus, window.tokens);
    x.rate = own.first_rate;
    x.run_decay = ptx::exp2(x.elapsed * x.rate);
    for_tokens([&](int t) {
      x.decay[t] = ptx::exp2(x.dt[t] * x.rate);
      x.drive[t] = pinned(x.drive[t] * x.dt[t]);
      x.y[t] = x.ddt[t] = x.ddrive[t] = 0;
    });

    if (in.B.constant || in.C.constant || marks.any()) {
      run_stages<true, kDocuments>(x, s, carried, p, tile, source, marks);
    } else {
      run_stages<false, false>(x, s, carried, p, tile, source, marks);
    }
    finish_tokens(x, s, p, window.tokens);
    __syncthreads();
    with_order(p.order, window.is_whole(), [&](auto order) {
      for_roles(order, 0, kDy, [&](int role) { s.tiles[role].store(order, p.gradients[role], window); });
    });
    __syncthreads();
  }

  if (has_states && piece == 0) strip.store_state(p.call.gradients.initial_state, carried, c);
  const float sum = deal_sums({own.dskip, own.dbias}, kWarpChannels);
  if (own_channel() < strip.channels && own_run() < 2) {
    *p.channels.at(strip.batch * c.pieces + piece, own_run(), strip.first_channel + own_channel()) = sum;
  }
}

template <class T, bool kDocuments>
__global__ void __launch_bounds__(kThreads, kBlocksPerSM) scan_backward(const __grid_constant__ Params p) {
  Shared<T>& s = *reinterpret_cast<Shared<T>*>(shared);
  const Counts& c = p.counts;
  for (int index = blockIdx.x % p.slices; index < c.group_strips; index = s.job.strip.index + p.slices) {
    __syncthreads();
    if (threadIdx.x == 0) {
      const int block = ptx::opaque(blockIdx.x), rest = block / p.slices;
      s.job = {Strip(c, rest / c.pieces, index), block % p.slices, rest % c.pieces};
    }
    __syncthreads();
    run_strip<kDocuments>(s, p);
  }
}

// Each slice has its own copy of dB and dC: the fewest that finish within 5% of the time of a slice per strip.
int count_slices(const Shape& s, int sm_count) {
  const int64_t strips = s.group_strips();
  const auto duration = [&](int64_t slices) {
    return ceil_div<int64_t>(s.batch * s.groups * slices, kBlocksPerSM * sm_count) * ceil_div(strips, slices);
  };
  int64_t slices = std::min<int64_t>(1, strips);
  while (slices < strips && 20 * duration(slices) > 21 * duration(strips)) ++slices;
  return slices;
}

template <int kDims>
View<1> flat(const View<kDims>& dense) {
  return {dense.data, {1}, dense.element};
}

// Without its pointers into the workspace.
Params params_for(const BackwardParams& call, int sm_count) {
  const Shape& s = call.shape;
  const Inputs &in = call.in, &out = call.gradients;
  Params p{.call = call,
           .counts = Counts::of(s, count_pieces(s, kBlocksPerSM * sm_count, 2)),
           .wide = {Wide::of(in.u, s), Wide::of(in.delta, s), Wide::of(in.z, s), Wide::of(call.dy, s)},
           .pitch = s.padded_length(),
           .slices = count_slices(s, sm_count)};
  p.gradients[kU] = p.wide[kU].result(out.u, s);
  p.gradients[kDelta] = p.wide[kDelta].result(out.delta, s);
  p.gradients[kZ] = p.wide[kZ].result(out.z, s);
  p.order = common_order(
      {p.wide[kU], p.wide[kDelta], p.wide[kZ], p.wide[kDy], p.gradients[kU], p.gradients[kDelta], p.gradients[kZ]});
  p.sides = {
      nullptr, p.slices, s.batch * s.groups * s.d_state * p.pitch, 2, {flat(out.B.varying), flat(out.C.varying)}};
  p.states = {nullptr,
              s.batch * p.counts.pieces,
              s.dim * s.d_state,
              in.B.constant || in.C.constant ? kParameters : 1,
              {flat(out.A), flat(out.B.constant), flat(out.C.constant)}};
  p.channels = {nullptr, s.batch * p.counts.pieces, s.dim, 2, {flat(out.D), flat(out.delta_bias)}};
  return p;
}

}  // namespace

int64_t backward_workspace_floats(const BackwardParams& call, int sm_count) {
  const Params p = params_for(call, sm_count);
  return Arranged::floats(call.shape) + Summaries::floats(call.shape, p.counts) + p.sides.size() + p.states.size() +
         p.channels.size();
}

cudaError_t launch_backward(const BackwardParams& call, int sm_count, float* workspace, cudaStream_t stream) {
  const Shape& s = call.shape;
  Params p = params_for(call, sm_count);
  p.arranged = Arranged::in(workspace, s);
  p.summaries.data = workspace + Arranged::floats(s);
  p.sides.data = p.summaries.data + Summaries::floats(s, p.counts);
  p.states.data = p.sides.data + p.sides.size();
  p.channels.data = p.states.data + p.states.size();
  int shared_bytes = s.padded_states() * kStrip * sizeof(float);
  const void* kernel = kernel_for(call.in.u.element, [&]<class T>(T) {
    shared_bytes += sizeof(Shared<T>);
    return call.packing ? scan_backward<T, true> : scan_backward<T, false>;
  });
  MAMBA3_TRY(launch_arrange(s, call.in, call.packing, p.arranged, stream));
  MAMBA3_TRY(launch_summaries({s, p.counts, call.in, call.dy, call.dlast_state, static_cast<bool>(call.packing),
                               call.softplus, true, p.arranged, p.summaries},
                              stream));
  MAMBA3_TRY(launch(kernel, {s.batch * s.groups * p.counts.pieces * p.slices, kThreads, shared_bytes}, p, stream));
  for (const PartialSums& sums : {p.sides, p.states, p.channels}) MAMBA3_TRY(launch_sum_parts(sums, stream));
  return cudaSuccess;
}

}  // namespace mamba3::selective
