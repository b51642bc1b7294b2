// Cache-line-aligned heap storage.
#pragma once

#include <memory>
#include <new>

#include "simd.h"

namespace fe {

// An uninitialised array that shares no cache line with other data. Converts to null if `count` is 0.
template <class Item> class Buffer {
 public:
  explicit Buffer(Index count = 0) {
    if (count == 0) return;
    // Aligned manually, because an aligned allocation takes longer than a small kernel.
    storage_.reset(new char[count * sizeof(Item) + 2 * CACHE_LINE_BYTES]);
    const uintptr_t misalignment = uintptr_t(storage_.get()) % CACHE_LINE_BYTES;
    items_ = reinterpret_cast<Item*>(storage_.get() + CACHE_LINE_BYTES - misalignment);
  }
  operator Item*() const { return items_; }
  Item* get() const { return items_; }

 private:
  std::unique_ptr<char[]> storage_;
  Item* items_ = nullptr;
};

}  // namespace fe
