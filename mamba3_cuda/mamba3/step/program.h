// A call as the step kernel reads it. The host reduces the small inputs to one table of copies into shared memory,
// which the warps share out. Were every thread to work out its own addresses, that would be most of its instructions.
#pragma once

#include "mamba3/step/geometry.h"
#include "mamba3/step/step.h"

namespace mamba3::step {

// `rows` rows of `count` pieces. Strides are in bytes.
struct alignas(16) Copy {
  const char* data;
  int64_t sequence_stride, head_stride, token_stride, row_stride, piece_stride;
  uint32_t to;
  uint16_t pitch, count, rows;
  uint16_t piece_bytes;  // a vector if the rows allow it, and otherwise an element
  uint16_t by_slot, by_group;
};

// Where an input lands. It keeps its dtype.
struct Landing {
  int offset;
  int element_bytes;  // 0: the input is absent
};

struct Program {
  explicit Program(const StepParams& params);

  Geometry geometry;
  unsigned heads, group_heads, headdim, d_state, angles, rank, tokens;
  unsigned key_pitch, channel_pitch;  // of the landed inputs, in elements
  int64_t rows;
  bool ssm_has_vectors, stores_every_token, skip_per_channel;
  Options options;
  View<1> slots, seed;
  View<2> out_slots;
  StateViews pool;
  Rows y;
  Landing landings[kInputCount] = {};
  unsigned copy_count = 0;
  unsigned token_copies_begin = 0, token_copies_end = 0;  // those that are repeated for each token
  Copy copies[kInputCount] = {};
};

}  // namespace mamba3::step
