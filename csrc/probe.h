// Error control for the derivatives of an adaptive solve. fe_fast/backends/pure_torch_probe.py explains the rule.
#pragma once

#include "worker_group.h"

namespace fe {

// Integrates v' = transpose(J) v beside the state, where J is the Jacobian of the mixed field.
template <class Layout> class Probe {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;

 public:
  Probe(WorkerGroup<Layout>& group, Index max_width)
      : group_(group),
        tile_(group.tile),
        problem_(group.tile.problem),
        runge_kutta_(problem_, max_width),
        saved_(problem_.n_nets * group.activation_layout.size),
        vector_(problem_.state_dim * max_width),
        next_vector_(problem_.state_dim * max_width),
        error_estimate_(problem_.state_dim * max_width),
        grad_input_(problem_.get_input_dim() * max_width) {
    const StepControl& control = problem_.step_control;
    tolerance_ = std::max({control.rtol, control.atol, 10.0 * std::numeric_limits<T>::epsilon()});
    for (Index row = 0; row < problem_.state_dim; ++row) initial_vector_.push_back(T(std::cos(1 + 2.4 * row)));
  }

  // Call it at the start of each interval.
  void reset() {
    for (Index row = 0; row < problem_.state_dim; ++row) {
      std::fill_n(vector_ + row * tile_.width, tile_.width, Cell{} + initial_vector_[row]);
    }
  }

  // Like WorkerGroup::compute_field_step for all stages, and takes the same step with the probe.
  void compute_field_step(Cell* increment) {
    const Index state_size = problem_.state_dim * tile_.width;
    // Each stage's backward pass follows at once, so all stages use the same memory.
    const StepActivations<T> activations{saved_, 0, group_.activation_layout.size};
    auto evaluate_field = [&](Index stage, const Cell* input, Cell* stage_derivative) {
      group_.compute_field(input, activations, stage, stage_derivative);
      runge_kutta_.compute_stage_state(tile_, stage, vector_, next_vector_);
      group_.compute_field_backward(next_vector_, activations, stage, grad_input_, /*grad_coefficients=*/nullptr,
                                    /*with_grad_weight=*/false);
      const Cell* grad_state = grad_input_ + problem_.get_time_dim() * tile_.width;
      copy_cells(grad_state, state_size, runge_kutta_.get_stage_buffer(stage));
    };
    // The last stage's state is the end of the step, which leaves that in next_vector_.
    group_.runge_kutta.forward(tile_, evaluate_field, increment, {0, Index(problem_.tableau.b.size())});
    runge_kutta_.combine_stages(tile_, problem_.tableau.error, error_estimate_);
  }

  // Returns the larger of `state_error` and the probe's error, both relative to their tolerances.
  double compute_error(Index lane, double step_fraction, double state_error) const {
    const double dt = tile_.get_element(tile_.dt, 0, lane);
    const double order = -1 / problem_.step_control.exponent;
    double error = compute_rms(error_estimate_, lane) / get_scale(lane);
    if (error > state_error * tolerance_) {
      double max_derivative = 0;
      for (size_t stage = 0; stage < problem_.tableau.b.size(); ++stage) {
        max_derivative = std::max(max_derivative, compute_rms(runge_kutta_.get_stage_buffer(stage), lane));
      }
      error = std::min(error, std::pow(std::abs(dt) * max_derivative, order));
    }
    if (std::isnan(error)) error = 0;
    if (problem_.get_time_dim() && state_error == 0 && dt != 0) error = std::max(error, std::pow(step_fraction, order));
    return std::max(state_error, error / tolerance_);  // NaN if state_error is
  }

  void accept_step(Index lane) {
    const T scale = T(get_scale(lane));
    for (Index row = 0; row < problem_.state_dim; ++row) {
      tile_.get_element(vector_, row, lane) = tile_.get_element(next_vector_, row, lane) / scale;
    }
  }

 private:
  double compute_rms(Cell* rows, Index lane) const {
    double sum_of_squares = 0;
    for (Index row = 0; row < problem_.state_dim; ++row) {
      const double value = tile_.get_element(rows, row, lane);
      sum_of_squares += value * value;
    }
    return std::sqrt(sum_of_squares / problem_.state_dim);
  }

  double get_scale(Index lane) const { return std::max(compute_rms(next_vector_, lane), 1.0); }

  WorkerGroup<Layout>& group_;
  const Tile<Layout>& tile_;
  const Problem& problem_;
  RungeKutta<Layout> runge_kutta_;
  Buffer<Vec<T>> saved_;                                // [net][activation_layout.size]
  Buffer<Cell> vector_, next_vector_, error_estimate_;  // [state_dim][width]
  Buffer<Cell> grad_input_;                             // [input_dim][width]
  std::vector<T> initial_vector_;
  double tolerance_;
};

}  // namespace fe
