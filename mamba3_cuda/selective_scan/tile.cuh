// A tile of a (batch, dim, L) tensor in shared memory. It keeps the tensor's own orientation, so that both layouts
// move between global and shared memory in whole sectors, and only a thread's view of it differs.
#pragma once

#include "selective_scan/arithmetic.cuh"
#include "selective_scan/runs.cuh"

namespace mamba3::selective {

struct Wide {
  char* data;                                          // null if the tensor is absent
  int64_t batch_stride, channel_stride, token_stride;  // in bytes
  bool channel_last;
  bool packed;  // rows are dense, less than 4 GB apart, and in every tile start on 16 bytes

  static Wide of(const View<3>& view, const Shape& shape) {
    return oriented(view, view.stride[1] == 1 && view.stride[2] != 1, shape);
  }
  // For a result that replaces this tensor's tile.
  Wide result(const View<3>& other, const Shape& shape) const { return oriented(other, channel_last, shape); }

 private:
  static Wide oriented(const View<3>& view, bool channel_last, const Shape& shape) {
    const int size = bytes_of(view.element), pack = 16 / size;
    const bool groups_aligned = !channel_last || shape.groups == 1 || shape.group_channels() % pack == 0;
    const bool packed = groups_aligned && holds_packs(view, channel_last ? 1 : 2, pack) &&
                        view.stride[channel_last ? 2 : 1] * size <= UINT32_MAX;
    return {static_cast<char*>(view.data), view.stride[0] * size, view.stride[1] * size,
            view.stride[2] * size,         channel_last,          packed};
  }
};

// What a kernel's tensors have in common. Unless they are mixed, all are packed.
enum class Order { kMixed, kTokenLast, kChannelLast };

inline Order common_order(std::initializer_list<Wide> wides) {
  const bool channel_last = wides.begin()->channel_last;
  for (const Wide& wide : wides) {
    if (wide.data && !(wide.packed && wide.channel_last == channel_last)) return Order::kMixed;
  }
  return channel_last ? Order::kChannelLast : Order::kTokenLast;
}

template <Order kOrder>
using In = std::integral_constant<Order, kOrder>;

// Calls `move` with the order as a type. Only moves of whole tiles may rely on it. They need no branches, little
// arithmetic, and overlap.
template <class Move>
__device__ __forceinline__ void with_order(Order order, bool whole, Move move) {
  if (whole && order == Order::kTokenLast) return move(In<Order::kTokenLast>{});
  if (whole && order == Order::kChannelLast) return move(In<Order::kChannelLast>{});
  move(In<Order::kMixed>{});
}

// Calls `move(i)` from `first` to `end`. Mixed moves are long, so they share their code.
template <Order kOrder, class Move>
__device__ __forceinline__ void for_roles(In<kOrder>, int first, int end, Move move) {
#pragma unroll(kOrder == Order::kMixed ? 1 : 4)
  for (int role = first; role < end; ++role) move(role);
}

// Where a tile lies in a tensor.
struct Window {
  unsigned batch, channel, token;
  int channels, tokens;

  __device__ __forceinline__ Window(const Counts& counts, const Strip& strip, int tile)
      : batch(strip.batch),
        channel(strip.first_channel),
        token(tile * kTile),
        channels(strip.channels),
        tokens(counts.tokens(tile)) {}

  __device__ __forceinline__ bool is_whole() const { return channels == kStrip && tokens == kTile; }
};

template <class T>
class Tile {
 public:
  // Fills with zeros beyond the window. It is done after wait_for_copies and a barrier.
  template <Order kOrder>
  __device__ __forceinline__ void load(In<kOrder> order, const Wide& wide, const Window& window) {
    sweep(order, wide, window, [&]<int kWidth, class Each>(Width<kWidth>, Each each) {
      if constexpr (kWidth * sizeof(T) >= 4) {
        each([&](int, T* near, const T* far, bool live) {
          ptx::copy_async_or_zero<kWidth * sizeof(T)>(near, far, live);
        });
      } else {
        uint32_t bits[kRun];
        each([&](int i, T*, const T* far, bool live) { bits[i] = ptx::load_global_if<uint16_t>(live, far); });
        each([&](int i, T* near, const T*, bool) { *reinterpret_cast<uint16_t*>(near) = bits[i]; });
      }
    });
  }

  template <Order kOrder>
  __device__ __forceinline__ void store(In<kOrder> order, const Wide& wide, const Window& window) {
    sweep(order, wide, window, [&]<int kWidth, class Each>(Width<kWidth>, Each each) {
      using Piece = std::conditional_t<kWidth == 1, T, uint4>;
      Piece pieces[kRun / kWidth];
      each([&](int i, const T* near, T*, bool) { pieces[i] = *reinterpret_cast<const Piece*>(near); });
      each([&](int i, const T*, T* far, bool live) {
        if (!live) return;
        if constexpr (kWidth == 1) {
          *far = pieces[i];
        } else {
          const uint32_t words[] = {pieces[i].x, pieces[i].y, pieces[i].z, pieces[i].w};
          ptx::store_vector(far, words);
        }
      });
    });
  }

  // To L2, a run of elements for each thread.
  template <Order kOrder>
  static __device__ __forceinline__ void prefetch(In<kOrder>, const Wide& wide, const Window& window) {
    const bool channel_last = kOrder == Order::kMixed ? wide.channel_last : kOrder == Order::kChannelLast;
    const unsigned thread = ptx::opaque(threadIdx.x);
    const int channel = channel_last ? thread % 2 * kRun : thread / kRuns;
    const int token = channel_last ? thread / 2 : thread % kRuns * kRun;
    if (wide.data && (kOrder != Order::kMixed || channel < window.channels)) {
      ptx::prefetch(address<kOrder != Order::kMixed>(channel_last, wide, window, channel, token));
    }
  }

  // This thread's run.
  __device__ __forceinline__ void read(Run& run, const Wide& wide) const {
    if (wide.channel_last) {
      const T* first = elements_ + place<true>(own_run() * kRun, own_channel());
      for_tokens([&](int t) { run[t] = static_cast<float>(first[t * kStrip]); });
    } else {
      const T* first = elements_ + place<false>(own_channel(), own_run() * kRun);
#pragma unroll
      for (int t = 0; t < kRun; t += kPack) {
        const auto pack = Pack<T, kPack>::load(first + t);
#pragma unroll
        for (int i = 0; i < kPack; ++i) run[t + i] = pack[i];
      }
    }
  }

  __device__ __forceinline__ void write(const Run& run, const Wide& wide) {
    if (wide.channel_last) {
      T* first = elements_ + place<true>(own_run() * kRun, own_channel());
      for_tokens([&](int t) { first[t * kStrip] = static_cast<T>(run[t]); });
    } else {
      T* first = elements_ + place<false>(own_channel(), own_run() * kRun);
#pragma unroll
      for (int t = 0; t < kRun; t += kPack) Pack<T, kPack>::of(run + t).store(first + t);
    }
  }

 private:
  static constexpr int kPack = 16 / sizeof(T);

  // The padding spreads a warp's runs over the banks.
  template <bool kChannelLast>
  static constexpr int place(int row, int column) {
    return kChannelLast ? row * kStrip + row / kRun * kWarpChannels + column : row * (kTile + kPack) + column;
  }

  template <int kWidth>
  using Width = std::integral_constant<int, kWidth>;

  template <bool kPacked>
  static __device__ __forceinline__ const char* address(bool channel_last, const Wide& wide, const Window& window,
                                                        unsigned channel, unsigned token) {
    const char* sequence = wide.data + window.batch * wide.batch_stride;
    channel += window.channel, token += window.token;
    if constexpr (!kPacked) return sequence + channel * wide.channel_stride + token * wide.token_stride;
    const char* column = ptx::displace(sequence, channel_last ? channel : token, sizeof(T));
    return ptx::displace(column, channel_last ? token : channel,
                         channel_last ? wide.token_stride : wide.channel_stride);
  }

  // A thread moves pieces of kWidth elements, one below the other. `move` gets a function that visits them.
  template <bool kChannelLast, int kWidth, bool kWhole, class Move>
  __device__ __forceinline__ void sweep_as(const Wide& wide, const Window& window, Move move) {
    constexpr int kAcross = (kChannelLast ? kStrip : kTile) / kWidth, kDown = kThreads / kAcross;
    const unsigned thread = ptx::opaque(threadIdx.x);  // or the addresses of every form would be kept in registers
    const int row = thread / kAcross, column = thread % kAcross * kWidth;
    const int rows = kChannelLast ? window.tokens : window.channels;
    const int rows_left = column < (kChannelLast ? window.channels : window.tokens) ? rows - row : 0;
    const int64_t row_stride = kChannelLast ? wide.token_stride : wide.channel_stride;
    T* near = elements_ + place<kChannelLast>(row, column);
    const char* far =
        address<(kWidth > 1)>(kChannelLast, wide, window, kChannelLast ? column : row, kChannelLast ? row : column);
    move(Width<kWidth>{}, [&](auto visit) {
      const char* next = far;
#pragma unroll
      for (int i = 0; i < kRun / kWidth; ++i) {
        visit(i, near + place<kChannelLast>(i * kDown, 0), reinterpret_cast<T*>(const_cast<char*>(next)),
              kWhole ? wide.data != nullptr : i * kDown < rows_left);
        next = kWidth > 1 ? ptx::displace(next, kDown, row_stride) : next + kDown * row_stride;
      }
    });
  }

  template <Order kOrder, class Move>
  __device__ __forceinline__ void sweep(In<kOrder>, const Wide& wide, const Window& window, Move move) {
    if constexpr (kOrder != Order::kMixed) {
      sweep_as<kOrder == Order::kChannelLast, kPack, true>(wide, window, move);
    } else if (!wide.data && window.tokens > 0) {
      return;  // absent. An empty tensor has no data either, but its tile must be zeros
    } else if (wide.channel_last) {
      if (wide.packed && window.channels % kPack == 0) return sweep_as<true, kPack, false>(wide, window, move);
      sweep_as<true, 1, false>(wide, window, move);
    } else {
      if (wide.packed && window.tokens % kPack == 0) return sweep_as<false, kPack, false>(wide, window, move);
      sweep_as<false, 1, false>(wide, window, move);
    }
  }

  alignas(16) T elements_[kStrip * (kTile + kPack)];
};

__device__ __forceinline__ float sum_of(const Run& run) {
  const auto four = [&](int t) { return (run[t] + run[t + 1]) + (run[t + 2] + run[t + 3]); };
  return (four(0) + four(4)) + (four(8) + four(12));
}

// Turns a run of delta into dt, which is 0 past the end of the sequence. Returns its sum.
template <class T>
__device__ __forceinline__ float to_steps(Run& dt, float bias, bool with_softplus, int tokens) {
  for_tokens([&](int t) { dt[t] += bias; });
  if (with_softplus) for_tokens([&](int t) { dt[t] = polynomial_softplus<T>(dt[t]); });
  if (tokens < kTile) for_tokens([&](int t) { dt[t] = own_run() * kRun + t < tokens ? dt[t] : 0.f; });
  return sum_of(dt);
}

}  // namespace mamba3::selective
