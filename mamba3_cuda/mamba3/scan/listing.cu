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

__device__ int tiles_of(const SweepJob& p, int index) {
  if (index >= p.shape.sequences) return 0;
  return ceil_div(Sequences{p.shape, p.in.cu_seqlens}[index].length(), tile_tokens(p.shape));
}

// The time of a sweep whose sequences cost `total` when they are whole, or infinity if these cuts are none or too many.
// `long_tiles` has at least those that are longer than the lead.
__device__ float time_with_cuts(const Split& split, int lead, int segment, float total, const int* long_tiles,
                                int count) {
  constexpr float kWave = kWaveCost, kSummary = kSummaryCost;
  int64_t cuts = 0;
  int longest_segment = 0;
  // The sequences come in any order, so they are summed as integers, or the choice would not repeat.
  int64_t all_summaries = 0, later_tiles = 0;
  for (int i = 0; i < count; ++i) {
    const int rest = long_tiles[i] - lead;
    if (rest <= 0) continue;
    const int summaries = (rest - 1) / segment;  // the last segment needs none
    cuts += summaries + 1, longest_segment = max(longest_segment, min(rest, segment));
    all_summaries += summaries, later_tiles += rest;
  }
  if (cuts == 0 || cuts > split.cuts) return INFINITY;
  const float summary = all_summaries > 0 ? kSummary * segment : 0;
  const float first_launch = total - later_tiles + all_summaries * (summary + kWave);
  return fmaxf(fmaxf(lead, summary) + kWave, first_launch / split.blocks_per_strand) + longest_segment + kWave +
         float{kChainCost};
}

// Cuts pay if the longest sequence would keep the card waiting. Each thread prices one pair of lengths around the time
// of an even sweep. Returns the best pair, or a lead of 0 for no cuts.
__device__ int2 choose_lead_and_segment(const SweepJob& p) {
  // The estimate takes the first launch's blocks to fill the card evenly, which they never quite do.
  constexpr float kWorthwhile = 0.92f, kShortestLead = 0.4f, kLongestLead = 1.15f;
  __shared__ int longest, long_count, long_tiles[kThreads];
  __shared__ uint32_t best;  // the high bits of a time, and the thread that has it
  __shared__ int2 chosen;
  const int own = threadIdx.x;
  if (own == 0) longest = long_count = 0, best = UINT32_MAX;
  __syncthreads();
  int64_t own_cost = 0, total = 0;
  int own_longest = 0;
  for (int index = own; index < p.shape.sequences; index += kThreads) {
    const int tiles = tiles_of(p, index);
    own_cost += tiles + min(tiles, int(kWaveCost)), own_longest = max(own_longest, tiles);  // short ones share a start
  }
  own_longest = __reduce_max_sync(kAllLanes, own_longest);
  if (own % 32 == 0) atomicMax(&longest, own_longest);
  sum_before(own_cost, total);
  const float even = total / p.split.blocks_per_strand, to_beat = kWorthwhile * (longest + float{kWaveCost});
  if (even >= to_beat) return {};

  const int shortest_lead = int(kShortestLead * even) + 1;
  for (int index = own; index < p.shape.sequences; index += kThreads) {
    const int tiles = tiles_of(p, index), place = tiles > shortest_lead ? atomicAdd(&long_count, 1) : kThreads;
    if (place < kThreads) long_tiles[place] = tiles;
  }
  __syncthreads();
  if (long_count > kThreads) return {};
  const float longest_segment = fminf(float(total) / p.split.cuts, longest);
  const int2 lengths{shortest_lead + int(own / 32 * (kLongestLead - kShortestLead) * even / 31),
                     max(int{kShortestSegment}, int(ceilf((own % 32 + 1) * longest_segment / 32)))};
  const float time = time_with_cuts(p.split, lengths.x, lengths.y, total, long_tiles, long_count);
  const uint32_t entry = time < to_beat ? __float_as_uint(time) / kThreads * kThreads + own : UINT32_MAX;
  const uint32_t warps_best = __reduce_min_sync(kAllLanes, entry);
  if (own % 32 == 0) atomicMin(&best, warps_best);
  __syncthreads();
  if (best == UINT32_MAX) return {};
  if (entry == best) chosen = lengths;
  __syncthreads();
  return chosen;
}

__device__ void list_cuts(const SweepJob& p) {
  const auto [lead, segment] = choose_lead_and_segment(p);
  int64_t count = 0;
  for (int first = 0; lead > 0 && first < p.shape.sequences; first += kThreads) {
    const int index = first + threadIdx.x, cuts = ceil_div(max(tiles_of(p, index) - lead, 0), segment);
    const int first_cut = sum_before(cuts, count);
    if (cuts > 0) p.listing.first_cuts[index] = first_cut;
    for (int cut = 0; cut < cuts; ++cut) p.listing.cut_sequences[first_cut + cut] = index;
  }
  if (threadIdx.x == 0) *p.listing.cuts = {lead, segment, int(count)};
  __syncthreads();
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
  if (has_listed_cuts(p)) list_cuts(p);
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
  if (!makes_listing(job)) return cudaSuccess;
  const Grid grid{.blocks = 1, .threads = kThreads, .starts_early = starts_early};
  return launch(reinterpret_cast<const void*>(list_bundles_kernel), grid, BundleParams{job, pass == Pass::kAdjoint},
                stream);
}

cudaError_t launch_tile_listing(const BackwardContext& context, cudaStream_t stream) {
  return launch(reinterpret_cast<const void*>(list_tiles_kernel), context.grid(1, kThreads), context, stream);
}

}  // namespace mamba3::scan
