// Adaptive integration of the mixed field, with a separate step size for each sample.
#pragma once

#include "probe.h"

namespace fe {

// The step size controller of one sample. An interval is one entry of Problem::dt.
struct StepSizeController {
  double interval_length = 0;  // signed
  double interval_start = 0;
  double completed_fraction = 0;                                        // of the interval
  double step_fraction = 0;                                             // of the interval, for the current attempt
  double proposed_step_size = std::numeric_limits<double>::infinity();  // absolute; persists across intervals
  Index attempt_count = 0;                                              // in the current interval
  bool has_failed = false;

  bool is_active() const { return !has_failed && completed_fraction < 1; }

  void select_step_fraction() {
    const double remaining_fraction = 1 - completed_fraction;
    const double proposed_fraction = proposed_step_size / std::abs(interval_length);
    if (!is_active()) {
      step_fraction = 0;
    } else if (proposed_fraction >= remaining_fraction) {
      step_fraction = remaining_fraction;
    } else {
      // Cap a non-final step at half the remaining interval to avoid a tiny final dt.
      step_fraction = std::min(proposed_fraction, remaining_fraction / 2);
    }
  }

  // Returns true if the step is accepted (error <= 1). `error` is relative to the tolerance.
  bool update_step_size(double error, const StepControl& control) {
    const bool is_accepted = error <= 1;
    const double factor = std::isnan(error) ? 0 : control.safety * std::pow(error, control.exponent);
    const double step_size = step_fraction * std::abs(interval_length);
    const double next_step_size = step_size * std::clamp(factor, control.min_factor, control.max_factor);
    // A step that was truncated at the end of the interval underestimates the next one, so keep a larger proposal.
    const bool is_growth_clamped = is_accepted && factor >= control.max_factor;
    proposed_step_size = is_growth_clamped ? std::max(proposed_step_size, next_step_size) : next_step_size;
    if (is_accepted) {
      const bool is_final_step = step_fraction == 1 - completed_fraction;
      completed_fraction = is_final_step ? 1 : completed_fraction + step_fraction;
    }
    ++attempt_count;
    has_failed = completed_fraction < 1 && (attempt_count >= control.max_steps || is_step_too_small(control));
    return is_accepted;
  }

  // Also returns true if the proposal is NaN.
  bool is_step_too_small(const StepControl& control) const {
    return !(proposed_step_size > control.min_fraction * std::abs(interval_length));
  }
};

// Integrates a tile over its intervals. If `is_differentiated`, it takes steps that are accurate for derivatives too,
// and records them.
template <class Layout> class AdaptiveSolver {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;

 public:
  AdaptiveSolver(WorkerGroup<Layout>& group, Index max_width, bool is_differentiated)
      : group_(group),
        tile_(group.tile),
        problem_(group.tile.problem),
        increment_(problem_.state_dim * max_width),
        error_estimate_(problem_.state_dim * max_width) {
    if (is_differentiated) probe_.emplace(group, max_width);
  }

  // Advances the tile's state to the end of `interval`. Call it for each interval in order, starting from 0.
  void integrate_interval(Index interval, InterruptPoller& interrupt) {
    if (interval == 0) controllers_.assign(tile_.get_lane_count(), StepSizeController{});
    tile_.load_step(interval);
    for (Index lane = 0; lane < tile_.get_lane_count(); ++lane) {
      StepSizeController& controller = controllers_[lane];
      controller.interval_length = tile_.get_element(tile_.dt, 0, lane);
      controller.interval_start = problem_.get_time_dim() ? tile_.get_element(tile_.start_time, 0, lane) : 0;
      controller.attempt_count = 0;
      controller.completed_fraction = 0;
    }
    // Without controls or a time input, the field is the same in every interval, so the last stage of the previous
    // interval is the first stage of this one.
    bool has_first_stage = interval > 0 && problem_.get_input_dim() == problem_.state_dim;
    if (probe_) probe_->reset();
    while (select_step_sizes() && !interrupt.poll()) {
      const Range stages{has_first_stage ? 1 : 0, problem_.tableau.get_stage_count() + 1};
      has_first_stage = true;
      if (probe_) {
        probe_->compute_field_step(increment_);
      } else {
        group_.compute_field_step(/*activations=*/{}, stages, increment_);
      }
      group_.runge_kutta.combine_stages(tile_, problem_.tableau.error, error_estimate_);
      const size_t history_size = step_history_.size();
      push_history(tile_.x, problem_.state_dim);
      bool has_changed = false;
      for (Index lane = 0; lane < tile_.get_lane_count(); ++lane) {
        if (controllers_[lane].is_active()) has_changed |= accept_or_reject_step(lane);
      }
      if (probe_ && has_changed) {
        push_history(tile_.start_time, problem_.get_time_dim());
        push_history(tile_.dt, 1);
        step_intervals_.push_back(interval);
      } else {
        step_history_.resize(history_size);
      }
    }
  }

  // Pops the last recorded step of `interval` into the tile's x, start_time and dt. Returns false if none remains.
  bool restore_previous_step(Index interval) {
    if (step_intervals_.empty() || step_intervals_.back() != interval) return false;
    step_intervals_.pop_back();
    pop_history(tile_.dt, 1);
    pop_history(tile_.start_time, problem_.get_time_dim());
    pop_history(tile_.x, problem_.state_dim);
    return true;
  }

  // Loads each recorded step into the tile, oldest first, and calls function(). Then clears the record, and restores
  // the tile's state.
  template <class Function> void replay_steps(Function function) {
    push_history(tile_.x, problem_.state_dim);
    const T* values = step_history_.data();
    auto read_rows = [&](Cell* rows, Index row_count) {
      std::copy_n(values, row_count * tile_.get_lane_count(), reinterpret_cast<T*>(rows));
      values += row_count * tile_.get_lane_count();
    };
    for (size_t step = 0; step < step_intervals_.size(); ++step) {
      read_rows(tile_.x, problem_.state_dim);
      read_rows(tile_.start_time, problem_.get_time_dim());
      read_rows(tile_.dt, 1);
      function();
    }
    read_rows(tile_.x, problem_.state_dim);
    step_history_.clear();
    step_intervals_.clear();
  }

 private:
  void push_history(const Cell* rows, Index row_count) {
    if (!probe_) return;
    const T* values = reinterpret_cast<const T*>(rows);
    step_history_.insert(step_history_.end(), values, values + row_count * tile_.get_lane_count());
  }

  void pop_history(Cell* rows, Index row_count) {
    const Index value_count = row_count * tile_.get_lane_count();
    std::copy(step_history_.end() - value_count, step_history_.end(), reinterpret_cast<T*>(rows));
    step_history_.resize(step_history_.size() - value_count);
  }

  // Sets the tile's dt and start_time for the next attempt. Returns true if any lane is still active.
  bool select_step_sizes() {
    bool is_any_active = false;
    for (Index lane = 0; lane < tile_.get_lane_count(); ++lane) {
      StepSizeController& controller = controllers_[lane];
      controller.select_step_fraction();
      is_any_active |= controller.is_active();
      tile_.get_element(tile_.dt, 0, lane) = T(controller.step_fraction) * T(controller.interval_length);
      if (problem_.get_time_dim()) {
        const double elapsed_time = controller.completed_fraction * controller.interval_length;
        tile_.get_element(tile_.start_time, 0, lane) = T(controller.interval_start + elapsed_time);
      }
    }
    return is_any_active;
  }

  // If the lane's step is accepted, advances its x. If it is rejected, sets its dt to 0. If the sample has failed,
  // sets both to NaN. Returns true if x has changed.
  bool accept_or_reject_step(Index lane) {
    const Index state_dim = problem_.state_dim;
    const StepControl& control = problem_.step_control;
    double sum_of_squares = 0;
    for (Index i = 0; i < state_dim; ++i) {
      const double old_x = tile_.get_element(tile_.x, i, lane);
      const double new_x = tile_.get_element(tile_.x, i, lane) + tile_.get_element(increment_, i, lane);
      const double tolerance = control.atol + control.rtol * std::max(std::abs(old_x), std::abs(new_x));
      const double error = tile_.get_element(error_estimate_, i, lane);
      const double scaled_error = error == 0 ? 0 : error / tolerance;
      sum_of_squares += std::isfinite(new_x) ? scaled_error * scaled_error : NAN;
    }
    StepSizeController& controller = controllers_[lane];
    double error_norm = std::sqrt(sum_of_squares / state_dim);
    if (probe_) error_norm = probe_->compute_error(lane, controller.step_fraction, error_norm);
    const bool is_accepted = controller.update_step_size(error_norm, control);
    if (probe_ && is_accepted) probe_->accept_step(lane);
    if (controller.has_failed) {
      tile_.get_element(tile_.dt, 0, lane) = NAN;
    } else if (!is_accepted) {
      tile_.get_element(tile_.dt, 0, lane) = 0;
    }
    const auto& runge_kutta = group_.runge_kutta;
    for (Index i = 0; i < state_dim; ++i) {
      if (controller.has_failed) {
        tile_.get_element(tile_.x, i, lane) = NAN;
      } else if (is_accepted) {
        tile_.get_element(tile_.x, i, lane) += tile_.get_element(increment_, i, lane);
        // The last stage of this step is the first stage of the next.
        Cell* last_stage = runge_kutta.get_stage_buffer(problem_.tableau.get_stage_count());
        tile_.get_element(runge_kutta.get_stage_buffer(0), i, lane) = tile_.get_element(last_stage, i, lane);
      }
    }
    return is_accepted || controller.has_failed;
  }

  WorkerGroup<Layout>& group_;
  Tile<Layout>& tile_;
  const Problem& problem_;
  std::optional<Probe<Layout>> probe_;           // present if the solve is differentiated
  Buffer<Cell> increment_, error_estimate_;      // [state_dim][width], of the current attempt
  std::vector<StepSizeController> controllers_;  // one per lane
  std::vector<T> step_history_;                  // a stack of (x, start_time, dt); dt is 0 in rejected lanes
  std::vector<Index> step_intervals_;            // the interval of each step in step_history_
};

}  // namespace fe
