// An OnlineEstimator's arrays and the arguments of one update, and their view as the structs of posterior.c.
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "scaled_model.h"

namespace fe {

template <class Real> struct PosteriorMath {
#include "../fe_fast/export/c/posterior.c"
};

// The fields of EstimatorConstants in fe_fast/models/fused_update.py.
struct EstimatorConstants {
  Index window_count, max_history_steps;
  double gap_threshold, max_scaled_input, window_duration, max_window_fraction, min_error_duration, points_per_window;
  double outlier_threshold, min_noise_ratio, min_variance, min_error_variance;
};

// The addresses of an estimator's contiguous arrays. All but the first have one row per system.
struct EstimatorArrays {
  using Addresses = std::array<uintptr_t, 11>;  // in the order of the fields

  uintptr_t original_weight, start;
  // The fields of _State in fe_fast/models/online.py, which are updated in place.
  uintptr_t normal_equations, residual_sums, offsets, precision_root, last_state, errors, tangents, ages,
      filter_variance;
};

struct UpdateArguments : EstimatorArrays {
  Index system_count;
  double forgetting;
  InputArray x, x_next, dt, control, coefficients;
  Index history_capacity;
  uintptr_t past_dt, past_controls;  // [history_capacity] and [history_capacity][control_dim], scaled, oldest first
  uintptr_t new_coefficients;
};

template <class Item> Item* get_system_row(uintptr_t address, Index system, Index row_size) {
  return to_pointer<Item>(address) + system * row_size;
}

template <class T> typename PosteriorMath<T>::Objective make_objective(const ScaledModel& model,
                                                                       const EstimatorConstants& constants,
                                                                       double forgetting) {
  return {
      .state_dim = int(model.state_dim),
      .window_count = int(constants.window_count),
      .coefficient_count = int(model.get_coefficient_count()),
      .row_length = int(model.get_coefficient_row_length()),
      .gains = to_pointer<T>(model.gain),
      .process_variances = to_pointer<T>(model.process_variance),
      .measurement_variances = to_pointer<T>(model.measurement_variance),
      .prior_root = to_pointer<T>(model.prior_root),
      .forgetting = forgetting,
      .window_duration = constants.window_duration,
      .max_window_fraction = constants.max_window_fraction,
      .min_error_duration = constants.min_error_duration,
      .points_per_window = constants.points_per_window,
      .step_tolerance = model.step_tolerance,
      .outlier_threshold = constants.outlier_threshold,
      .min_noise_ratio = constants.min_noise_ratio,
      .min_variance = constants.min_variance,
      .min_error_variance = constants.min_error_variance,
  };
}

template <class T>
typename PosteriorMath<T>::Posterior get_posterior(const typename PosteriorMath<T>::Objective& objective,
                                                   const EstimatorArrays& arrays, Index system) {
  const Index d = objective.state_dim, n = objective.coefficient_count;
  const Index error_count = (objective.window_count + 1) * d;
  return {
      .normal_equations = get_system_row<double>(arrays.normal_equations, system, n * (n + 1)),
      .residual_sums = get_system_row<double>(arrays.residual_sums, system, 2),
      .offsets = get_system_row<double>(arrays.offsets, system, n),
      .precision_root = get_system_row<double>(arrays.precision_root, system, n * n),
      .errors = get_system_row<T>(arrays.errors, system, error_count),
      .tangents = get_system_row<T>(arrays.tangents, system, error_count * n),
      .ages = get_system_row<T>(arrays.ages, system, objective.window_count),
      .filter_variance = get_system_row<T>(arrays.filter_variance, system, d),
  };
}

}  // namespace fe
