// The forward scan. For each state a thread runs its 16 tokens from zero, the warp links the four runs, and the thread
// runs them again from the state that really enters. The decays wait in registers, so an element costs one exponential
// and six other instructions.
#include "common/launch.h"
#include "selective_scan/summary.cuh"

namespace mamba3::selective {
namespace {

constexpr int kStageStates = 16;  // all the states of the usual model in one stage
constexpr int kBlocksPerSM = 3;   // four are slower on an H100
static_assert(7 * kRun < ptx::kRegistersPerSm / (kThreads * kBlocksPerSM), "run_states keeps seven runs in registers");

enum Role { kU, kDelta, kZ, kY, kRoles };

struct Params {
  ForwardParams call;
  Counts counts;
  Wide wide[kRoles];
  Order order;
  Arranged arranged;
  Summaries summaries;
};

struct Stage {
  float sides[kStageStates][2][kTile];
  float rates[kStageStates][kStrip];
};

// The carried state follows it.
template <class T>
struct Shared {
  Tile<T> tiles[kRoles];
  Stage stages[2];
};

struct Tokens {
  Run dt, drive, y;  // drive is dt u
  float elapsed;     // the sum of dt
};

// Goes through the stages of one tile after another. It copies whole stages, of which the last of a tile may be part
// used.
class StageSource {
 public:
  __device__ __forceinline__ StageSource(const Params& p, const Strip& strip, int tile)
      : sides_(p.arranged.sides + strip.sides(p.counts, tile) + 4 * threadIdx.x),
        rates_(p.arranged.rates + strip.rates(p.counts) + 4 * threadIdx.x) {}

  // `first` is the stage's first state, and `passed` the number of states in the stage before.
  __device__ __forceinline__ void load(Stage& stage, int first, int passed) {
    static_assert(sizeof(stage.rates) == 16 * kThreads && sizeof(stage.sides) <= 4 * Arranged::kSpareFloats);
    sides_ += passed * 2 * kTile;
    float* to = reinterpret_cast<float*>(&stage) + 4 * threadIdx.x;
#pragma unroll
    for (int at = 0; at < kStageStates * 2 * kTile; at += 4 * kThreads) ptx::copy_async<16>(to + at, sides_ + at);
    ptx::copy_async<16>(to + kStageStates * 2 * kTile, rates_ + first * kStrip);
  }

 private:
  const float *sides_, *rates_;
};

// The first run over a state waits for exponentials and the second for its own results, so each fills the other's gaps:
// the loop finishes one state while it begins the next.
template <bool kConstant>
__device__ __forceinline__ void run_states(Tokens& x, const Stage& stage, float* carried, int first, int count,
                                           const Params& p, const Strip& strip) {
  Run decay, input, B = {}, C = {};
  const float* sides = stage.sides[0][0];
  const float* rates = &stage.rates[0][own_channel()];
  float* boundary = carried + first * kStrip + own_channel();
  const auto read = [&](Run& run, const float* side, const Side& form, int i) {
    read_side(run, side);
    if constexpr (kConstant) {
      const float constant = strip.own(1.f, form.constant, first + i);
      for_tokens([&](int t) { run[t] *= constant; });
    }
  };
  float rate = *rates, leaving, h;
  const auto begin = [&](int t) {
    decay[t] = ptx::exp2(x.dt[t] * rate);
    input[t] = B[t] * x.drive[t];
    leaving = t == 0 ? input[t] : fmaf(decay[t], leaving, input[t]);
  };
  const auto finish = [&](int t) {
    h = fmaf(decay[t], h, input[t]);
    x.y[t] = fmaf(C[t], h, x.y[t]);
  };

  read(B, sides, p.call.in.B, 0);
  float run_decay = ptx::exp2(x.elapsed * rate);
  for_tokens(begin);
#pragma unroll 1
  for (int i = 1; i < count; ++i) {
    rate = *(rates += kStrip);
    const Chain chain(run_decay);
    const float value = leaving, entering = h = chain.link<false>(Chain::take<false>(boundary), value);
    read(C, sides + kTile, p.call.in.C, i - 1);
    read(B, sides += 2 * kTile, p.call.in.B, i);
    run_decay = ptx::exp2(x.elapsed * rate);
    for_tokens([&](int t) { finish(t), begin(t); });
    chain.leave<false>(boundary, entering, value);
    boundary += kStrip;
  }
  read(C, sides + kTile, p.call.in.C, count - 1);
  const Chain chain(run_decay);
  h = chain.link<false>(Chain::take<false>(boundary), leaving);
  chain.leave<false>(boundary, h, leaving);
  for_tokens(finish);
}

// For a tile with marks, and for constant sides beside documents. Where a document starts, the state is dropped and not
// multiplied by zero, so no NaN crosses.
__device__ __forceinline__ void run_marked_states(Tokens& x, const Stage& stage, float* carried, int first, int count,
                                                  const Params& p, const Strip& strip, const Marks& marks) {
  const Inputs& in = p.call.in;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int n = first + i;
    const float rate = stage.rates[i][own_channel()];
    Run decay, h, C;
    read_side(h, stage.sides[i][0]);
    read_side(C, stage.sides[i][1]);
    if (in.B.constant || in.C.constant) {
      const float own_B = strip.own(1.f, in.B.constant, n), own_C = strip.own(1.f, in.C.constant, n);
      for_tokens([&](int t) { h[t] *= own_B, C[t] *= own_C; });
    }
    for_tokens([&](int t) { decay[t] = ptx::exp2(x.dt[t] * rate), h[t] *= x.drive[t]; });
    marks.for_opening(in.initial_state, p.counts, strip, n,
                      [&](int t, Cell cell) { h[t] = fmaf(decay[t], cell.of(in.initial_state), h[t]); });
    const auto after = [&](int t, float before) { return marks.starts(t) ? h[t] : fmaf(decay[t], before, h[t]); };

    float from_zero = h[0];
    for_tokens([&](int t) { from_zero = t == 0 ? from_zero : after(t, from_zero); });
    const float run_decay = ptx::exp2(x.elapsed * rate);
    const auto leaving = [&](float entering) {
      return marks.has_start() ? from_zero : fmaf(run_decay, entering, from_zero);
    };
    float* boundary = carried + n * kStrip + own_channel();
    float entering = Chain::take<false>(boundary);
#pragma unroll
    for (int run = 1; run < kRuns; ++run) {
      const float handed = of_run(leaving(entering), run - 1);
      entering = own_run() == run ? handed : entering;
    }
    if (own_run() == kRuns - 1) *boundary = leaving(entering);

    for_tokens([&](int t) {
      h[t] = after(t, t == 0 ? entering : h[t - 1]);
      x.y[t] = fmaf(C[t], h[t], x.y[t]);
    });
    marks.for_closing(p.call.last_state, p.counts, strip, n,
                      [&](int t, Cell cell) { cell.of(p.call.last_state) = h[t]; });
  }
}

template <class T, bool kDocuments>
__global__ void __launch_bounds__(kThreads, kBlocksPerSM) scan_forward(const __grid_constant__ Params p) {
  Shared<T>& s = *reinterpret_cast<Shared<T>*>(shared);
  float* carried = reinterpret_cast<float*>(&s + 1);
  const Counts& c = p.counts;
  const Inputs& in = p.call.in;
  const int piece = blockIdx.x % c.pieces, ordinal = blockIdx.x / c.pieces;
  const int first_tile = c.first_tile(piece), last_tile = c.last_tile(piece);
  const Strip strip(c, ordinal / c.group_strips, ordinal % c.group_strips);
  const float bias = strip.own(0.f, in.delta_bias), skip = strip.own(0.f, in.D);

  constexpr In<Order::kMixed> kAnyOrder;
  for_roles(kAnyOrder, kU, kZ, [&](int role) { s.tiles[role].load(kAnyOrder, p.wide[role], {c, strip, first_tile}); });
  StageSource source(p, strip, first_tile);
  source.load(s.stages[0], 0, 0);
  const bool has_states = rows_have_states<kDocuments>(p.call.packing);
  strip.load_state(carried, has_states ? in.initial_state : View<3>{}, c);
  p.summaries.advance<false, kDocuments>(carried, c, strip, p.arranged.rates, piece);
  ptx::wait_for_copies();
  __syncthreads();

  int turn = 0;
  for (int tile = first_tile; tile <= last_tile; ++tile) {
    const Marks marks = marks_of<kDocuments>(p.arranged, c, strip, tile);
    if (p.call.checkpoints) {
      auto* to = reinterpret_cast<float4*>(p.call.checkpoints + strip.checkpoints(c, tile));
#pragma unroll 1
      for (int i = threadIdx.x; i < c.states * kStrip / 4; i += kThreads) to[i] = reinterpret_cast<float4*>(carried)[i];
    }
    Tokens x;
    s.tiles[kDelta].read(x.dt, p.wide[kDelta]);
    s.tiles[kU].read(x.drive, p.wide[kU]);
    __syncthreads();

    const bool has_next = tile < last_tile;
    with_order(p.order, Window(c, strip, tile + has_next).is_whole(), [&](auto order) {
      if (tile > first_tile) s.tiles[kY].store(order, p.wide[kY], {c, strip, tile - 1});
      for_roles(order, kU, kY, [&](int role) {
        if (role == kZ || has_next) s.tiles[role].load(order, p.wide[role], {c, strip, tile + (role != kZ)});
      });
    });
    marks.clear_outside(x.dt), marks.clear_outside(x.drive);
    x.elapsed = to_steps<T>(x.dt, bias, p.call.softplus, c.tokens(tile));
    for_tokens([&](int t) {
      x.y[t] = skip * x.drive[t];
      x.drive[t] = pinned(x.drive[t] * x.dt[t]);
    });

    for (int first = 0; first < c.states; first += kStageStates, turn ^= 1) {
      const int passed = min(kStageStates, c.states - first);
      source.load(s.stages[turn ^ 1], first + passed < c.states ? first + passed : 0, passed);
      const int count = min(kStageStates, c.d_state - first);
      const bool has_constant = in.B.constant || in.C.constant;
      if (kDocuments && (marks.any() || has_constant)) {
        run_marked_states(x, s.stages[turn], carried, first, count, p, strip, marks);
      } else if (!kDocuments && has_constant) {
        run_states<true>(x, s.stages[turn], carried, first, count, p, strip);
      } else {
        run_states<false>(x, s.stages[turn], carried, first, count, p, strip);
      }
      ptx::wait_for_copies();
      __syncthreads();
    }

    if (in.z) {
      Run z;
      s.tiles[kZ].read(z, p.wide[kZ]);
      for_tokens([&](int t) { x.y[t] *= silu(z[t]); });
    }
    marks.clear_outside(x.y);
    s.tiles[kY].write(x.y, p.wide[kY]);
  }
  __syncthreads();
  s.tiles[kY].store(kAnyOrder, p.wide[kY], {c, strip, last_tile});
  if (has_states && piece == c.pieces - 1) strip.store_state(p.call.last_state, carried, c);
}

// The summaries cost as many exponentials as the scan, so a cut pays only on a card that would be mostly idle.
Counts counts_for(const Shape& s, int sm_count) { return Counts::of(s, count_pieces(s, kBlocksPerSM * sm_count, 6)); }

}  // namespace

int64_t forward_workspace_floats(const Shape& s, int sm_count) {
  return Arranged::floats(s) + Summaries::floats(s, counts_for(s, sm_count));
}

cudaError_t launch_forward(const ForwardParams& call, int sm_count, float* workspace, cudaStream_t stream) {
  const Shape& s = call.shape;
  Params p{.call = call,
           .counts = counts_for(s, sm_count),
           .wide = {Wide::of(call.in.u, s), Wide::of(call.in.delta, s), Wide::of(call.in.z, s), Wide::of(call.y, s)},
           .arranged = Arranged::in(workspace, s),
           .summaries = {workspace + Arranged::floats(s)}};
  p.order = common_order({p.wide[kU], p.wide[kDelta], p.wide[kZ], p.wide[kY]});
  int shared_bytes = s.padded_states() * kStrip * sizeof(float);
  const void* kernel = kernel_for(call.in.u.element, [&]<class T>(T) {
    shared_bytes += sizeof(Shared<T>);
    return call.packing ? scan_forward<T, true> : scan_forward<T, false>;
  });
  MAMBA3_TRY(launch_arrange(s, call.in, call.packing, p.arranged, stream));
  MAMBA3_TRY(launch_summaries({s, p.counts, call.in, call.in.u, call.in.initial_state, static_cast<bool>(call.packing),
                               call.softplus, false, p.arranged, p.summaries},
                              stream));
  return launch(kernel, {s.batch * s.strips() * p.counts.pieces, kThreads, shared_bytes}, p, stream);
}

}  // namespace mamba3::selective
