// One system's objective and Gauss-Newton iteration, apart from the integration. It follows the class _Fit in
// fe_fast/models/estimation.py.
#pragma once

#include <numeric>

#include "buffer.h"
#include "cholesky.h"
#include "gemm.h"
#include "noise.h"

namespace fe {

template <class T> class SystemFit {
 public:
  std::vector<Window> windows;
  Noise noise;                                  // empty until estimate_noise
  std::vector<T> coefficients, control_shifts;  // the operands for the offsets of the next linearization
  bool is_done = false;

  SystemFit(const EstimationProblem<T>& problem, Range rows)
      : problem_(problem),
        settings_(problem.settings),
        rows_(rows),
        state_dim_(problem.recording.state_dim),
        offset_count_(problem.get_offset_count()) {
    const T* dt = problem.get_dt();
    const Index step_count = rows.size() - std::count(dt + rows.begin, dt + rows.end, T(0));
    const double mean_dt = std::accumulate(dt + rows.begin, dt + rows.end, 0.0) / std::max<Index>(step_count, 1);
    for (Index dim = 0; dim < state_dim_; ++dim) {
      min_variance_.push_back(problem.process_variance[dim] * mean_dt + 2 * problem.measurement_variance[dim] +
                              ROUNDING_VARIANCE);
    }
  }

  // Starts a fit on windows of `size`.
  void place_windows(WindowSize size) {
    if (noise.has_measurement_noise()) size.overlap *= settings_.noisy_overlap_factor;
    windows = cover_with_windows(problem_.get_dt(), rows_, size, settings_.boundary_tolerance);
    weights_ = weigh_points(windows, rows_, settings_.points_per_window);
    if (noise.has_measurement_noise()) discount_unfiltered_starts();
    weight_sum_ = state_dim_ * std::accumulate(weights_.begin(), weights_.end(), 0.0);
    errors_.resize(weights_.size() * state_dim_);
    jacobians_.resize(errors_.size() * offset_count_);
    iteration_ = 0;
    is_done = false;
  }

  void allocate_state_jacobians() { state_jacobians_.resize(windows.size() * state_dim_ * state_dim_); }

  // Sets the offsets of the next linearization.
  void set_origin(Doubles offsets) {
    const Problem& recording = problem_.recording;
    origin_ = std::move(offsets);
    coefficients = apply_seed(problem_.seeds.coefficients, recording.coefficient_rows * recording.n_nets);
    for (size_t index = 0; index < coefficients.size(); ++index) {
      coefficients[index] += recording.coefficients.data<T>()[index];
    }
    control_shifts = apply_seed(problem_.seeds.controls, recording.control_dim);
  }

  // `tangents` is [state_dim][tangent_count]. Its columns are none, the offsets', or those and the start's.
  void store_prediction(Index window_index, Index row, const T* state, const T* tangents, Index tangent_count) {
    const Window& window = windows[window_index];
    const Index point = window.first_point + row - window.first_row - 1;
    for (Index dim = 0; dim < state_dim_; ++dim) {
      errors_[point * state_dim_ + dim] = problem_.compute_error(state, row, dim);
      if (tangent_count == 0) continue;
      auto get_derivative = [source = tangents + dim * tangent_count, gain = problem_.gain[dim]](Index column) {
        const T derivative = source[column] / gain;
        return std::abs(derivative) <= std::numeric_limits<T>::max() ? derivative : 0;
      };
      T* jacobian = jacobians_.data() + (point * state_dim_ + dim) * offset_count_;
      for (Index column = 0; column < offset_count_; ++column) jacobian[column] = get_derivative(column);
      if (row < window.last_row) continue;
      for (Index column = offset_count_; column < tangent_count; ++column) {
        state_jacobians_[(window_index * state_dim_ + dim) * state_dim_ + column - offset_count_] =
            get_derivative(column);
      }
    }
  }

  // Keeps the origin as the start if its errors are the smallest so far.
  void score_candidate() {
    double score = 0;
    for (double variance : estimate_variance(errors_, min_variance_, settings_)) score += std::log(variance);
    if (!offsets_.empty() && score >= best_score_) return;
    best_score_ = score;
    offsets_ = origin_;
  }

  // Takes one unchecked step from the origin as the start.
  void regress_start() { offsets_ = add_scaled(origin_, 1, reweight(Doubles(offset_count_)).step); }

  void move_to_trial() { set_origin(iteration_ ? add_scaled(offsets_, 1, accepted_.step) : offsets_); }

  // Accepts the trial or shortens the step to it, after a linearization there.
  void evaluate_trial(StoppingRule rule) {
    const double threshold = rule.tolerance * weight_sum_;
    double remainder;
    if (iteration_++ == 0 || compute_objective(accepted_.variance) < objective_) {
      accepted_ = reweight(Doubles(offset_count_));
      for (Index count = 1; count < settings_.max_reweightings && accepted_.last_decrement > threshold; ++count) {
        accepted_ = reweight(accepted_.step);
      }
      offsets_ = origin_;
      objective_ = compute_objective(accepted_.variance);
      decrement_ = compute_squared_norm(accepted_.factor.data(), accepted_.step);
      const double relative_error = rule.curvature * rule.curvature * compute_squared_change();
      remainder = std::max(std::min(relative_error, 1.0) * decrement_, accepted_.last_decrement);
    } else {
      for (double& entry : accepted_.step) entry *= settings_.damping;
      remainder = decrement_ *= settings_.damping;
    }
    const bool has_converged = !(remainder > threshold);
    if (has_converged) offsets_ = add_scaled(offsets_, 1, accepted_.step);
    is_done = has_converged || iteration_ == settings_.max_iterations;
  }

  // It follows a fit whose tangents included the start's.
  void estimate_noise() {
    const Doubles errors = extrapolate_errors(add_scaled(offsets_, -1, origin_));
    Doubles last_errors;
    double duration = 0;
    for (const Window& window : windows) {
      const auto end = errors.begin() + window.get_points().end * state_dim_;
      last_errors.insert(last_errors.end(), end - state_dim_, end);
      duration = std::accumulate(problem_.get_dt() + window.first_row, problem_.get_dt() + window.last_row, duration);
    }
    noise = separate_noises(windows, std::move(last_errors), state_jacobians_,
                            duration / std::max<Index>(windows.size(), 1), Doubles(state_dim_, ROUNDING_VARIANCE),
                            settings_);
  }

  // `precision_root` is lower triangular.
  void write_estimate(double* offsets, double* precision_root, double* relative_error) const {
    std::copy(offsets_.begin(), offsets_.end(), offsets);
    for (Index row = 0; row < offset_count_; ++row) {
      for (Index column = 0; column < offset_count_; ++column) {
        *precision_root++ = column <= row ? accepted_.factor[column * offset_count_ + row] : 0;
      }
    }
    Doubles changes;
    changes.reserve(errors_.size());
    for (const Window& window : windows) {
      const T* start = problem_.get_state(window.first_row);
      for (Index row = window.first_row + 1; row <= window.last_row; ++row) {
        for (Index dim = 0; dim < state_dim_; ++dim) {
          changes.push_back(problem_.subtract_state(start, row, dim) / problem_.gain[dim]);
        }
      }
    }
    auto sum_variances = [&](const Doubles& errors) {
      const Doubles variances = estimate_variance(errors, min_variance_, settings_);
      return std::accumulate(variances.begin(), variances.end(), 0.0);
    };
    const double error_variance = sum_variances(extrapolate_errors(add_scaled(offsets_, -1, origin_)));
    *relative_error = std::sqrt(error_variance / sum_variances(changes));
  }

 private:
  static constexpr double ROUNDING_VARIANCE =
      double(std::numeric_limits<T>::epsilon()) * std::numeric_limits<T>::epsilon();
  static constexpr Index POINTS_PER_BLOCK = 32;  // of the normal equations' GEMM

  // The minimum of the objective with linearized errors.
  struct Solution {
    Doubles step;
    double last_decrement;  // what the last reweighting removed from the objective
    Doubles variance;
    Doubles factor;  // U, with the Gauss-Newton matrix U'U
  };

  static Doubles add_scaled(Doubles values, double scale, const Doubles& addend) {
    for (size_t index = 0; index < values.size(); ++index) values[index] += scale * addend[index];
    return values;
  }

  template <class Scalar> static double compute_dot_product(const Scalar* row, const Doubles& values) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t index = 0; index < values.size(); ++index) sum += row[index] * values[index];
    return sum;
  }

  // Returns the squared norm of the product of a square matrix and `values`.
  template <class Scalar> double compute_squared_norm(const Scalar* matrix, const Doubles& values) const {
    double sum = 0;
    for (Index row = 0; row < offset_count_; ++row) {
      sum += std::pow(compute_dot_product(matrix + row * offset_count_, values), 2);
    }
    return sum;
  }

  // Returns seed[row_count][offset_count] times the origin. An absent seed is zero.
  std::vector<T> apply_seed(Operand seed, Index row_count) const {
    std::vector<T> result(row_count);
    for (Index row = 0; seed && row < row_count; ++row) {
      result[row] = T(compute_dot_product(seed.data<T>() + row * offset_count_, origin_));
    }
    return result;
  }

  // A window near the start of its segment has few rows to filter, so its start is noisier than the others'.
  void discount_unfiltered_starts() {
    for (const Window& window : windows) {
      const Index row_count = std::min(window.first_row - window.segment_start, settings_.filter_steps) + 1;
      const double ratio = average_values(state_dim_, [&](Index dim) {
        const double other_variance = noise.process[dim] * problem_.get_dt()[window.first_row] + settings_.min_variance;
        return (other_variance + noise.measurement[dim] / (settings_.filter_steps + 1)) /
               (other_variance + noise.measurement[dim] / row_count);
      });
      for (Index point = window.first_point; point < window.get_points().end; ++point) weights_[point] *= ratio;
    }
  }

  // Returns the linearized errors at the origin plus `step`.
  Doubles extrapolate_errors(const Doubles& step) const {
    Doubles errors = errors_;
    for (size_t index = 0; index < errors.size(); ++index) {
      errors[index] += compute_dot_product(jacobians_.data() + index * offset_count_, step);
    }
    return errors;
  }

  // Returns the mean over the dimensions of the squared errors at `point`, in units of the outlier threshold.
  double compute_distance(const Doubles& errors, const Doubles& variance, Index point) const {
    double sum = 0;
    for (Index dim = 0; dim < state_dim_; ++dim) sum += std::pow(errors[point * state_dim_ + dim], 2) / variance[dim];
    return sum / (state_dim_ * settings_.outlier_threshold);
  }

  // At the origin.
  double compute_objective(const Doubles& variance) const {
    double penalty = 0;
    for (size_t point = 0; point < weights_.size(); ++point) {
      penalty += weights_[point] * std::log1p(compute_distance(errors_, variance, point));
    }
    return state_dim_ * settings_.outlier_threshold * penalty + compute_dot_product(origin_.data(), origin_);
  }

  // Of the coefficients, plus the mean of the scaled predictions', which the decrement bounds.
  double compute_squared_change() const {
    double state_variance = 0;
    for (Index dim = 0; dim < state_dim_; ++dim)
      state_variance += accepted_.variance[dim] * std::pow(problem_.gain[dim], 2);
    return compute_squared_norm(problem_.directions, accepted_.step) + decrement_ / weight_sum_ * state_variance;
  }

  // Returns [J e]' W J, as [offset_count + 1][offset_count], for the Jacobians J, the `errors` e and their weights W.
  Doubles build_normal_equations(const Doubles& errors, const Doubles& variance) const {
    const Index size = offset_count_, stride = count_vectors<double>(size), padded_size = stride * LANES<double>;
    const Index block_rows = POINTS_PER_BLOCK * state_dim_, point_count = weights_.size();
    Buffer<Vec<double>> workspace((size + 1 + block_rows) * stride);
    std::fill_n(workspace.get(), (size + 1 + block_rows) * stride, Vec<double>{});
    Vec<double>* sums = workspace;
    Vec<double>* weighted_rows = workspace + (size + 1) * stride;
    Doubles rows(block_rows * (size + 1));
    for (Index begin = 0; begin < point_count; begin += POINTS_PER_BLOCK) {
      Index row_count = 0;
      for (Index point = begin; point < std::min(begin + POINTS_PER_BLOCK, point_count); ++point) {
        const double point_weight = weights_[point] / (1 + compute_distance(errors, variance, point));
        for (Index dim = 0; dim < state_dim_; ++dim, ++row_count) {
          const T* jacobian = jacobians_.data() + (point * state_dim_ + dim) * size;
          double* __restrict row = rows.data() + row_count * (size + 1);
          double* __restrict weighted_row = reinterpret_cast<double*>(weighted_rows + row_count * stride);
          const double weight = point_weight / variance[dim];
          for (Index column = 0; column < size; ++column) {
            row[column] = jacobian[column];
            weighted_row[column] = weight * jacobian[column];
          }
          row[size] = errors[point * state_dim_ + dim];
        }
      }
      run_gemm<double>({
          .m = size + 1,
          .k = row_count,
          .n = stride,
          .a = rows.data(),
          .a_row_stride = 1,
          .a_column_stride = size + 1,
          .b = weighted_rows,
          .ldb = stride,
          .c = sums,
          .ldc = stride,
          .addend = sums,
          .ld_addend = stride,
      });
    }
    Doubles result((size + 1) * size);
    for (Index row = 0; row <= size; ++row) {
      std::copy_n(reinterpret_cast<const double*>(sums) + row * padded_size, size, result.data() + row * size);
    }
    return result;
  }

  // Solves the normal equations with the variance and the weights of the linearized errors after `step`.
  Solution reweight(const Doubles& step) const {
    const Index size = offset_count_;
    const Doubles errors = extrapolate_errors(step);
    Solution solution{{}, 0, estimate_variance(errors, min_variance_, settings_), Doubles(size * size)};
    const Doubles sums = build_normal_equations(errors, solution.variance);
    // The prior's precision is the identity. A larger multiple of it keeps a huge Gram matrix positive definite.
    const double max_entry = *std::max_element(sums.begin(), sums.end() - size);
    const double ridge = std::max(1.0, size * size * std::numeric_limits<double>::epsilon() * max_entry);
    Doubles& factor = solution.factor;
    if (!factor_cholesky(sums.data(), size, ridge, factor.data())) std::fill(factor.begin(), factor.end(), NAN);
    for (Index row = 1; row < size; ++row) std::fill_n(factor.data() + row * size, row, 0.0);

    const Doubles gradient = add_scaled(add_scaled(Doubles(sums.end() - size, sums.end()), 1, origin_), 1, step);
    Doubles negative_change = gradient;
    solve_cholesky(factor.data(), size, negative_change.data());
    solution.step = add_scaled(step, -1, negative_change);
    solution.last_decrement = compute_dot_product(gradient.data(), negative_change);
    return solution;
  }

  const EstimationProblem<T>& problem_;
  const EstimationSettings& settings_;
  Range rows_;
  Index state_dim_, offset_count_;
  Doubles min_variance_;   // [state_dim]
  Doubles weights_;        // [point]
  double weight_sum_ = 0;  // over all points and dimensions

  // The latest linearization, and the offsets at which it was taken.
  Doubles origin_;
  Doubles errors_;            // [point][state_dim]
  std::vector<T> jacobians_;  // [point][state_dim][offset_count]
  Doubles state_jacobians_;   // [window][state_dim][state_dim], of its last errors by those of its start

  // The best offsets so far, and the step from them.
  Doubles offsets_;
  Solution accepted_{};
  double objective_ = 0, decrement_ = 0, best_score_ = 0;
  Index iteration_ = 0;
};

}  // namespace fe
