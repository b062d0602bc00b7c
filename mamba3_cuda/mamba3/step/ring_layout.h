// A head's share of a ring. The Python package has the same layout in _scan/ring.py.
//
//   | header | entry 0 | entry 1 | ... | phase 0 | phase 1 | ... |       an entry is | K by rank | v | scalars |
//
// Token i has entry i + 1, modulo the capacity, so that the token before position 0, which is the State's own k and v,
// has one too. A step reads only the latest phase, so the phases lie apart.
#pragma once

#include "mamba3/step/geometry.h"

namespace mamba3::step {

constexpr int kMaxWindow = 16;
constexpr unsigned kLastPosition = (1u << 31) - 64;

// At position 0 it is not read, so a ring needs no clearing.
struct alignas(8) RingHeader {
  unsigned folded;  // tokens that the State has taken in
  unsigned end;     // tokens that the ring has been given
};

struct alignas(kVectorBytes) EntryScalars {
  float log_decay;
  float own_weight, previous_weight;  // the halves of the trapezoid: of this token and of the one before
  float unused;
};

constexpr unsigned kScoredEntries = 8;  // the depth of a product

// In shared memory: what a token takes from so many entries.
struct alignas(kVectorBytes) ScoredEntries {
  struct alignas(8) Weighted {
    float weight;
    unsigned entry;  // its offset in shared memory
  } values[kScoredEntries];
  float scores[kGroupRanks / 2][32][2];  // right operands, whose columns are four queries by two ranks of keys
  float decay;                           // of the State; only the newest entries have it
};

// In bytes.
struct RingLayout {
  static constexpr unsigned kLine = 64;  // what the memory moves at once

  unsigned capacity;
  unsigned key, values, scalars, entry;  // the size of one rank's key, offsets in an entry, and its size
  unsigned phase;

  // An entry is an odd number of lines, which puts two neighbours in different banks of shared memory.
  constexpr RingLayout(const Shape& s, int window, int draft)
      : capacity(window + draft),
        key(rounded_up(s.d_state * bytes_of(s.dtype), kVectorBytes)),
        values(s.rank * key),
        scalars(values + rounded_up(s.headdim * bytes_of(s.dtype), kVectorBytes)),
        entry(rounded_up(scalars + sizeof(EntryScalars) + kLine, 2 * kLine) - kLine),
        phase(rounded_up(s.angles * sizeof(float), kLine)) {}

  constexpr unsigned entries() const { return capacity * entry; }
  constexpr unsigned bytes() const { return kLine + entries() + capacity * phase; }

 private:
  static constexpr unsigned rounded_up(unsigned bytes, unsigned unit) { return ceil_div(bytes, unit) * unit; }
};

}  // namespace mamba3::step
