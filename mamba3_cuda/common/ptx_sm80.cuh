// Instructions that every supported card has, one to a wrapper. Shared memory is addressed by 32-bit offsets.
#pragma once

#include <cstdint>

namespace mamba3::ptx {

constexpr int kRegistersPerSm = 65536;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The same value, which the compiler takes for a new one.
__device__ __forceinline__ uint32_t opaque(uint32_t x) {
  asm volatile("" : "+r"(x));
  return x;
}

__device__ __forceinline__ void multiply_if(bool wanted, float& x, float factor) {
  asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mul.f32 %0, %0, %2; }"
      : "+f"(x)
      : "r"(static_cast<int>(wanted)), "f"(factor));
}

// __byte_perm, which the compiler cannot turn into other instructions.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

__device__ __forceinline__ float round_to_tf32(float x) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return __uint_as_float(bits);
}

template <bool kBFloat16>
__device__ __forceinline__ uint32_t pack_towards_zero(float low, float high) {
  uint32_t pair;
  if constexpr (kBFloat16) {
    asm("cvt.rz.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// d (16 x 8) += a (16 x 8) b (8 x 8). The low 13 bits of the operands are ignored.
__device__ __forceinline__ void mma_tf32(float (&d)[4], const float (&a)[4], float2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

// From global to shared memory.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* to, const void* from) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(kBytes)
                 : "memory");
  }
}

// Writes zeros unless wanted, and then reads nothing.
template <int kBytes>
__device__ __forceinline__ void copy_async_or_zero(void* to, const void* from, bool wanted) {
  const int size = wanted ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(kBytes),
                 "r"(size)
                 : "memory");
  }
}

// Closes a group of copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For all groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// 16 bytes of global memory.
__device__ __forceinline__ void load_vector(uint32_t* to, const void* from) {
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

__device__ __forceinline__ void store_vector(void* to, const uint32_t* from) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(from[0]), "r"(from[1]), "r"(from[2]),
               "r"(from[3]));
}

// Whole, aligned vectors. Only a hint, and left out before sm_90.
__device__ __forceinline__ void prefetch_to_l2(const void* from, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Waits for the grids before this one to end, and lets the next one start. A grid that starts early may touch global
// memory only after this, and each of its blocks must get here. Before sm_90, none does.
__device__ __forceinline__ void follow_earlier_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For a grid so short that the next one should get ready beside it. That one still waits for this one to end.
__device__ __forceinline__ void let_later_grids_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Good to 11 bits: enough for a gate, not for a phase.
__device__ __forceinline__ float coarse_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fmaxf, passes a NaN on.
__device__ __forceinline__ float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// One step of a prefix sum over the warp: adds to `sum` the x of the lane that is `distance` below, if there is one.
__device__ __forceinline__ float add_lane_below(float x, int distance, float sum) {
  asm volatile("{ .reg .pred p; .reg .f32 y; shfl.sync.up.b32 y|p, %1, %2, 0, 0xffffffff; @p add.f32 %0, %0, y; }"
               : "+f"(sum)
               : "f"(x), "r"(distance));
  return sum;
}
__device__ __forceinline__ float add_lane_below(float x, int distance) { return add_lane_below(x, distance, x); }

// pointer + a * b, in one instruction
__device__ __forceinline__ const char* displace(const char* pointer, uint32_t a, uint32_t b) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(a), "r"(b));
  return pointer;
}

// Zero unless wanted, with no branch around the load.
template <class Bits>
__device__ __forceinline__ uint32_t load_global_if(bool wanted, const void* from) {
  uint32_t bits = 0;
  if constexpr (sizeof(Bits) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u32 %0, [%2]; }"
                 : "+r"(bits)
                 : "r"(static_cast<int>(wanted)), "l"(from));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u16 %0, [%2]; }"
                 : "+r"(bits)
                 : "r"(static_cast<int>(wanted)), "l"(from));
  }
  return bits;
}

// With no branch around the store.
__device__ __forceinline__ void store_global_if(bool wanted, float* to, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(static_cast<int>(wanted)),
               "l"(to), "f"(value));
}

template <class Half>
  requires(sizeof(Half) == 2)
__device__ __forceinline__ void store_global_if(bool wanted, Half* to, Half value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(static_cast<int>(wanted)),
               "l"(to), "h"(reinterpret_cast<const uint16_t&>(value)));
}

// The same for a pair of floats, and for a packed pair.
__device__ __forceinline__ float2 load_pair_if(bool wanted, const float* from) {
  float2 pair = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.v2.f32 {%0, %1}, [%3]; }"
               : "+f"(pair.x), "+f"(pair.y)
               : "r"(static_cast<int>(wanted)), "l"(from));
  return pair;
}

__device__ __forceinline__ void store_pair_if(bool wanted, float* to, float2 pair) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(static_cast<int>(wanted)),
      "l"(to), "f"(pair.x), "f"(pair.y));
}

__device__ __forceinline__ void store_pair_if(bool wanted, void* to, uint32_t pair) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(static_cast<int>(wanted)),
               "l"(to), "r"(pair));
}

__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

template <int kWords>
__device__ __forceinline__ void load_shared(uint32_t* to, uint32_t address) {
  if constexpr (kWords == 4) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    static_assert(kWords == 2);
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(address) : "memory");
  }
}

template <int kWords>
__device__ __forceinline__ void store_shared(uint32_t address, const uint32_t* from) {
  if constexpr (kWords == 4) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]),
                 "r"(from[3])
                 : "memory");
  } else {
    static_assert(kWords == 2);
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(from[0]), "r"(from[1]) : "memory");
  }
}

// Four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTranspose>
__device__ __forceinline__ void load_matrices(uint32_t* to, uint32_t address) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

// Of an 8 x 8 matrix of 16-bit elements, which a warp holds as load_matrices leaves it.
__device__ __forceinline__ uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// d (16 x 8) += a (16 x 16) b (16 x 8)
template <bool kBFloat16>
__device__ __forceinline__ void multiply_warp(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kBFloat16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

__device__ __forceinline__ void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Nobody waits for it.
__device__ __forceinline__ void add_global(float* to, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

// A whole, aligned vector. Only sm_90 and later have more than one element.
template <int kCount>
__device__ __forceinline__ void add_global(float* to, const float* x) {
  if constexpr (kCount == 4) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]),
                 "f"(x[3]));
  } else if constexpr (kCount == 2) {
    asm volatile("red.relaxed.gpu.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x[0]), "f"(x[1]));
  } else {
    static_assert(kCount == 1);
    add_global(to, x[0]);
  }
}

}  // namespace mamba3::ptx
