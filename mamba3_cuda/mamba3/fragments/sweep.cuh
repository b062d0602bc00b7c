// The fragment sweep: four warps walk the tiles of one segment of one strand. Each keeps 16 channels of the state in
// registers, and the state never enters shared memory. A second block on the SM fills the waits.
//
// With Q and K biased and rotated, V = v mimo_v, and the scalars and the mask M of clock.cuh, a tile going forward is
//
//   Y'  = S Q' from_start + V' ((K Q') * M') + D V'            S  <- decay S  + (V' to_end) K
//
// and going backward it is the mirror image, so the same code serves:
//
//   dV' = dS K' to_end + dY' ((Q K') * M) + D dY'              dS <- decay dS + (dY' from_start) Q
//
// The "readers" are Q going forward and K going backward, and the "writers" are the other side. The barriers of a tile:
//
//   barrier       all warps have written                      all warps have read
//   keys_landed   the copies of q and k                       the last tile's scores and scalars
//   keys_ready    Q' and K'
//   scores_ready  the scores; later scalars                   Q' and K'
//
// Each input has one buffer, which is filled for the next tile as soon as it has been read. So a warp closes three
// groups of copies in each tile, in this order: the values, the keys, and what the ending reads.
#pragma once

#include "mamba3/fragments/sweep_boundary.cuh"
#include "mamba3/fragments/sweep_endings.cuh"
#include "mamba3/fragments/sweep_keys.cuh"
#include "mamba3/fragments/sweep_replay.cuh"

namespace mamba3::fragments {

template <class T, int R, Pass kPass>
class Sweep {
 public:
  using Memory = MemoryOf<R, kPass>;

  __device__ __forceinline__ Sweep(const SweepParams& p, Memory& shared, const Place& at)
      : p_(p), shared_(shared), at_(at) {}

  __device__ __forceinline__ void run() {
    start();
    CheckpointSteps<kPass == Pass::kForward> checkpoints(p_, work_);
    __syncwarp();  // or ptxas takes the loop for divergent
#pragma unroll 1
    for (; course_.step < course_.steps; course_.advance()) {
      if (checkpoints.is_due(course_.step)) [[unlikely]] {
        Boundary(p_, shared_, at_).write_checkpoint(state_, checkpoints.take(p_, work_));
        __syncwarp();
      }
      keys_.make(course_, scalars());
      const bool starts_batch = course_.step % kBatch == 0;
      TileClock clock;
      if (starts_batch) fetch_time(clock, kBatch);
      keys_.prefetch(course_);
      __syncthreads();  // keys_ready

      Accumulator y = {};
      if (!course_.is_summary) read_state(y);
      if (starts_batch) keep_time(clock, kBatch);
      const Values values = update_state();
      __syncthreads();  // scores_ready

      keys_.fill(course_, 1);
      if (!course_.is_summary) finish_tile(y, values);
      fill_ending(1);
      __syncwarp();
    }
    ptx::wait_for_copies();
    if (!course_.is_summary) ending_.close();
    Boundary(p_, shared_, renewed(at_)).write(state_);
  }

 private:
  using C = Columns<R>;
  static constexpr int kTokens = C::kTokens;
  static constexpr bool kBackwards = kPass == Pass::kAdjoint;
  static constexpr Side kReaders = kBackwards ? kKeySide : kQuerySide, kWriters = kBackwards ? kQuerySide : kKeySide;
  static constexpr int kBatch = clock_teams(kTokens);
  using TileClock = Clock<T, kTokens>;
  using Boundary = SweepBoundary<T, R, kPass>;
  // The nearest tokens' scores are the largest. On a trained SISO layer, their second 16 bits take 2% off y's error.
  static constexpr bool kRefined = R == 1 && kPass == Pass::kForward;
  using ScoreMask = Mask<R, kBackwards ? RowsAre::kQueries : RowsAre::kKeys, kRefined>;  // its rows are the writers

  // V' or dY', indexed like an accumulator.
  struct ProjectedValues {
    TokenValues<T, R> v;
    RowFactors<R> mimo_v;

    __device__ __forceinline__ float operator[](int i) const { return v[i] * mimo_v[i]; }
    __device__ __forceinline__ Fragment rounded(int block) const {
      return Fragment::of<T>(block, [&](int i) { return (*this)[i]; });
    }
  };
  struct RecordedValues {
    Fragments blocks;

    __device__ __forceinline__ float operator[](int i) const { return blocks[i / 8].template get<T>(i); }
    __device__ __forceinline__ Fragment rounded(int block) const { return blocks[block]; }
  };
  using Values = std::conditional_t<kBackwards, RecordedValues, ProjectedValues>;

  __device__ __forceinline__ Record<R>& record(int ahead = 0) const {
    return Record<R>::of(p_.records, p_.sizes, course_.record_number(ahead));
  }
  __device__ __forceinline__ Scalars<kTokens>& scalars(int ahead = 0) const {
    return shared_.scalars[(course_.step + ahead) % (2 * kBatch)];
  }

  __device__ __forceinline__ void start() {
    copy_async<kThreads>(shared_.weights, Weights<R>::of(p_.arranged, p_.shape, course_.head, work_.slice), at_.thread);
    ptx::commit_copies();
    fill_values(0);
    keys_.fill(course_, 0);
    fill_ending(0);
    TileClock clock;
    fetch_time(clock, 0);
    keep_time(clock, 0);
    ptx::wait_for_copy_groups<3>();
    __syncthreads();  // the weights and the first scalars are there
    Boundary(p_, shared_, at_).read(state_);
    __syncthreads();  // the phases are there
  }

  // The scalars take a warp several hundred cycles, in which the others would wait. So all make some at once, for the
  // kBatch tiles from `ahead` on.
  __device__ __forceinline__ void fetch_time(TileClock& clock, int ahead) const {
    const Place at = renewed(at_);
    clock.fetch(p_.in, shared_.timelines, course_.tile(ahead + clock.team(at)), at);
    clock.prefetch(shared_.timelines, course_.tile(ahead + kBatch + clock.team(at)), at);
  }

  __device__ __forceinline__ void keep_time(const TileClock& clock, int ahead) const {
    const Place at = renewed(at_);
    clock.write(clock.finish(at), scalars(ahead + clock.team(at)), at);
  }

  __device__ __forceinline__ void fill_values(int ahead) const {
    if constexpr (kBackwards) {
      __syncwarp();  // all lanes have read what was there
      if (course_.has(ahead)) {
        copy_async<32>(shared_.recorded_dy.bands[at_.warp], record(ahead).dy.bands[at_.warp], at_.lane);
      }
      if (course_.has(kLookahead)) {
        prefetch_lines<sizeof(Tile)>(&record(kLookahead).dy, at_);
        prefetch_lines<sizeof(shared_.phases)>(&recorded_phase(p_.records, course_.record_number(kLookahead), 0), at_);
      }
    } else {
      const Place at = kPass == Pass::kReplay ? renewed(at_) : at_;
      const ChannelCursor v = shared_.cursor(p_.in.v, shared_.starts.v, at);
      shared_.v[at.warp].fill(v, course_.tile(ahead), at);
      v.prefetch<kTokens>(course_.tile(kLookahead), at);
    }
    ptx::commit_copies();
  }

  __device__ __forceinline__ void fill_ending(int ahead) const {
    if (!course_.is_summary) ending_.fill(course_.tile(ahead), course_.tile(kLookahead));
    ptx::commit_copies();
  }

  // Where no state is wanted, it goes to the place of dY, which the replay has yet to write and the adjoint pass has
  // read. A branch around each store would keep the products from overlapping.
  __device__ __forceinline__ Tile& state_record(int panel) const {
    return p_.records.with_states ? record().states[panel][kBackwards] : record().dy;
  }

  // y = S readers', and scores = (writers readers') * mask. The two products share their right operand.
  __device__ __forceinline__ void read_state(Accumulator& y) const {
    Accumulator products = {};
#pragma unroll
    for (int panel = 0; panel < kMostPanels; ++panel) {
      if (!p_.sizes.has_panel(panel)) break;
      Tile& recorded = state_record(panel);
#pragma unroll
      for (int band = 0; band < kBlocks; ++band) {
        const Fragment writers = keys_.layout().left_over_rows(shared_.keys[panel][kWriters], band, at_.warp);
        const Fragment state = Fragment::of<T>(state_[panel] + 8 * band);
        if (kPass != Pass::kForward) recorded.store(band, state, at_);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          const Fragment readers = keys_.layout().right_over_rows(shared_.keys[panel][kReaders], band, block);
          multiply<T>(products, block, writers, readers);
          multiply<T>(y, block, state, readers);
        }
      }
    }
    const auto record_own_product = [&](bool is_own, int i, float product, float) {
      if (kPass != Pass::kReplay) return;
      float* to = &record().own_products[16 * at_.warp / kTokens][at_.g] + 8 * C::half(i) / kTokens * kRows + i / 4 * 8;
      ptx::store_global_if(is_own && p_.records.with_states, to, product);
    };
    ScoreMask::template store<T>(shared_.scores, products, scalars(), at_, record_own_product);
  }

  __device__ __forceinline__ Values read_values() const {
    if constexpr (kBackwards) {
      const auto block = [&](int index) { return shared_.recorded_dy.left_over_columns(at_.warp, index, at_); };
      return {{block(0), block(1), block(2), block(3)}};
    } else {
      return {shared_.v[at_.warp].template read<T>(at_), shared_.weights.mimo_v.own(at_)};
    }
  }

  // Takes the values out of shared memory, and adds them to the state.
  __device__ __forceinline__ Values update_state() {
    const Values values = read_values();
    const TokenFactors<R> into_state(kBackwards ? scalars().from_start : scalars().to_end, at_);
    const float decay = scalars().decay();
    if (course_.is_summary && at_.thread == 0) shared_.decay_sum += scalars().cs[kTokens - 1];
    Fragments weighted;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      weighted[block] = Fragment::of<T>(block, [&](int i) { return values[i] * into_state[i]; });
    }
    fill_values(1);

    // S <- decay S + weighted writers
#pragma unroll
    for (int panel = 0; panel < kMostPanels; ++panel) {
      if (!p_.sizes.has_panel(panel)) break;
#pragma unroll
      for (float& x : state_[panel]) x *= decay;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
        for (int band = 0; band < kBlocks; ++band) {
          multiply<T>(state_[panel], band, weighted[block],
                      keys_.layout().right_over_columns(shared_.keys[panel][kWriters], band, block));
        }
      }
    }
    return values;
  }

  __device__ __forceinline__ void finish_tile(Accumulator& y, const Values& values) {
    // y <- y from_state + D values + values scores
    const TokenFactors<R> from_state(kBackwards ? scalars().to_end : scalars().from_start, at_);
    const RowFactors<1> skip = shared_.weights.skip.own(at_);
#pragma unroll
    for (int i = 0; i < 32; ++i) y[i] = fmaf(y[i], from_state[i], skip[i] * values[i]);
#pragma unroll
    for (int band = 0; band < kBlocks; ++band) {
      if constexpr (kRefined) {
        multiply<T>(y, band, values.rounded(band),
                    shared_.scores.right_over_rows(ScoreMask::rest_band(band), ScoreMask::rest_block(band), at_));
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (ScoreMask::is_zero(band, block)) continue;
        multiply<T>(y, block, values.rounded(band), shared_.scores.right_over_rows(band, block, at_));
      }
    }
    ptx::wait_for_copy_groups<2>();
    __syncwarp();
    if (kPass != Pass::kForward) ending_.renew_place();
    if constexpr (kPass == Pass::kReplay) {
      ending_.finish(y, values.v, course_.record_number(0), course_.tile(0));
    } else {
      ending_.finish(y, course_.tile(0));
    }
  }

  const SweepParams& p_;
  Memory& shared_;
  const Place& at_;
  const Work& work_ = shared_.work;
  Course<R, kBackwards> course_{p_, work_};
  SweepKeys<T, R, kPass> keys_{p_, shared_, course_, at_};
  Ending<T, R, kPass> ending_{p_, shared_, at_};
  State state_ = {};
};

// The first warp finds the next item of the block's bundle that needs any work.
template <int R>
__device__ __forceinline__ void take_next_work(const SweepParams& p, SweepMemory<R>& shared, Pass pass) {
  const uint32_t lane = ptx::opaque(threadIdx.x);
  const Work work = find_work(p, lane, Columns<R>::kTokens, pass == Pass::kAdjoint);
  const uint32_t waiting = __ballot_sync(kAllLanes, work.task != Task::kNothing) & shared.waiting_members;
  __syncwarp();  // all lanes have read them
  if (lane != max(__ffs(waiting), 1) - 1) return;
  shared.waiting_members = waiting & (waiting - 1);
  shared.work = work;
  shared.timelines = Timelines::of(p.in, work.sequence.row);
  const auto start = [&](const Rows& rows) { return start_of_strand(rows, work.sequence.row, work.head, work.slice); };
  shared.starts = {start(p.in.v), start(p.in.z), start(p.dy), start(p.out)};
  shared.decay_sum = 0, shared.width = p.shape.headdim - kChannels * work.slice;
}

template <class T, int R, Pass kPass>
__global__ void __launch_bounds__(kThreads, kMostResidentBlocks) sweep_kernel(const __grid_constant__ SweepParams p) {
  static_assert(sizeof(SweepMemory<R>) == sweep_shared_bytes(R) && sizeof(MemoryOf<R, kPass>) <= kMostSharedBytes);
  auto& shared = shared_memory<MemoryOf<R, kPass>>();
  if (threadIdx.x == 0) shared.waiting_members = kAllLanes;
  __syncwarp();
#pragma unroll 1
  for (;;) {
    if (threadIdx.x < kBundleSize) take_next_work(p, shared, kPass);
    __syncthreads();
    const Task task = Task(uniform(int(shared.work.task)));
    if (task == Task::kZeros) write_zeros(p, shared.work, kPass);
    if (task == Task::kScan) {
      const Place at;
      Sweep<T, R, kPass>(p, shared, at).run();
    }
    if (uniform(shared.waiting_members) == 0) return;
    __syncthreads();  // all warps are done with this work
  }
}

template <DType kDType, Pass kPass>
Kernel sweep_kernel_of_rank(int rank) {
  return with_rank(rank, [&]<int R>() {
    return Kernel{reinterpret_cast<const void*>(sweep_kernel<TypeOf<kDType>, R, kPass>), sizeof(MemoryOf<R, kPass>)};
  });
}

}  // namespace mamba3::fragments
