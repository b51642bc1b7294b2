// Parallel loops on torch's thread pool. The pool may run the chunks of a loop sequentially, so a chunk must never
// wait for one that has not started.
#pragma once

#include <atomic>
#include <exception>
#include <stdexcept>

#include "range.h"

namespace fe {

using ChunkFunction = void (*)(int64_t begin, int64_t end, void* context);
// The function of this name in torch's C interface. Python sets the pointer by calling use_thread_pool.
inline int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, ChunkFunction, void* context) = nullptr;

// Calls function(Range) on chunks that partition [0, count). Rethrows the first exception that a chunk throws.
template <class Function> void parallel_for_chunks(Index count, Function function) {
  if (count == 1) return function(Range{0, 1});
  struct Context {
    Function& function;
    std::atomic<bool> has_failed{false};
    std::exception_ptr exception{};
  } context{function};
  auto run_chunk = [](int64_t begin, int64_t end, void* context_pointer) {
    Context& context = *static_cast<Context*>(context_pointer);
    try {
      context.function(Range{begin, end});
    } catch (...) {
      if (!context.has_failed.exchange(true)) context.exception = std::current_exception();
    }
  };
  const int32_t status = torch_parallel_for(0, count, /*grain=*/1, run_chunk, &context);
  if (status != 0) throw std::runtime_error("torch_parallel_for returned a nonzero status");
  if (context.exception) std::rethrow_exception(context.exception);
}

// Calls function(i) for each i in [0, count), on at most `max_threads` threads.
template <class Function> void parallel_for_each(Index count, Index max_threads, Function function) {
  const Index part_count = std::clamp<Index>(count, 1, max_threads);
  parallel_for_chunks(part_count, [&](Range parts) {
    for (Index i = count * parts.begin / part_count; i < count * parts.end / part_count; ++i) function(i);
  });
}

}  // namespace fe
