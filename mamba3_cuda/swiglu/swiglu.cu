// A thread takes 16 bytes of y, or one element where the rows are not aligned to that.
//
//   y = value silu(gate)          dvalue = dy silu(gate)          dgate = dy value silu'(gate)
#include "swiglu/swiglu.h"

#include "common/activations.cuh"
#include "common/launch.h"
#include "common/pack.cuh"

namespace mamba3::swiglu {
namespace {

constexpr int kThreads = 256;

template <class T, int kSize, bool kBackward>
__global__ void __launch_bounds__(kThreads) swiglu_kernel(const __grid_constant__ Params params) {
  using Packed = Pack<T, kSize>;
  const int64_t in_y = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSize, row = in_y / params.width;
  ptx::follow_earlier_grids();
  if (row >= params.rows) return;
  const int64_t in_x = in_y + row * params.width;
  const T* const x = static_cast<const T*>(params.x) + in_x;
  T* const y = static_cast<T*>(params.y) + in_y;
  const Packed value = Packed::load(x), gate = Packed::load(x + params.width);

  if constexpr (kBackward) {
    const Packed dy = Packed::load(y);
    float dvalue[kSize], dgate[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      dvalue[i] = dy[i] * silu(gate[i]);
      dgate[i] = dy[i] * value[i] * silu_slope(gate[i]);
    }
    T* const dx = static_cast<T*>(params.dx) + in_x;
    Packed::of(dvalue).store(dx);
    Packed::of(dgate).store(dx + params.width);
  } else {
    float gated[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) gated[i] = value[i] * silu(gate[i]);
    Packed::of(gated).store(y);
  }
}

}  // namespace

cudaError_t launch_swiglu(const Params& params, bool starts_early, cudaStream_t stream) {
  const int bytes = bytes_of(params.element);
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const bool is_aligned = (address(params.x) | address(params.y) | address(params.dx) | params.width * bytes) % 16 == 0;
  const void* kernel = kernel_for(params.element, [&]<class T>(T) {
    constexpr int kWide = 16 / sizeof(T);
    if (params.dx) return is_aligned ? swiglu_kernel<T, kWide, true> : swiglu_kernel<T, 1, true>;
    return is_aligned ? swiglu_kernel<T, kWide, false> : swiglu_kernel<T, 1, false>;
  });
  const int64_t threads = params.rows * params.width / (is_aligned ? 16 / bytes : 1);
  const Grid grid{.blocks = ceil_div<int64_t>(threads, kThreads), .threads = kThreads, .starts_early = starts_early};
  return launch(kernel, grid, params, stream);
}

}  // namespace mamba3::swiglu
