#if defined(CUDA_KERNEL)
#include "bindings/cross_entropy.h"

#include "bindings/card.h"
#include "bindings/tensors.h"
#include "cross_entropy/cross_entropy.h"

namespace mamba3::bindings {

void cross_entropy_rows(Tensor logits, Tensor labels, OptionalTensor scales, Tensor losses, int64_t ignore_index) {
  STD_TORCH_CHECK(has_aligned_rows(logits, cross_entropy::kAlignment), "mamba3: the logits' rows are not aligned");
  const OnCard card(logits);
  const cross_entropy::Params params{.rows = logits.size(0),
                                     .vocabulary = static_cast<int>(logits.size(1)),
                                     .logits = view_of<2>(logits),
                                     .labels = view_of<1>(labels),
                                     .scales = view_of<1>(scales),
                                     .losses = view_of<1>(losses),
                                     .ignore_index = ignore_index};
  check_launch("cross_entropy", cross_entropy::launch_rows(params, card.stream));
}

}  // namespace mamba3::bindings
#endif
