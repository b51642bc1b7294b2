// Robust estimates of a system's error variance and noise, as in fe_fast/models/prediction_error.py.
#pragma once

#include "estimation_problem.h"

namespace fe {

using Doubles = std::vector<double>;

// Variances for each state dimension.
struct Noise {
  Doubles process, measurement;

  bool has_measurement_noise() const {
    return std::any_of(measurement.begin(), measurement.end(), [](double variance) { return variance != 0; });
  }
};

// Returns the mean of get_value(i) for i < count, or 0 if there is none.
template <class Function> double average_values(Index count, Function get_value) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index index = 0; index < count; ++index) sum += get_value(index);
  return sum / std::max<Index>(count, 1);
}

// For each dimension of errors[point][dimension]. Outliers count as `outlier_threshold` variances.
inline Doubles estimate_variance(const Doubles& errors, const Doubles& min_variance,
                                 const EstimationSettings& settings) {
  const Index state_dim = min_variance.size(), point_count = errors.size() / state_dim;
  Doubles variances(state_dim);
  for (Index dim = 0; dim < state_dim; ++dim) {
    auto get_square = [&](Index point) { return errors[point * state_dim + dim] * errors[point * state_dim + dim]; };
    auto get_logarithm = [&](Index point) { return std::log(get_square(point) + min_variance[dim]); };
    double variance = 3 * std::exp(average_values(point_count, get_logarithm));
    for (Index iteration = 0; iteration < settings.variance_iterations; ++iteration) {
      const double bound = settings.outlier_threshold * variance;
      variance = average_values(point_count, [&](Index point) { return std::min(get_square(point), bound); });
      variance = std::max(variance, min_variance[dim]);
    }
    variances[dim] = variance;
  }
  return variances;
}

// From each window's last errors [window][state_dim], their Jacobians by the errors of its start
// [window][state_dim][state_dim], and the windows' mean duration. Negligible measurement noise is returned as 0.
inline Noise separate_noises(const std::vector<Window>& windows, Doubles errors, const Doubles& jacobians,
                             double duration, const Doubles& min_variance, const EstimationSettings& settings) {
  const Index state_dim = min_variance.size(), window_count = windows.size();
  auto get_error = [&](Index window, Index dim) -> double& { return errors[window * state_dim + dim]; };
  auto get_jacobian = [&](Index window, Index row, Index column) {
    return jacobians[(window * state_dim + row) * state_dim + column];
  };
  std::vector<Index> pair_starts;
  for (Index index = 0; index + 1 < window_count; ++index) {
    if (windows[index].last_row == windows[index + 1].first_row) pair_starts.push_back(index);
  }

  Doubles variance = estimate_variance(errors, min_variance, settings), decay(state_dim), measurement(state_dim);
  for (Index dim = 0; dim < state_dim; ++dim) {
    const double bound = std::sqrt(settings.outlier_threshold * variance[dim]);
    for (Index index = 0; index < window_count; ++index) {
      get_error(index, dim) = std::clamp(get_error(index, dim), -bound, bound);
    }
    const double covariance = average_values(pair_starts.size(), [&](Index pair) {
      return get_error(pair_starts[pair], dim) * get_error(pair_starts[pair] + 1, dim);
    });
    variance[dim] = average_values(window_count, [&](Index index) { return std::pow(get_error(index, dim), 2); });
    decay[dim] = average_values(window_count, [&](Index index) { return get_jacobian(index, dim, dim); });
    decay[dim] = std::clamp(decay[dim], settings.min_decay, settings.max_decay);
    measurement[dim] = std::min(std::max(-covariance / decay[dim], 0.0), variance[dim] / (1 + decay[dim] * decay[dim]));
  }

  Noise noise{Doubles(state_dim), measurement};
  for (Index dim = 0; dim < state_dim; ++dim) {
    double process = variance[dim] - measurement[dim];
    for (Index column = 0; column < state_dim; ++column) {
      auto get_square = [&](Index index) { return std::pow(get_jacobian(index, dim, column), 2); };
      process -= average_values(window_count, get_square) * measurement[column];
    }
    const double effective_duration = duration * (1 + decay[dim] * decay[dim]) / 2;
    noise.process[dim] = std::max(process, 0.0) / std::max(effective_duration, settings.min_variance);
    if (measurement[dim] <= settings.min_noise_ratio * noise.process[dim] * duration) noise.measurement[dim] = 0;
  }
  return noise;
}

}  // namespace fe
