// The decode step with a ring, and the flush. The State is the one after token 0, and the ring has the later tokens.
// With d(s, t) the decay from token s to token t, and a token's weight w_s the sum of its two halves of the trapezoid:
//
//   h_t Q = d(0, t) (h_0 Q) + sum over s and r of d(s, t) w_s V_sr (K_sr . Q)        every step (ring_pass.cuh)
//   h_t   = d(0, t) h_0     + sum over s and r of d(s, t) w_s V_sr K_sr'             once in a window (fold.cuh)
//
// Token 0 lacks its first half, which is in h_0, and token t its second. So a step reads the State and does not write
// it, which halves the traffic. A block folds first if its position has passed a multiple of the window. Only tokens
// below the position are ever folded, so a draft is rolled back by a smaller position. A flush is a call of no tokens,
// which folds up to the position itself.
//
// Blocks, tiles, rounds, passes and barriers are those of step.cu, with three more barriers:
//
//   barrier      when            what is guarded
//   fold landed  before a fold   its entries are there, and every thread has read the header
//   fold over    after a fold    its entries are free for new tokens
//   scored       each round      the scores and weights that warps share are there (scores.cuh)
#include "common/launch.h"
#include "mamba3/step/fold.cuh"
#include "mamba3/step/prefetch.cuh"
#include "mamba3/step/ring_pass.cuh"
#include "mamba3/step/sequence.cuh"

namespace mamba3::step {

struct RingArguments {
  Program program;
  RingProgram ring;
  Copies copies;
};

// Calls into L2 what a later block will read of its ring. That it will fold is a guess, which is right for one token.
__device__ __forceinline__ void prefetch_ring(const Program& p, const RingProgram& r, Slot slot, unsigned head,
                                              unsigned position) {
  if (!slot || position == 0 || position > kLastPosition) return;
  const History history(r, slot, head);
  const unsigned unfolded = r.window.remainder(position);
  const Span span{r.capacity.remainder(position), unfolded + 1 + (2 * unfolded < p.tokens ? r.window.value : 0)};
  const unsigned count = min(span.count, r.layout.capacity), unwrapped = min(count, span.newest + 1);
  ptx::prefetch(&history.header());
  ptx::prefetch_to_l2(history.stored((span.newest + 1 - unwrapped) * r.layout.entry), unwrapped * r.layout.entry);
  if (const unsigned wrapped = (count - unwrapped) * r.layout.entry) {
    ptx::prefetch_to_l2(history.stored(r.layout.entries() - wrapped), wrapped);
  }
  if (p.angles) ptx::prefetch_to_l2(history.phases(span.newest), r.layout.phase);
}

template <class T>
__device__ __forceinline__ void give_up(const Program& p, const Head& head, Slot source) {
  ptx::wait_for_copies();
  fill_output<T>(p, head, source ? NAN : 0.f);
}

template <class Stored, Instance kInstance>
constexpr int kBlocksPerSm = sizeof(Stored) == 2 && kInstance == Instance::kUsualToken ? 6 : 4;

// The released models' ranks are constants too. A kRank of 0 stands for any.
template <class T, class Stored, Instance kInstance, int kRank>
__global__ __maxnreg__((registers_for(kBlocksPerSm<Stored, kInstance>))) void ring_kernel(
    const __grid_constant__ RingArguments arguments) {
  const Copies& copies = arguments.copies;
  Program p = arguments.program;
  RingProgram r = arguments.ring;
  r.assume<kInstance, kRank>(p);
  const bool is_flush = kInstance == Instance::kAnySizes && p.tokens == 0;
  const unsigned batch = r.heads.quotient(blockIdx.x), head_index = blockIdx.x - batch * p.heads;
  const Head head{batch, head_index, r.group_heads.quotient(head_index)};
  prefetch_own_head<Stored>(p, head);
  ptx::follow_earlier_grids();
  if (p.is_packed && !find_packed_sequence<T>(p, head)) return;

  const unsigned later_batch = batch < p.prefetch_end ? batch + p.prefetch_distance : batch;
  const Source own_slot(p.slots, batch), own_position(r.positions, batch);
  const Source later_slot(p.slots, later_batch, true), later_position(r.positions, later_batch, true);
  start_copies(p, copies, head, Round(p, 0), [] { return Slot{}; });
  // The shuffles change nothing, but show the compiler that these are uniform.
  const Slot source{__shfl_sync(kAllLanes, own_slot.get(p.slots, batch).index, 0)};
  const unsigned position = __shfl_sync(kAllLanes, own_position.get(r.positions, batch).index, 0);
  if (!source || position > kLastPosition) return give_up<T>(p, head, source);

  const History history(r, source, head.head);
  const unsigned due = is_flush ? position : position - r.window.remainder(position);
  const Span kept = Span::of(r, due, position);
  RingHeader header{0, 0};
  if (position > 0) {
    header = history.header();
    history.start_copies(p, kept);
  } else if (!is_flush) {
    history.begin<T>(p, source, head.head);
  }
  const auto start_phase_copy = [&] {
    const unsigned pair = threadIdx.x;
    if (pair >= p.angles || is_flush) return;
    const float* const from =
        position ? history.phases(kept.newest) + pair : p.pool.angle.at<float>(source.index, head.head, pair);
    ptx::copy_async<sizeof(float)>(Landed<float>(p, kPhase, pair).elements(0), from);
  };
  start_phase_copy();
  // The last two warps, which have no angles to turn, keep the memory busy with a later sequence.
  if (__shfl_sync(kAllLanes, threadIdx.x, 0) + 64 >= block_threads(p) && later_batch != batch) {
    const Slot later{__shfl_sync(kAllLanes, later_slot.get(p.slots, later_batch).index, 0)};
    const unsigned its_position = __shfl_sync(kAllLanes, later_position.get(r.positions, later_batch).index, 0);
    if (threadIdx.x + 64 == block_threads(p)) prefetch_ring(p, r, later, head.head, its_position);
    if (threadIdx.x + 32 == block_threads(p)) prefetch_head<Stored>(p, later, head.head);
  }
  header = {__shfl_sync(kAllLanes, header.folded, 0), __shfl_sync(kAllLanes, header.end, 0)};
  if (position > header.end || header.folded > due || position - header.folded >= r.layout.capacity) {
    return give_up<T>(p, head, source);
  }

  if (is_flush || header.folded < due) {
    const Slot destination = is_flush && p.out_slots ? slot_at(p, load_index(p.out_slots, batch)) : source;
    const Span span = Span::of(r, header.folded, due);
    if (span.count > 1) history.start_copies(p, {span.entry(r, 1), span.count - 1});
    ptx::wait_for_copies();
    __syncthreads();  // fold landed
    if (is_flush && !destination) return;
    if (is_flush && threadIdx.x == 0) History(r, destination, head.head).header() = {0, 0};
    if (is_flush && position == 0) return copy_state(p, head.head, source, destination);
    fold<T, Stored>(p, r, head, history, span, source, destination);
    if (is_flush) return;
    __syncthreads();  // fold over
  }

#pragma unroll 1
  for (Pass pass = Pass::first(p);;) {
    run_ring_pass<T, Stored>(p, r, copies, head, pass, source, history, kept, {due, position + p.tokens});
    if (!pass.advance(p)) return;
    __syncthreads();  // pass over
    start_copies(p, copies, head, Round(p, 0), [] { return Slot{}; });
    start_phase_copy();
  }
}

template <class T, class Stored, Instance kInstance>
static const void* kernel_for(int rank) {
  return reinterpret_cast<const void*>(rank == 1   ? ring_kernel<T, Stored, kInstance, 1>
                                       : rank == 4 ? ring_kernel<T, Stored, kInstance, 4>
                                                   : ring_kernel<T, Stored, kInstance, 0>);
}

template <class T, class Stored>
static const void* kernel_for(Instance instance, int rank) {
  if constexpr (std::is_same_v<T, bf16> && !std::is_same_v<Stored, f16>) {
    if (instance == Instance::kUsualToken) return kernel_for<T, Stored, Instance::kUsualToken>(rank);
    if (instance == Instance::kUsualDraft) return kernel_for<T, Stored, Instance::kUsualDraft>(rank);
  }
  return reinterpret_cast<const void*>(ring_kernel<T, Stored, Instance::kAnySizes, 0>);
}

cudaError_t launch_ring_step(const StepParams& params, const Device& device, cudaStream_t stream) {
  const Shape& s = params.shape;
  const Program program(params, device);
  const RingProgram ring(params, device);
  const Element stored = params.pool.ssm.element;
  const bool may_be_usual =
      s.dtype == DType::kBFloat16 && stored != Element::kFloat16 && ring.is_mirrored && program.rank_groups == 1;
  const Instance instance = may_be_usual ? program.instance() : Instance::kAnySizes;
  const void* const kernel = with_type(s.dtype, [&]<DType kDType>() {
    return stored == Element::kFloat32    ? kernel_for<TypeOf<kDType>, float>(instance, s.rank)
           : stored == Element::kBFloat16 ? kernel_for<TypeOf<kDType>, bf16>(instance, s.rank)
                                          : kernel_for<TypeOf<kDType>, f16>(instance, s.rank);
  });
  const Grid grid{.blocks = s.batch * s.heads,
                  .threads = program.geometry.threads(),
                  .shared_bytes = static_cast<int>(ring.shared_bytes(program, instance)),
                  .starts_early = device.major >= 9};
  return launch(kernel, grid, RingArguments{program, ring, Copies(params, program)}, stream);
}

}  // namespace mamba3::step
