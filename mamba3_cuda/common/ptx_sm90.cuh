// Hopper's barriers, bulk copies and clusters, one instruction to a wrapper.
#pragma once

#include <cuda.h>

#include "common/ptx_sm80.cuh"

namespace mamba3::ptx {

// True in one lane of the warp, always the same. Unlike a test of the lane, it lets operands stay in uniform registers.
__device__ __forceinline__ bool elect() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// One lane arrives for its warp, after a __syncwarp. racecheck does not follow that, and reports every access of the
// other lanes as a race, so `make sanitize` builds with all of them arriving. Only Barrier knows the difference.
#if defined(MAMBA3_EVERY_LANE_ARRIVES)
constexpr bool kEveryLaneArrives = true;
#else
constexpr bool kEveryLaneArrives = false;
#endif

class alignas(8) Barrier {
 public:
  // A phase ends when so many warps have called arrive_warp...
  __device__ __forceinline__ void init_for_warps(int warps) { init(kEveryLaneArrives ? 32 * warps : warps); }

  // ...or when so many threads have called arrive_expecting, and their bytes have landed.
  __device__ __forceinline__ void init_for_copies(int threads) { init(threads); }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Makes the phase wait for these bytes too. The warp must not have arrived yet.
  __device__ __forceinline__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Vouches for all that the warp has done so far. All its lanes call this.
  __device__ __forceinline__ void arrive_warp() {
    __syncwarp();
    if (kEveryLaneArrives || elect()) arrive();
  }

  // With no branch around it, which could make ptxas take a loop for divergent.
  __device__ __forceinline__ void arrive_warp_if(bool wanted) {
    __syncwarp();
    const bool arrives = wanted & (kEveryLaneArrives || elect());
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     shared_address(this)),
                 "r"(static_cast<int>(arrives))
                 : "memory");
  }

  __device__ __forceinline__ bool try_wait(uint32_t parity) {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }

  // Unlike try_wait, it never blocks.
  __device__ __forceinline__ bool test(uint32_t parity) {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }

  // A fresh barrier counts as having just completed a phase of parity 1.
  __device__ __forceinline__ void wait(uint32_t parity) {
#if defined(MAMBA3_DEBUG)
    const long long start = clock64();
    while (!try_wait(parity)) {
      if (clock64() - start > (1ll << 32)) __trap();
    }
#else
    while (!try_wait(parity)) {
    }
#endif
  }

 private:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  uint64_t word_;
};

__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Between a thread's ordinary stores to shared memory and their use by wgmma or a bulk copy.
__device__ __forceinline__ void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, Barrier& barrier, int x0, int x1, int x2,
                                         int x3, int x4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(shared_address(&barrier)), "r"(x0), "r"(x1), "r"(x2), "r"(x3), "r"(x4)
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int x0, int x1, int x2, int x3, int x4) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(x0), "r"(x1),
               "r"(x2), "r"(x3), "r"(x4));
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, uint32_t from, int x0, int x1, int x2, int x3,
                                          int x4) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
               "r"(from), "r"(x0), "r"(x1), "r"(x2), "r"(x3), "r"(x4)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's stores have read their shared memory.
__device__ __forceinline__ void drain_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

__device__ __forceinline__ void prefetch_bytes(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

__device__ __forceinline__ void load_bytes(uint32_t to, const void* from, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// The inverse of load_matrices.
template <bool kTranspose>
__device__ __forceinline__ void store_matrices(uint32_t address, const uint32_t* from) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  }
}

// Moves a warpgroup from the registers it was launched with to the number its role needs.
template <int kLaunched, int kNeeded>
__device__ __forceinline__ void set_registers() {
  static_assert(kNeeded % 8 == 0 && kNeeded >= 24 && kNeeded <= 256, "what setmaxnreg takes");
  if constexpr (kNeeded > kLaunched) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kNeeded));
  if constexpr (kNeeded < kLaunched) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kNeeded));
}

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ __forceinline__ uint32_t cluster_address(const void* local, int block) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(block));
  return address;
}

// Stores into the shared memory of a block of the cluster, and counts the bytes on that block's barrier.
__device__ __forceinline__ void send(int block, float2* to, float2 value, Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                   cluster_address(to, block)),
               "f"(value.x), "f"(value.y), "r"(cluster_address(&barrier, block))
               : "memory");
}

}  // namespace mamba3::ptx
