// The kernels that sort out packed sequences ahead of those that scan them, because the host never reads cu_seqlens.
// Each is a single block.
#include "common/ptx_sm80.cuh"
#include "mamba3/scan/work.cuh"

namespace mamba3::scan {
namespace {

constexpr int kThreads = 1024;
static_assert(kMostListedBundles <= kThreads, "a thread for each");

// The sum of x over the threads before this one. `total` is that over earlier calls: it is included, and moves on.
__device__ int64_t sum_before(int64_t x, int64_t& total) {
  __shared__ int64_t warp_sums[kThreads / 32];
  const int lane = threadIdx.x % 32;
  const auto up_to_lane = [&](int64_t sum) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t below = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += below;
    }
    return sum;
  };
  const int64_t in_warp = up_to_lane(x);
  __syncthreads();
  if (lane == 31) warp_sums[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const int64_t of_warps = up_to_lane(warp_sums[lane]);
  const int64_t before = total + __shfl_sync(kAllLanes, of_warps - warp_sums[lane], threadIdx.x / 32) + in_warp - x;
  total += __shfl_sync(kAllLanes, of_warps, 31);
  return before;
}

// A cut call takes as long as a lead and a segment, so cutting pays only if some sequence is longer than that. A replay
// at checkpoints loses nothing by a cut.
__device__ bool pays_to_cut(const SweepJob& p) {
  const Sequences sequences{p.shape, p.in.cu_seqlens};
  const int64_t longest_uncut = int64_t{p.split.lead_tiles + p.split.segment_tiles} * tile_tokens(p.shape);
  bool pays = p.split.at_checkpoints;
  for (int index = threadIdx.x; index < p.shape.sequences; index += kThreads) {
    pays |= sequences[index].length() > longest_uncut;
  }
  return __syncthreads_or(pays);
}

// In quarters of a scanned tile.
__device__ __noinline__ int64_t cost_of(const SweepJob& p, int item) {
  if (item >= p.split.bundling.items) return 0;
  const int tokens = tile_tokens(p.shape);
  const Work work = work_of(p, item, tokens, false);
  return work.task == Task::kScan    ? 4 * int64_t{work.steps} + 1
         : work.task == Task::kZeros ? work.sequence.length() / tokens + 1
                                     : 0;
}

// An item that costs a whole share is a bundle. The others are strung together in their order, and the string is cut
// after each share and after each `size` of them. The costliest bundle starts first, because it would keep the card
// waiting if it started late.
__device__ void list_bundles(const SweepJob& p) {
  // By slot. The pieces of the string take the first slots, and the costly items the last. Some stay empty.
  __shared__ int firsts[kThreads], ends[kThreads];
  __shared__ int64_t costs_before[kThreads], costs[kThreads];
  const Bundling& bundling = p.split.bundling;
  const int own = threadIdx.x, slots = bundling.slots();
  firsts[own] = ends[own] = costs_before[own] = costs[own] = 0;
  if (p.split.cuts > 0) {
    const bool pays = pays_to_cut(p);
    if (own == 0) *p.listing.makes_cuts = pays;
    __syncthreads();
  }
  if (bundling.shares == 0) return;

  const int64_t first_cost = cost_of(p, own);
  int64_t own_cost = first_cost, total = 0;
  for (int item = own + kThreads; item < bundling.items; item += kThreads) own_cost += cost_of(p, item);
  sum_before(own_cost, total);
  const int64_t share = max(ceil_div<int64_t>(total, bundling.shares), int64_t{1});
  const auto slot_at = [&](int64_t cost, int count) { return int(cost / share) + count / bundling.size; };

  int64_t string_cost = 0, counts = 0;  // the low half counts the string's items, and the high half the costly ones
  for (int first = 0; first < bundling.items; first += kThreads) {
    const int item = first + own;
    const int64_t cost = first == 0 ? first_cost : cost_of(p, item);
    const bool is_costly = cost >= share, is_strung = cost > 0 && !is_costly;
    const int64_t before = sum_before(is_strung ? cost : 0, string_cost);
    const int64_t counted = sum_before(is_strung + (int64_t{is_costly} << 32), counts);
    if (is_costly) {
      const int slot = slots - 1 - int(counted >> 32), place = bundling.items - 1 - int(counted >> 32);
      p.listing.items[place] = item;
      firsts[slot] = place, ends[slot] = place + 1, costs[slot] = cost;
    } else if (is_strung) {
      const int place = int(counted), slot = slot_at(before, place), next = slot_at(before + cost, place + 1);
      p.listing.items[place] = item;
      if (next > slot) {
        ends[slot] = firsts[next] = place + 1;
        costs[slot] = costs_before[next] = before + cost;
      }
    }
  }
  __syncthreads();
  if (own == slot_at(string_cost, int(counts))) ends[own] = int(counts), costs[own] = string_cost;
  costs[own] -= costs_before[own];
  __syncthreads();
  if (own >= slots) return;
  int ahead = 0;
#pragma unroll 4
  for (int other = 0; other < slots; ++other) ahead += costs[other] + (other < own) > costs[own];
  if (ahead < bundling.bundles) p.listing.bundles[ahead] = {firsts[own], ends[own] - firsts[own]};
}

__device__ void list_tiles(const BackwardContext& p) {
  __shared__ Sequence own_sequences[kThreads];
  __shared__ int64_t first_tiles[kThreads];
  const Sequences sequences{p.shape, p.in.cu_seqlens};
  const int own = threadIdx.x, tokens = tile_tokens(p.shape);
  const int64_t room = p.schedule.tiles;  // which only sequences that overlap can exceed
  int64_t count = 0;
  for (int first = 0; first < p.shape.sequences; first += kThreads) {
    const Sequence sequence = first + own < p.shape.sequences ? sequences[first + own] : Sequence{};
    const int64_t earlier = count, first_tile = sum_before(ceil_div(sequence.length(), tokens), count);
    own_sequences[own] = sequence, first_tiles[own] = first_tile;
    __syncthreads();
    for (int64_t tile = earlier + own; tile < min(count, room); tile += kThreads) {
      int last = 0;  // to start at or before the tile
#pragma unroll
      for (int step = kThreads / 2; step > 0; step /= 2) last += first_tiles[last + step] <= tile ? step : 0;
      const Sequence& owner = own_sequences[last];
      const int offset = int(tile - first_tiles[last]) * tokens;
      p.buffers.listed_tiles[tile] = {owner.index, owner.begin + offset, owner.length() - offset, offset == 0};
    }
  }
  for (int64_t tile = count + own; tile < room; tile += kThreads) p.buffers.listed_tiles[tile] = {};
  if (own == 0) *p.buffers.used_tiles = min(count, room);
}

struct BundleParams : SweepJob {
  bool follows_own_grid;
};

// A grid of the same call has started only once the caller's own had ended. So a listing after one has all that it
// needs, and runs beside it. It waits at its end, for the grids after it.
__global__ void __launch_bounds__(kThreads) list_bundles_kernel(const __grid_constant__ BundleParams p) {
  if (!p.follows_own_grid) ptx::follow_earlier_grids();
  ptx::let_later_grids_start();
  list_bundles(p);
  ptx::follow_earlier_grids();
}

__global__ void __launch_bounds__(kThreads) list_tiles_kernel(const __grid_constant__ BackwardContext p) {
  ptx::let_later_grids_start();
  list_tiles(p);
  ptx::follow_earlier_grids();
}

}  // namespace

cudaError_t launch_bundle_listing(Pass pass, const SweepJob& job, bool starts_early, cudaStream_t stream) {
  if (!job.shape.packed || job.shape.sequences == 0 || job.first_head > 0 ||
      job.split.cuts + job.split.bundling.shares == 0) {
    return cudaSuccess;
  }
  const Grid grid{.blocks = 1, .threads = kThreads, .starts_early = starts_early};
  return launch(reinterpret_cast<const void*>(list_bundles_kernel), grid,
                BundleParams{job, pass == Pass::kAdjoint || (job.has_rates && job.shape.seqlen > 0)}, stream);
}

cudaError_t launch_tile_listing(const BackwardContext& context, cudaStream_t stream) {
  return launch(reinterpret_cast<const void*>(list_tiles_kernel), context.grid(1, kThreads), context, stream);
}

}  // namespace mamba3::scan
