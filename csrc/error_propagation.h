// The standard deviation of a prediction, step by step. fe_fast/models/uncertainty.py defines it, as a parallel scan.
#pragma once

#include <numeric>

#include "cholesky.h"
#include "scaled_model.h"

namespace fe {

// A model's IntervalFit, and the constants of uncertainty.py.
struct ErrorModel {
  std::array<double, 4> source_weights;           // measurement, process, bias and rate
  std::vector<std::vector<double>> factors;       // [horizon][state_dim]; each horizon is twice the one before
  std::vector<std::vector<double>> system_terms;  // [3 + slope][state_dim]: minimum, maximum, intercept and slopes
  double first_horizon;                           // scaled
  double min_process_fraction, covariance_tolerance;

  bool has_valid_sizes(const ScaledModel& model) const {
    auto is_row_valid = [&](const std::vector<double>& row) { return Index(row.size()) == model.state_dim; };
    const Index slope_count = Index(system_terms.size()) - 3;
    return factors.size() >= 2 && slope_count >= 0 && slope_count <= model.get_coefficient_count() &&
           std::all_of(factors.begin(), factors.end(), is_row_valid) &&
           std::all_of(system_terms.begin(), system_terms.end(), is_row_valid);
  }

  // Returns whether each of one sample's matrices is finite, symmetric and positive semidefinite, within tolerance.
  bool is_covariance_valid(const ScaledModel& model, InputArray covariance, Index sample) const {
    const Index k = model.get_coefficient_row_length();
    std::vector<double> matrix(k * k), factor(k * k);
    for (Index row = 0; row < model.coefficient_rows; ++row) {
      double tolerance = 0;
      for (Index i = 0; i < k * k; ++i) {
        matrix[i] = covariance.get(sample, row * k * k + i);
        if (!std::isfinite(matrix[i])) return false;
        tolerance = std::max(tolerance, covariance_tolerance * std::abs(matrix[i]));
      }
      for (Index i = 0; i < k; ++i) {
        for (Index j = 0; j < i; ++j) {
          if (std::abs(matrix[i * k + j] - matrix[j * k + i]) > tolerance) return false;
        }
      }
      if (!factor_cholesky(matrix.data(), k, tolerance, factor.data())) return false;
    }
    return true;
  }
};

// Follows the errors of one sample's prediction, in units of the gain. Not thread-safe.
template <class T> class ErrorPropagator {
 public:
  // `covariance` may be absent.
  ErrorPropagator(const ScaledModel& model, const ErrorModel& error_model, InputArray coefficients,
                  InputArray covariance)
      : model_(model),
        error_model_(error_model),
        coefficients_(coefficients),
        covariance_(covariance),
        d_(model.state_dim),
        coefficient_count_(covariance ? model.get_coefficient_count() : 0),
        column_count_(4 * d_ + coefficient_count_),
        gain_(to_pointer<T>(model.gain)),
        system_factors_(d_),
        transition_(d_ * d_),
        responses_(d_ * column_count_),
        products_(responses_.size()) {
    for (Index dim = 0; dim < d_; ++dim) {
      const double process = to_pointer<T>(model.process_variance)[dim];
      measurement_.push_back(to_pointer<T>(model.measurement_variance)[dim]);
      const double step_variance = process * model.sample_interval + 2 * measurement_[dim];
      process_.push_back(std::max(process, error_model.min_process_fraction * step_variance / model.sample_interval));
      rate_std_.push_back(std::sqrt(step_variance) / model.sample_interval);
    }
  }

  void start_sample(Index sample) {
    sample_ = sample;
    horizon_ = 0;
    std::fill(responses_.begin(), responses_.end(), 0);
    const auto& terms = error_model_.system_terms;
    for (Index dim = 0; dim < d_; ++dim) {
      get_block(responses_, dim, START)[dim] = 1;
      double exponent = terms[2][dim];
      for (size_t i = 3; i < terms.size(); ++i) exponent += T(coefficients_.get(sample, i - 3)) * terms[i][dim];
      system_factors_[dim] = std::exp(std::min(std::max(exponent, terms[0][dim]), terms[1][dim]));
    }
  }

  // `jacobian` is [d][d + coefficient_count], by the scaled state and by the coefficients. `states` is [2][d].
  void add_step(double dt, const T* states, const T* jacobian) {
    horizon_ += std::abs(dt);
    const Index jacobian_stride = d_ + coefficient_count_;
    for (Index i = 0; i < d_; ++i) {
      for (Index j = 0; j < d_; ++j)
        transition_[i * d_ + j] = double(jacobian[i * jacobian_stride + j]) * gain_[j] / gain_[i];
    }
    // Errors enter throughout a step, which the trapezoid rule approximates: half before it, and half after.
    add_errors(dt, states);
    std::fill(products_.begin(), products_.end(), 0);
    for (Index i = 0; i < d_; ++i) {
      for (Index j = 0; j < d_; ++j) {
        const double factor = transition_[i * d_ + j];
        for (Index column = 0; column < column_count_; ++column) {
          products_[i * column_count_ + column] += factor * responses_[j * column_count_ + column];
        }
      }
    }
    responses_ = products_;
    for (Index i = 0; i < d_; ++i) {
      const double* row = get_block(products_, i, PROCESS);
      for (Index j = 0; j < d_; ++j) {
        get_block(responses_, i, PROCESS)[j] = std::inner_product(row, row + d_, transition_.data() + j * d_, 0.0);
      }
      for (Index j = 0; j < coefficient_count_; ++j) {
        get_block(responses_, i, COEFFICIENTS)[j] += double(jacobian[i * jacobian_stride + d_ + j]) / gain_[i];
      }
    }
    add_errors(dt, states);
  }

  // In the data's units.
  template <class Result> void write_std(Result* deviations) {
    const auto& factors = error_model_.factors;
    const double position =
        std::min(std::log2(std::max(horizon_ / error_model_.first_horizon, 1.0)), factors.size() - 1.0);
    const size_t row = std::min(size_t(position), factors.size() - 2);
    for (Index dim = 0; dim < d_; ++dim) {
      const double horizon_factor =
          factors[row][dim] * std::pow(factors[row + 1][dim] / factors[row][dim], position - row);
      const double factor = horizon_factor * system_factors_[dim];
      const double variance = factor * factor * sum_sources(dim) + compute_coefficient_variance(dim);
      deviations[dim] = Result((variance <= 0 ? 0 : std::sqrt(variance)) * model_.scale[dim] * gain_[dim]);
    }
  }

 private:
  // The blocks of columns of `responses_`: the derivatives by the errors of the start, by each persistent error and by
  // the coefficients. PROCESS is instead the covariance that the process noise has caused.
  enum Block { START, PROCESS, BIAS, RATE, COEFFICIENTS };

  double* get_block(std::vector<double>& matrix, Index row, Block block) const {
    return matrix.data() + row * column_count_ + block * d_;
  }

  // Adds half of the errors of one step.
  void add_errors(double dt, const T* states) {
    for (Index dim = 0; dim < d_; ++dim) {
      get_block(responses_, dim, PROCESS)[dim] += process_[dim] * std::abs(dt) / 2;
      get_block(responses_, dim, BIAS)[dim] += rate_std_[dim] * dt / 2;
      get_block(responses_, dim, RATE)[dim] += rate_std_[dim] * (states[d_ + dim] - states[dim]) / gain_[dim] / 2;
    }
  }

  double sum_sources(Index dim) {
    auto sum_squares = [&](Block block) {
      const double* row = get_block(responses_, dim, block);
      return std::inner_product(row, row + d_, row, 0.0);
    };
    const double* start = get_block(responses_, dim, START);
    double measurement = measurement_[dim];
    for (Index j = 0; j < d_; ++j) measurement += start[j] * start[j] * measurement_[j];
    const auto& weights = error_model_.source_weights;
    return weights[0] * measurement + weights[1] * get_block(responses_, dim, PROCESS)[dim] +
           weights[2] * sum_squares(BIAS) + weights[3] * sum_squares(RATE);
  }

  double compute_coefficient_variance(Index dim) {
    const Index k = model_.get_coefficient_row_length();
    const double* derivatives = get_block(responses_, dim, COEFFICIENTS);
    double variance = 0;
    for (Index i = 0; i < coefficient_count_; ++i) {
      const double* row_derivatives = derivatives + i - i % k;
      double sum = 0;
      for (Index j = 0; j < k; ++j) sum += covariance_.get(sample_, i * k + j) * row_derivatives[j];
      variance += derivatives[i] * sum;
    }
    return variance;
  }

  const ScaledModel& model_;
  const ErrorModel& error_model_;
  const InputArray coefficients_, covariance_;
  const Index d_, coefficient_count_, column_count_;
  const T* gain_;
  std::vector<double> process_, measurement_, rate_std_, system_factors_;  // [d]
  std::vector<double> transition_;                                         // [d][d]
  std::vector<double> responses_, products_;                               // [d][column_count]
  Index sample_ = 0;
  double horizon_ = 0;
};

}  // namespace fe
