// The latest controls of an OnlineEstimator's systems, for a model with a control history.
#pragma once

#include "control_history.h"
#include "online_state.h"

namespace fe {

// Steps and controls are scaled. A step of length 0 is padding or a skipped transition, and a run starts after it.
template <class T> class OnlineHistory {
 public:
  OnlineHistory(const ScaledModel& model, const UpdateArguments& arguments, Index max_capacity)
      : model_(model), arguments_(arguments), capacity_(arguments.history_capacity), max_capacity_(max_capacity) {}

  // Returns whether the history still reaches back far enough once a step of length `dt` replaces its oldest step.
  bool has_capacity(Index system, T dt) const {
    if (capacity_ >= max_capacity_) return true;
    const T* past_dt = get_past_dt(system);
    double duration = dt;
    for (Index row = capacity_ - 1; row > 0; --row) {
      if (past_dt[row] == 0) return true;
      duration += past_dt[row];
    }
    return past_dt[0] == 0 || duration >= model_.control_history * model_.sample_interval;
  }

  // `controls` starts with the control of a step of length `dt`. Writes its delayed copies after it. Not thread-safe.
  void append_delayed_controls(Index system, T dt, T* controls) {
    const Index m = model_.control_dim;
    const T* past_dt = get_past_dt(system);
    // As at the start of a run, the control after a skipped transition counts as held before it.
    const Index first_row = past_dt[capacity_ - 1] > 0 ? 0 : capacity_;
    times_.assign(1, 0);
    for (Index row = first_row; row <= capacity_; ++row) {
      times_.push_back(times_.back() + (row < capacity_ ? past_dt[row] : dt));
    }
    controls_.assign(get_past_controls(system) + first_row * m, get_past_controls(system) + capacity_ * m);
    controls_.insert(controls_.end(), controls, controls + m);
    const HeldControls<T> held{times_.data(), controls_.data(), capacity_ - first_row + 1, m};
    held.append_history(held.row_count - 1, model_.control_history, model_.sample_interval, controls);
  }

  // Replaces the oldest step. `dt` is 0 for a skipped transition.
  void record_step(Index system, T dt, const T* control) const {
    const Index m = model_.control_dim;
    T* past_dt = get_past_dt(system);
    T* past_controls = get_past_controls(system);
    const Index first_new_row = past_dt[capacity_ - 1] > 0 ? capacity_ - 1 : 0;
    std::copy(past_dt + 1, past_dt + capacity_, past_dt);
    std::copy(past_controls + m, past_controls + capacity_ * m, past_controls);
    past_dt[capacity_ - 1] = dt;
    for (Index row = first_new_row; row < capacity_; ++row) {
      for (Index i = 0; i < m; ++i) past_controls[row * m + i] = dt > 0 ? control[i] : 0;
    }
  }

 private:
  T* get_past_dt(Index system) const { return get_system_row<T>(arguments_.past_dt, system, capacity_); }
  T* get_past_controls(Index system) const {
    return get_system_row<T>(arguments_.past_controls, system, capacity_ * model_.control_dim);
  }

  const ScaledModel& model_;
  const UpdateArguments& arguments_;
  const Index capacity_, max_capacity_;
  // The workspace of append_delayed_controls.
  std::vector<double> times_;
  std::vector<T> controls_;
};

}  // namespace fe
