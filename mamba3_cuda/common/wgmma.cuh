// The warpgroup matrix product D (64 x n, float) += A (64 x 16) B (16 x n), for n of 64 and 128.
//
// Lane (g, c) = (lane / 4, lane % 4) of warp w holds D[16 w + g + 8 h][8 j + 2 c + e] in d[4 j + 2 h + e]. Packed in
// pairs, eight consecutive registers of D are the four registers of an A operand.
#pragma once

#include "common/numeric.cuh"
#include "common/ptx_sm90.cuh"

namespace mamba3::wgmma {

// Which axis of an operand in shared memory is dense: the summed one, or the one that survives in the result.
enum class Dense { kInner, kOuter };

template <Dense kDense>
struct Operand {
  uint32_t low, high;  // the halves of a matrix descriptor

  __device__ __forceinline__ uint64_t descriptor() const { return static_cast<uint64_t>(high) << 32 | low; }
};

// `offset` is apart from `base` so that the steps of a product differ by a constant.
template <Dense kDense>
__device__ __forceinline__ Operand<kDense> describe(uint32_t base, int offset, int leading_bytes, int stride_bytes,
                                                    bool swizzled) {
  constexpr uint32_t kAddressBits = 0x3ffff;  // above them is the block's rank in its cluster
  return {((base & kAddressBits) >> 4) + (offset >> 4) + (leading_bytes >> 4 << 16),
          static_cast<uint32_t>(stride_bytes >> 4 | swizzled << 30)};
}

__device__ __forceinline__ void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving work on these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// clang-format off
#define MAMBA3_D8(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define MAMBA3_D32(C, i) MAMBA3_D8(C, i), MAMBA3_D8(C, i + 8), MAMBA3_D8(C, i + 16), MAMBA3_D8(C, i + 24)
#define MAMBA3_FIRST32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                       "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MAMBA3_NEXT32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MAMBA3_WGMMA_OF_SIZE(C, ADD, TYPE, OPERANDS64, FLAGS64, OPERANDS128, FLAGS128, ...)                    \
  if constexpr (kCount == 32) {                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE " {" MAMBA3_FIRST32 "}, "                  \
                 OPERANDS64 ", " ADD ", 1, 1, " FLAGS64 ";" : MAMBA3_D32(C, 0) : __VA_ARGS__);                 \
  } else {                                                                                                     \
    static_assert(kCount == 64);                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPE " {" MAMBA3_FIRST32 ", " MAMBA3_NEXT32 "}, " \
                 OPERANDS128 ", " ADD ", 1, 1, " FLAGS128 ";" : MAMBA3_D32(C, 0), MAMBA3_D32(C, 32) : __VA_ARGS__); \
  }
#define MAMBA3_WGMMA_OF_TYPE(C, ADD, ...)                                                                      \
  if constexpr (std::is_same_v<T, bf16>) {                                                                     \
    MAMBA3_WGMMA_OF_SIZE(C, ADD, "bf16.bf16", __VA_ARGS__)                                                     \
  } else {                                                                                                     \
    MAMBA3_WGMMA_OF_SIZE(C, ADD, "f16.f16", __VA_ARGS__)                                                       \
  }
// A product that overwrites D must not name it as an input: undefined inputs make ptxas serialise all the products.
#define MAMBA3_WGMMA(...)                                                                                      \
  if (accumulate) {                                                                                            \
    MAMBA3_WGMMA_OF_TYPE("+f", "1", __VA_ARGS__)                                                               \
  } else {                                                                                                     \
    MAMBA3_WGMMA_OF_TYPE("=f", "0", __VA_ARGS__)                                                               \
  }

// A from registers.
template <class T, int kCount, Dense kB>
__device__ __forceinline__ void multiply(float (&d)[kCount], const uint32_t* a, Operand<kB> b, bool accumulate) {
  MAMBA3_WGMMA("{%32, %33, %34, %35}, %36", "%37", "{%64, %65, %66, %67}, %68", "%69",
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "n"(static_cast<int>(kB)))
}

// A from shared memory.
template <class T, int kCount, Dense kA, Dense kB>
__device__ __forceinline__ void multiply(float (&d)[kCount], Operand<kA> a, Operand<kB> b, bool accumulate) {
  MAMBA3_WGMMA("%32, %33", "%34, %35", "%64, %65", "%66, %67",
               "l"(a.descriptor()), "l"(b.descriptor()), "n"(static_cast<int>(kA)), "n"(static_cast<int>(kB)))
}
// clang-format on

#undef MAMBA3_WGMMA_OF_TYPE
#undef MAMBA3_WGMMA_OF_SIZE
#undef MAMBA3_WGMMA
#undef MAMBA3_NEXT32
#undef MAMBA3_FIRST32
#undef MAMBA3_D32
#undef MAMBA3_D8

}  // namespace mamba3::wgmma
