// 16-bit rows for kernels that move them 16 bytes at a time: each of a row's equal parts is padded to whole vectors.
#pragma once

#include "bindings/card.h"
#include "bindings/tensors.h"

namespace mamba3::bindings {

// These have the sizes of `rows`. Their last axis stays dense, so it shows the padding between two parts in place of
// the row's end, and only a kernel can make sense of such a row.
Tensor padded_like(const Tensor& rows, int parts = 1);
Tensor padded_copy(const Tensor& rows, const OnCard& card, int parts = 1);

void copy_from_padded(const Tensor& rows, const Tensor& padded, const OnCard& card);

}  // namespace mamba3::bindings
