// The decode step. For each of up to 16 tokens, with Q, K rotated and V = v mimo_v:
//
//   h = decay h + (mix dt) V K' + (decay (1 - mix) dt) V_previous K_previous'
//   y = sum over ranks of rmsnorm(h Q + D V) silu(z mimo_z) mimo_o
//
// A block owns one head of one sequence, all four parts of its state included, so blocks share nothing. A warp holds a
// tile of h in registers from the first token to the last (tile.cuh). The other inputs land in shared memory
// (shared.cuh). From them a thread prepares one column of Q and K for all warps (columns.cuh), and two channels of V
// and y for its own (channels.cuh). Both products run on the tensor cores with the ranks as a padded axis, so one
// instance can serve every shape.
//
// A draft goes in rounds of up to four tokens, which share their copies and barriers. For the layer, the landed inputs
// first get their norms and activations (activations.cuh).
//
// A head that outgrows the block's registers takes several passes over P. The phase and the keys are stored only by
// the last, because each pass starts from them. The norm needs all of P first, so there it costs a dry run of them.
//
// At P 64, N 128 and R 4, a block has 128 threads, and 22 KB of shared memory for one token or 49 KB for a draft. Each
// of the two has an instance of its own at that P and N, in which the sizes are constants.
#include "common/launch.h"
#include "mamba3/step/activations.cuh"
#include "mamba3/step/channels.cuh"
#include "mamba3/step/columns.cuh"

namespace mamba3::step {
namespace {

// Where the state goes after a token.
__device__ __forceinline__ Slot destination_of(const Program& p, const Head& at, Slot source, unsigned token) {
  if (token + 1 < p.tokens && !p.stores_every_token) return {};
  return p.out_slots ? slot_at(p, load_index(p.out_slots, at.batch, token)) : source;
}

template <class Stored>
__device__ __forceinline__ void prefetch_head(const Program& p, Slot slot, unsigned head) {
  if (slot) ptx::prefetch_to_l2(p.pool.ssm.at<Stored>(slot.index, head), p.prefetch_bytes);
}

// For the time in which a block waits for the grid before. That grid may yet change the slot, which would only waste
// the hint. The slot is read past L1, so that the real read cannot find it there.
template <class Stored>
__device__ __forceinline__ void prefetch_own_head(const Program& p, const Head& at) {
  if (blockIdx.x >= p.early_blocks || threadIdx.x != 0) return;
  unsigned guess = at.batch;
  if (p.slots.data) guess = __ldcg(reinterpret_cast<const unsigned*>(p.slots.data + at.batch * p.slots.stride));
  prefetch_head<Stored>(p, slot_at(p, guess), at.head);
}

template <class T, class Stored>
__device__ __forceinline__ void advance_token(const Program& p, const Place& at, Tile<T, Stored>& tile,
                                              const Channels<T>& channels, unsigned token, float decay) {
#pragma unroll 1
  for (unsigned first = 0; first < p.rank_groups * kGroupRanks; first += kGroupRanks) {
    float values[4];
    channels.spread(values, token, first + at.member);
    tile.update(p, at, first ? 1.f : decay, values, token, channels.record_of(first + at.member));
  }
}

// The chunked form, at rank 1: tokens take the place of ranks in one read-out and one update.
template <class T, class Stored>
__device__ __forceinline__ void advance_round(const Program& p, const Place& at, Tile<T, Stored>& tile,
                                              const Channels<T>& channels, const Round& round, float own_decay,
                                              float (&raw)[4]) {
  const unsigned last = round.count - 1, query_token = min(at.quad / 2, last);
  float scores[4], values[4];
  tile.score(p, at, scores, min(at.quad % kMaxRound, last), query_token);
  tile.read_out(p, at, raw, query_token, 0);
  const float decay = channels.chain(round, own_decay, scores, raw, values);
  tile.update(p, at, decay, values, round.index_of(at), 0);
}

// Returns false, having touched nothing, if the sequence is padding.
template <class T, class Stored>
__device__ __forceinline__ bool run_pass(const Program& p, const Copies& copies, const Head& head, const Pass& pass) {
  const Geometry& geometry = p.geometry;
  // The state of a later sequence keeps the memory busy while the blocks compute.
  const unsigned later_batch = head.batch < p.prefetch_end ? head.batch + p.prefetch_distance : head.batch;
  const Source own(p, head.batch), later(p, later_batch, true);
  Place at(geometry, head, pass.index);
  Round round(p, 0);
  // The copies go first: most of them need no slot, and the state is wanted last.
  start_copies(p, copies, head, round, [&] { return own.get(p, head.batch); });
  // The shuffle changes nothing, but shows the compiler that the slot is uniform.
  const Slot source{__shfl_sync(kAllLanes, own.get(p, head.batch).index, 0)};
  if (!source) return ptx::wait_for_copies(), false;
  if (threadIdx.x + 32 >= blockDim.x && later_batch != head.batch)
    prefetch_copies(copies, later.get(p, later_batch), head.head);
  Tile<T, Stored> tile;
  tile.fetch(p, at, source);

  Channels<T> channels(p, at);
  Slot own_destination;
  float own_decay, phase = 0.f;
  const auto destination_after = [&](unsigned token) { return Slot{of_token(p, own_destination.index, token)}; };
  const auto prepare = [&] {
    const unsigned own_token = round.first + round.index_of(at);
    own_destination = pass.is_dry ? Slot{} : destination_of(p, at, source, own_token);
    ptx::wait_for_copies();
    __syncthreads();  // the inputs have landed, and the last round's operands are free
    if (is_given(p, kDtBias)) activate<T>(p, at, round), __syncthreads();
    const float dt = Landed<T>(p, kDt, own_token).get(), trap = Landed<T>(p, kTrap, own_token).get();
    own_decay = exp(static_cast<Precise<T>>(Landed<T>(p, kAdt, own_token).get()));
    channels.take(round, sigmoid(trap) * dt, sigmoid(-trap) * dt * own_decay);
#pragma unroll 1
    for (unsigned token = 0; token < round.count; ++token) {
      const Slot destination = destination_after(token);
      prepare_columns<T, Stored>(p, at, round, token, of_token(p, dt, token), phase,
                                 pass.index + 1 == geometry.passes ? destination : Slot{});
    }
  };
  // The first round's is outside the loop, so that the state is still on its way meanwhile.
  prepare();
  if (threadIdx.x + 1 == blockDim.x && later_batch != head.batch)
    prefetch_head<Stored>(p, later.get(p, later_batch), head.head);
  tile.widen();

#pragma unroll 1
  for (;; prepare()) {
    __syncthreads();  // the operands are ready, and this round's inputs are free
    at = Place(geometry, head, pass.index);
    if (round.end() < p.tokens) start_copies(p, copies, at, Round(p, round.end()), [&] { return source; });

    // As a chunk, a round's sums come in another order. A float32 state promises the bits of single steps instead.
    const bool is_chunk = sizeof(Stored) == 2 && channels.finishes_whole_rounds() && !p.stores_every_token;
    float2 own_raw = {};
#pragma unroll 1
    for (unsigned token = is_chunk ? round.count - 1 : 0; token < round.count; ++token) {
      if (p.round > 1) at = Place(geometry, head, pass.index);
      float raw[4] = {};
      if (warp_has_rows(p, at)) {
        if (is_chunk) {
          advance_round(p, at, tile, channels, round, own_decay, raw);
        } else {
          advance_token(p, at, tile, channels, token, of_token(p, own_decay, token));
        }
        if (const Slot destination = destination_after(token)) {
          tile.store(p, at, destination);
          channels.store_values(token, destination);
        }
        // Neighbouring quads take the same rank of the two groups, so that a thread receives the ranks that it owns.
        if (!is_chunk) tile.read_out(p, at, raw, token, channels.record_of(at.quad / 2 + at.quad % 2 * kGroupRanks));
      }
      if (channels.finishes_whole_rounds() && !is_chunk) {
        if (at.member == token) own_raw = {raw[0], raw[2]};
        if (token + 1 < round.count) continue;
        raw[0] = own_raw.x, raw[2] = own_raw.y;
      }
      channels.finish(raw, round, token, pass);
    }
    if (round.end() == p.tokens) return true;
    round = Round(p, ptx::opaque(round.end()));
  }
}

template <class T>
__device__ __forceinline__ void write_zeros(const Program& p, const Head& at) {
  const unsigned ranks = p.options.keep_ranks ? p.rank : 1;
#pragma unroll 1
  for (unsigned i = 0; i < p.tokens * ranks; ++i) {
#pragma unroll 1
    for (unsigned row = threadIdx.x; row < p.headdim; row += blockDim.x) {
      *p.y.at<T>(at.batch, i / ranks, i % ranks, at.head, row) = static_cast<T>(0.f);
    }
  }
}

struct Arguments {
  Program program;
  Copies copies;
};

// For five blocks of 128 threads to an SM, or four. Four float32 states keep the memory busy, and five would spill.
template <class Stored, Instance kInstance>
constexpr int kRegisters = sizeof(Stored) == 2 && kInstance == Instance::kUsualToken ? 96 : 128;

template <class T, class Stored, Instance kInstance>
__global__ __maxnreg__((kRegisters<Stored, kInstance>)) void step_kernel(const __grid_constant__ Arguments arguments) {
  const Copies& copies = arguments.copies;
  Program p = arguments.program;
  p.assume<kInstance>();
  const Head head{blockIdx.x / p.heads, blockIdx.x % p.heads, blockIdx.x % p.heads / p.group_heads};
  // Never true. It keeps the divisions ahead of the wait, where they cost nothing.
  if (head.group >= p.heads) return;
  prefetch_own_head<Stored>(p, head);
  ptx::follow_earlier_grids();

  const unsigned passes = p.geometry.passes;
#pragma unroll 1
  for (Pass pass{0, is_given(p, kNormWeight) && passes > 1};; __syncthreads()) {
    if (!run_pass<T, Stored>(p, copies, head, pass)) return write_zeros<T>(p, head);
    if (++pass.index < passes) continue;
    if (!pass.is_dry) return;
    pass = {0, false};
  }
}

template <class T, Instance kInstance>
const void* kernel_for(Element stored) {
  return reinterpret_cast<const void*>(stored == Element::kFloat32    ? step_kernel<T, float, kInstance>
                                       : stored == Element::kBFloat16 ? step_kernel<T, bf16, kInstance>
                                                                      : step_kernel<T, f16, kInstance>);
}

template <class T>
const void* kernel_for(Instance instance, Element stored) {
  if constexpr (sizeof(T) == 2) {
    if (instance == Instance::kUsualToken) return kernel_for<T, Instance::kUsualToken>(stored);
    if (instance == Instance::kUsualDraft) return kernel_for<T, Instance::kUsualDraft>(stored);
  }
  return kernel_for<T, Instance::kAnySizes>(stored);
}

const void* kernel_for(DType dtype, const Program& program) {
  const Element stored = program.pool.ssm.element;
  if (dtype == DType::kFloat32) return kernel_for<float>(program.instance(), stored);
  if (dtype == DType::kFloat16) return kernel_for<f16>(program.instance(), stored);
  return kernel_for<bf16>(program.instance(), stored);
}

}  // namespace

cudaError_t launch_step(const StepParams& params, const Device& device, cudaStream_t stream) {
  const Shape& s = params.shape;
  const Program program(params, device);
  const Grid grid{.blocks = s.seqlen > 0 ? s.batch * s.heads : 0,
                  .threads = program.geometry.threads(),
                  .shared_bytes = Layout(s, device).bytes,
                  .starts_early = device.major >= 9};
  return launch(kernel_for(s.dtype, program), grid, Arguments{program, Copies(params, program)}, stream);
}

}  // namespace mamba3::step
