// A model in the data's units: its nets and its scaling. fe_fast/models/scaling.py and dynamics.py define the same in
// torch.
#pragma once

#include <cmath>

#include "kernels.h"

namespace fe {

// An argument in float32 or float64, whatever the model's dtype, with one contiguous row per sample.
struct InputArray {
  using Tuple = std::tuple<uintptr_t, Index, bool>;

  uintptr_t address;  // 0 if the argument is absent
  Index stride;       // between samples, in scalars; 0 if all samples share one row
  bool is_double;

  explicit InputArray(Tuple tuple) { std::tie(address, stride, is_double) = tuple; }

  explicit operator bool() const { return address != 0; }

  double get(Index sample, Index index) const {
    const Index offset = sample * stride + index;
    return is_double ? to_pointer<double>(address)[offset] : to_pointer<float>(address)[offset];
  }
};

template <class T> uintptr_t to_address(const std::vector<T>& values) {
  return values.empty() ? 0 : reinterpret_cast<uintptr_t>(values.data());
}

// The addresses are those of the model's own tensors, so a call reads their current values.
struct ScaledModel {
  const Architecture& architecture;
  const Tableau& tableau;
  StepControl step_control;
  const Physics* physics;  // may be null
  Mix mix;
  bool is_double;
  Index n_nets, state_dim, control_dim, control_history;
  Index context_dim;  // if not 0, the coefficients are inputs of one net, after the controls and their history
  Index coefficient_rows;
  std::vector<Index> angles, free_dims, learned, ignored;
  // In the model's dtype.
  uintptr_t weight;                                        // [n_nets][n_parameters]
  uintptr_t gain, process_variance, measurement_variance;  // [state_dim]
  uintptr_t prior_root;          // [coefficient_rows][row length][row length]; 0 for a model without a prior
  const double *center, *scale;  // [state_dim + control_dim]
  const double* time_unit;
  const bool* is_fitted;
  double max_step, sample_interval;  // scaled
  double step_tolerance;             // in units of a step's limit

  Index get_coefficient_row_length() const { return context_dim ? context_dim : n_nets; }
  Index get_coefficient_count() const { return coefficient_rows * get_coefficient_row_length(); }
  Index get_history_size() const { return control_dim * (control_history + 1); }
  // The sizes of the operands `controls`, for one step, and `coefficients`.
  Index get_control_operand_size() const { return get_history_size() + context_dim; }
  Index get_coefficient_operand_size() const { return state_dim * n_nets; }

  // Returns the number of equal parts of `dt` that are no longer than `limit`, as a double, since it may be huge.
  double count_parts(double dt, double limit) const {
    return std::max(std::ceil(std::abs(dt) / limit - step_tolerance), 1.0);
  }

  // Maps each angle of a scaled state, or of a difference of states, to [-pi, pi).
  void wrap_angles(double* values) const {
    constexpr double PI = 3.14159265358979323846;
    for (const Index dim : angles) values[dim] -= 2 * PI * std::floor((values[dim] + PI) / (2 * PI));
  }

  void scale_state(InputArray states, Index sample, double* scaled) const {
    for (Index dim = 0; dim < state_dim; ++dim) scaled[dim] = (states.get(sample, dim) - center[dim]) / scale[dim];
    wrap_angles(scaled);
    for (const Index dim : free_dims) scaled[dim] = 0;
  }

  // Scales controls[sample][row].
  template <class T> void scale_controls(InputArray controls, Index sample, Index row, T* scaled) const {
    for (Index i = 0; i < control_dim; ++i) {
      scaled[i] = T((controls.get(sample, row * control_dim + i) - center[state_dim + i]) / scale[state_dim + i]);
    }
  }

  // Returns the factors from the nets' outputs to scaled rates.
  template <class T> std::vector<T> get_output_gains() const {
    std::vector<T> gains(state_dim);
    for (const Index dim : learned) gains[dim] = to_pointer<T>(gain)[dim];
    return gains;
  }

  // Writes the operand [state_dim][n_nets].
  template <class T>
  void bind_coefficients(InputArray coefficients, Index sample, const T* output_gains, T* operand) const {
    for (Index dim = 0; dim < state_dim; ++dim) {
      const Index row = coefficient_rows > 1 ? dim : 0;
      for (Index net = 0; net < n_nets; ++net) {
        *operand++ = output_gains[dim] * (context_dim ? T(1) : T(coefficients.get(sample, row * n_nets + net)));
      }
    }
  }

  // Writes the context, if there is one, to its entries of one step's control operand.
  template <class T> void bind_context(InputArray coefficients, Index sample, T* operand) const {
    for (Index i = 0; i < context_dim; ++i) operand[get_history_size() + i] = T(coefficients.get(sample, i));
  }

  // Returns the seeds of the operand that holds the coefficients, for directions[coefficient][tangent_count].
  template <class T> std::vector<T> bind_directions(const T* directions, Index tangent_count) const {
    std::vector<T> seeds;
    if (context_dim) {
      seeds.resize(get_history_size() * tangent_count);
      seeds.insert(seeds.end(), directions, directions + context_dim * tangent_count);
      return seeds;
    }
    const std::vector<T> output_gains = get_output_gains<T>();
    const Index row_size = n_nets * tangent_count;
    seeds.resize(state_dim * row_size);
    for (Index dim = 0; dim < state_dim; ++dim) {
      const T* row = directions + (coefficient_rows > 1 ? dim * row_size : 0);
      for (Index i = 0; i < row_size; ++i) seeds[dim * row_size + i] = output_gains[dim] * row[i];
    }
    return seeds;
  }

  // `coefficient_seeds` is empty or comes from bind_directions. The results hold each sample's start and its end.
  template <class T> void integrate_tangents(const Problem& problem, Index max_threads, Index tangent_count,
                                             OperandPair x_seeds, const std::vector<T>& coefficient_seeds,
                                             std::vector<T>& states, std::vector<T>& tangents) const {
    const OperandPair seeds{to_address(coefficient_seeds), 0}, absent{0, 0};
    run_tangents(problem, max_threads, {to_address(states), 2 * state_dim},
                 {to_address(tangents), 2 * state_dim * tangent_count},
                 /*save_every=*/problem.n_steps, tangent_count, x_seeds, context_dim ? seeds : absent,
                 context_dim ? absent : seeds, /*has_controls_per_step=*/false);
  }

  Problem make_problem(Index batch_size, Index n_steps, Operand x, Operand dt, Operand controls,
                       Operand coefficients) const {
    return {
        .architecture = architecture,
        .tableau = tableau,
        .mix = mix,
        .is_double = is_double,
        .n_nets = n_nets,
        .batch_size = batch_size,
        .n_steps = n_steps,
        .state_dim = state_dim,
        .control_dim = get_control_operand_size(),
        .coefficient_rows = state_dim,
        .weight = weight,
        .x = x,
        .dt = dt,
        .start_time = {0, 0},
        .controls = controls,
        .coefficients = coefficients,
        .step_control = step_control,
        .physics = physics,
    };
  }
};

}  // namespace fe
