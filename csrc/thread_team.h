// Fork-join parallelism for tasks that are too short to amortise a call to the thread pool.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "interrupt_poller.h"
#include "parallel_for.h"

namespace fe {

// Decides whether to run each task in parallel or serially. The results are identical either way.
//
// A parallel task costs two messages between cores, whose latency depends on where the threads are scheduled. So each
// period starts with a parallel trial and a serial trial, and the faster mode runs for the rest of the period. A trial
// counts its fastest window of tasks, which excludes cold caches and interrupts.
class ParallelAutotuner {
 public:
  // Call once per task.
  bool should_run_parallel() {
    const Index index_in_period = task_count_++ % TASKS_PER_PERIOD;
    if (index_in_period <= 2 * TASKS_PER_TRIAL && index_in_period % TASKS_PER_WINDOW == 0) {
      const Clock::time_point now = Clock::now();
      Clock::duration& duration = index_in_period <= TASKS_PER_TRIAL ? parallel_duration_ : serial_duration_;
      duration = std::min(duration, now - std::exchange(window_start_time_, now));
      if (index_in_period == 0) parallel_duration_ = serial_duration_ = Clock::duration::max();
    }
    // Long tasks always benefit from parallelism, so they skip the serial trial.
    if (index_in_period < TASKS_PER_TRIAL || parallel_duration_ > TASKS_PER_WINDOW * LONG_TASK_DURATION) return true;
    return index_in_period >= 2 * TASKS_PER_TRIAL && parallel_duration_ < serial_duration_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Index TASKS_PER_WINDOW = 4;  // one step of RK4, whose stages differ in cost
  static constexpr Index TASKS_PER_TRIAL = 4 * TASKS_PER_WINDOW;
  static constexpr Index TASKS_PER_PERIOD = 1024;
  static constexpr std::chrono::microseconds LONG_TASK_DURATION{10};
  Index task_count_ = 0;
  Clock::time_point window_start_time_;
  Clock::duration parallel_duration_{}, serial_duration_{};  // of the fastest window in each trial
};

// Threads that run a sequence of short tasks, each split into `part_count` parts, within one call to the thread pool.
// The first thread to start is the leader, and publishes the tasks. The followers spin until a task is published, and
// then claim their own parts. The leader runs all unclaimed parts, so it never waits for an unstarted thread.
//
// Moving a cache line between cores can take a third as long as a task. So each thread, while it spins, also prefetches
// the data that it will read next, and that data arrives together with the flag.
class ThreadTeam {
 public:
  explicit ThreadTeam(Index part_count) : part_count_(part_count), part_states_(part_count > 1 ? part_count : 0) {}

  // A prefetch hint: where `part` writes the result that the leader reads after each task.
  void set_result_address(Index part, const void* address) {
    if (part_count_ > 1) part_states_[part].result_address = address;
  }

  // Starts the team, calls function() on the leader, and stops the followers when it returns or throws.
  template <class Function> void run_leader(InterruptPoller& interrupt, Function function) {
    std::atomic<bool> has_leader{false};
    parallel_for_chunks(part_count_, [&](Range parts) {
      if (has_leader.exchange(true)) return run_follower(parts, interrupt);
      struct ShutdownGuard {
        ThreadTeam& team;
        ~ShutdownGuard() { team.task_.id.store(SHUTDOWN, std::memory_order_release); }
      } shutdown_guard{*this};
      leader_part_ = parts.begin;
      function();
    });
  }

  // Calls function(part) once for each part, and returns when all calls have finished. `input_address` is a prefetch
  // hint: the data that the leader has just written for the parts to read.
  // Only the leader may call this, and `function` must not throw.
  template <class Function> void run_task(Function function, const void* input_address = nullptr) {
    if (part_count_ == 1) return function(0);
    // Trials would be meaningless while the followers are still waking up.
    if (has_started_follower_.load(std::memory_order_relaxed) && !autotuner_.should_run_parallel()) {
      for (Index part = 0; part < part_count_; ++part) function(part);
      return;
    }
    publish_task(function, input_address);
    for (Index i = 0; i < part_count_; ++i) {
      const Index part = (leader_part_ + i) % part_count_;
      if (!part_states_[part].has_follower.load(std::memory_order_relaxed)) try_run_part(part, last_task_id_);
    }
    for (Index part = 0; part < part_count_; ++part) wait_for_part(part);
  }

 private:
  static constexpr Index SHUTDOWN = -1;  // the task id that stops the followers
  static constexpr Index SPINS_BEFORE_TAKEOVER = 1 << 12;
  // Far longer than a system call. Otherwise one thread's yield delays it enough to make the other yield, in turns.
  static constexpr Index SPINS_BEFORE_YIELD = 1 << 16;

  // Yielding lets other threads make progress when there are more threads than cores.
  static void back_off(Index spin_count) {
    if (spin_count > SPINS_BEFORE_YIELD) std::this_thread::yield();
  }

  template <class Function> void publish_task(Function& function, const void* input_address) {
    if constexpr (sizeof(Function) > sizeof(task_.closure) || alignof(Function) > alignof(void*) ||
                  !std::is_trivially_copyable_v<Function>) {
      auto call_function = [&function](Index part) { function(part); };
      publish_task(call_function, input_address);
    } else {
      new (task_.closure) Function(function);
      task_.callback = [](void* closure, Index part) { (*static_cast<Function*>(closure))(part); };
      task_.input_address.store(input_address, std::memory_order_relaxed);
      task_.id.store(++last_task_id_, std::memory_order_release);
    }
  }

  void wait_for_part(Index part) {
    PartState& state = part_states_[part];
    for (Index spin_count = 1; state.completed_task_id.load(std::memory_order_acquire) != last_task_id_; ++spin_count) {
      __builtin_prefetch(state.result_address);
      // The follower may have been descheduled before it claimed the part.
      if (spin_count == SPINS_BEFORE_TAKEOVER && try_run_part(part, last_task_id_)) {
        state.has_follower.store(false, std::memory_order_relaxed);
      }
      back_off(spin_count);
    }
  }

  // Runs `part` of the task, or returns false if another thread has claimed it.
  bool try_run_part(Index part, Index task_id) {
    PartState& state = part_states_[part];
    Index previous_task_id = task_id - 1;
    if (state.claimed_task_id.load(std::memory_order_relaxed) != previous_task_id) return false;
    if (!state.claimed_task_id.compare_exchange_strong(previous_task_id, task_id)) return false;
    task_.callback(task_.closure, part);
    state.completed_task_id.store(task_id, std::memory_order_release);
    return true;
  }

  void run_follower(Range parts, InterruptPoller& interrupt) {
    has_started_follower_.store(true, std::memory_order_relaxed);
    Index previous_task_id = 0;
    const void* input_address = nullptr;  // of the last task that this thread ran
    while (true) {
      Index task_id;
      Index spin_count = 0;
      while ((task_id = task_.id.load(std::memory_order_acquire)) == previous_task_id) {
        __builtin_prefetch(input_address);
        __builtin_prefetch(reinterpret_cast<const char*>(&task_) + CACHE_LINE_BYTES);
        back_off(++spin_count);
      }
      if (task_id == SHUTDOWN) return;
      input_address = task_.input_address.load(std::memory_order_relaxed);
      for (Index part = parts.begin; part < parts.end; ++part) {
        std::atomic<bool>& has_follower = part_states_[part].has_follower;
        if (!has_follower.load(std::memory_order_relaxed)) has_follower.store(true, std::memory_order_relaxed);
        try_run_part(part, task_id);
      }
      previous_task_id = task_id;
      interrupt.poll();  // the thread that can check signals may be a follower
    }
  }

  // Fields that different threads write, or write at different times, are in separate cache lines.
  struct PartState {
    alignas(CACHE_LINE_BYTES) std::atomic<bool> has_follower{false};
    const void* result_address = nullptr;
    // The ids of the last tasks for which the part was claimed and completed.
    alignas(CACHE_LINE_BYTES) std::atomic<Index> claimed_task_id{0};
    alignas(CACHE_LINE_BYTES) std::atomic<Index> completed_task_id{0};
  };

  // The current task, in two cache lines. Storing `id` publishes the other fields. Ids start at 1.
  struct alignas(CACHE_LINE_BYTES) TaskDescriptor {
    std::atomic<Index> id{0};
    std::atomic<const void*> input_address{nullptr};
    void (*callback)(void* closure, Index part) = nullptr;
    alignas(void*) char closure[2 * CACHE_LINE_BYTES - 3 * sizeof(void*)];
  };

  Index part_count_;
  std::vector<PartState> part_states_;
  std::atomic<bool> has_started_follower_{false};
  TaskDescriptor task_;
  ParallelAutotuner autotuner_;
  Index leader_part_ = 0;  // the part that the leader tries first
  Index last_task_id_ = 0;
};

}  // namespace fe
