// Hands out the tiles of a schedule to its groups.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "schedule.h"

namespace fe {

// Each group takes its own range of tiles in order. With `allows_stealing`, it then takes the tiles that other groups
// have not started, so that a slow or late thread delays the call by one tile at most. That is reproducible only if no
// sum runs over a group's tiles.
class TileQueue {
 public:
  TileQueue(const Schedule& schedule, bool allows_stealing)
      : tiles_per_group_(schedule.tile_count / schedule.group_count),
        allows_stealing_(allows_stealing),
        claimed_counts_(schedule.group_count) {}

  // Returns the index of the next tile for the group whose own range is `own_tiles`, or nothing if none is left.
  std::optional<Index> claim_tile(Range own_tiles) {
    const Index group_count = claimed_counts_.size();
    for (Index offset = 0; offset < (allows_stealing_ ? group_count : 1); ++offset) {
      const Index group_index = (own_tiles.begin / tiles_per_group_ + offset) % group_count;
      std::atomic<Index>& claimed_count = claimed_counts_[group_index].value;
      if (claimed_count.load(std::memory_order_relaxed) >= tiles_per_group_) continue;
      const Index index_in_group = claimed_count.fetch_add(1, std::memory_order_relaxed);
      if (index_in_group < tiles_per_group_) return group_index * tiles_per_group_ + index_in_group;
    }
    return std::nullopt;
  }

 private:
  struct Counter {
    std::atomic<Index> value{0};
    char padding[CACHE_LINE_BYTES];  // and not alignas, because an aligned allocation is slow
  };

  Index tiles_per_group_;
  bool allows_stealing_;
  std::vector<Counter> claimed_counts_;
};

}  // namespace fe
