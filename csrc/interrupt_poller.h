// Lets a signal such as Ctrl-C stop a long-running kernel.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace fe {

// Any thread may poll. Only the thread that constructed the poller can check Python's signals, and it does so at most
// once per CHECK_INTERVAL.
class InterruptPoller {
 public:
  // check_signals() returns true if a signal handler raised an exception.
  explicit InterruptPoller(bool (*check_signals)()) : check_signals_(check_signals) {}

  bool is_interrupted() const { return is_interrupted_.load(std::memory_order_relaxed); }

  // Checks for signals if a check is due, and returns is_interrupted().
  bool poll() {
    const bool is_owner_thread = std::this_thread::get_id() == owner_thread_;
    if (is_owner_thread && !is_interrupted() && Clock::now() > next_check_time_) {
      is_interrupted_ = check_signals_();
      next_check_time_ = Clock::now() + CHECK_INTERVAL;
    }
    return is_interrupted();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds CHECK_INTERVAL{100};
  bool (*check_signals_)();
  std::thread::id owner_thread_ = std::this_thread::get_id();
  Clock::time_point next_check_time_ = Clock::now() + CHECK_INTERVAL;
  std::atomic<bool> is_interrupted_{false};
};

}  // namespace fe
