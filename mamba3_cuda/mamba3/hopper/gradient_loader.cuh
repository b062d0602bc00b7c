// The loads of the gradient kernel. The second panel's warps start them: without angles, they have time to spare.
#pragma once

#include "mamba3/hopper/gradient_layout.cuh"

namespace mamba3::hopper::gradient {

template <int R>
class Loader {
 public:
  // The barriers count one arrival for each copy.
  static constexpr int kStateCopies = 2, kOtherCopies = kParts + 1 - kStateCopies;

  __device__ __forceinline__ Loader(const GradientParams& p, Memory<R>& shared, int tiles, int heads)
      : p_(p), shared_(shared), tiles_(tiles), heads_(heads) {}

  // Loads the turns in order, each once the panels have begun the one that is two before it. By then they have ended
  // the turn before that, and the token role has read what only it needs.
  __device__ __forceinline__ void load(uint32_t turn, uint32_t warp) {
    if (task_.tile == tiles_) return;
    const Work& work = shared_.works[task_.tile];
    shared_.states_read.template wait_before<2>(turn);
    if (ptx::elect()) {
      ptx::Barrier& loaded = warp == kState / 2 ? shared_.states_loaded[turn] : shared_.loaded[turn];
      const auto copy = [&](uint32_t part) {
        const auto to = shared_.destinations[part];
        const uint32_t entry = to.entries == kStages ? turn % kStages : turn & (to.entries - 1);
        loaded.arrive_expecting(to.bytes);
        ptx::load_bytes(to.first + entry * to.entry_bytes, work.parts[part][task_.step], to.bytes, loaded);
      };
      copy(2 * warp);
      if (2 * warp + 1 < kParts) {
        copy(2 * warp + 1);
      } else {
        loaded.arrive_expecting(sizeof(Tile<Memory<R>::kTokens>));
        ptx::load_box(shared_.values[turn % kStages].raw_address(), p_.v_map, loaded, kChannels * work.slice,
                      work.token, 0, work.first_head + task_.step, work.row);
      }
    }
    __syncwarp();
    task_ = task_.next(heads_);
  }

 private:
  static constexpr int kStages = Memory<R>::kStages;
  static_assert(kParts + 1 == 2 * kGroupWarps && kState % 2 == 0, "two copies for each warp, and the states in one");

  const GradientParams& p_;
  Memory<R>& shared_;
  const int tiles_, heads_;
  Task task_{};
};

}  // namespace mamba3::hopper::gradient
