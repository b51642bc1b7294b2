// A half-open range of indices.
#pragma once

#include "simd.h"

namespace fe {

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  bool contains(Index index) const { return begin <= index && index < end; }

  // Splits [0, total) into `part_count` ranges whose sizes differ by at most 1, and returns the one at `part_index`.
  static Range get_partition(Index total, Index part_index, Index part_count) {
    return {total * part_index / part_count, total * (part_index + 1) / part_count};
  }
};

}  // namespace fe
