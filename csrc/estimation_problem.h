// The arguments of the kernel that fits coefficients. fe_fast/models/estimation.py defines what it computes, and
// passes the constants of the same names.
#pragma once

#include "tangent_plan.h"
#include "windows.h"

namespace fe {

struct StoppingRule {
  double tolerance, curvature;
};

struct EstimationSettings {
  WindowSize short_windows, long_windows;
  StoppingRule short_rule, long_rule;
  Index noisy_overlap_factor, points_per_window;
  Index max_iterations, max_reweightings, variance_iterations, filter_steps;
  double boundary_tolerance, step_tolerance, max_step;
  double damping, outlier_threshold, max_error, min_variance;
  double min_noise_ratio, min_decay, max_decay;
  std::vector<Index> angles;
  bool is_precise;
};

template <class T> struct EstimationProblem {
  // Each sample is one row and the step after it, with the coefficients and controls that the prior's mean gives.
  const Problem& recording;
  const Tableau& start_tableau;
  const EstimationSettings& settings;
  Seeds seeds;                    // the change of the recording's coefficients and controls for each offset
  const T* gain;                  // [state_dim], the unit of the errors
  const T* process_variance;      // [state_dim], from training
  const T* measurement_variance;  // [state_dim], from training
  const T* directions;  // [offset_count][offset_count], the change of the model's coefficients for each offset
  const T* candidates;  // [candidate_count][offset_count], the offsets from which a fit may start
  Index candidate_count;

  Index get_offset_count() const { return seeds.tangent_count; }
  const T* get_dt() const { return recording.dt.data<T>(); }
  const T* get_state(Index row) const { return recording.x.data<T>() + row * recording.x.stride; }

  // Returns one entry of `state` minus the state at `row`. That of an angle is in [-pi, pi).
  T subtract_state(const T* state, Index row, Index dim) const {
    constexpr T PI = T(3.14159265358979323846L);
    const T difference = state[dim] - get_state(row)[dim];
    const bool is_angle = std::find(settings.angles.begin(), settings.angles.end(), dim) != settings.angles.end();
    return is_angle ? difference - 2 * PI * std::floor((difference + PI) / (2 * PI)) : difference;
  }

  // Returns the error of the prediction `state`, which is finite even if that is not.
  double compute_error(const T* state, Index row, Index dim) const {
    const double error = subtract_state(state, row, dim) / gain[dim];
    return std::isnan(error) ? settings.max_error : std::clamp(error, -settings.max_error, settings.max_error);
  }
};

}  // namespace fe
