// The arguments of the integration kernels. The Python caller has already validated all sizes.
#pragma once

#include <vector>

#include "activations.h"
#include "expression.h"

namespace fe {

struct Layer {
  Index n_inputs, n_outputs;
  Index weight_offset;  // of the [n_outputs][n_inputs] matrix in one net's parameters
  Index bias_offset;    // -1 if the layer has no bias

  bool has_bias() const { return bias_offset >= 0; }
};

// One input of the first layer: a power, the sine or the cosine of one entry of [time, state, control].
struct Feature {
  static constexpr int SINE = -1, COSINE = -2;
  Index input_index;
  int power;  // a positive exponent, SINE or COSINE
};

struct Architecture {
  std::vector<Layer> layers;
  Index n_parameters;  // per net
  Activation activation;
  std::vector<Feature> input_map;  // empty for the identity

  Index get_feature_count() const { return layers.front().n_inputs; }
  Index get_output_count() const { return layers.back().n_outputs; }
};

// A Butcher tableau. `error` holds the weights of the error estimate, and is empty for a fixed-step method.
struct Tableau {
  std::vector<std::vector<double>> a;
  std::vector<double> b, c, error;

  bool is_adaptive() const { return !error.empty(); }
  // Excludes the last stage of an adaptive tableau, which is used only for the error estimate and as the first stage
  // of the next step (first same as last).
  Index get_stage_count() const { return b.size() - is_adaptive(); }
};

// The step size controller of an adaptive tableau, which may take several steps to cover each interval dt.
struct StepControl {
  double rtol, atol;
  Index max_steps;  // attempted steps per interval
  // Each step size is the previous one times clamp(safety * error^exponent, min_factor, max_factor).
  double safety, min_factor, max_factor;
  double min_fraction;  // of the interval; a sample that needs a smaller step fails
  double exponent;
};

// A known function of [time, state, control] that is added to the mixed field.
struct Physics {
  Expression values;
  Expression values_and_jacobian;  // the outputs of `values`, then one for each of jacobian_entries
  std::vector<std::pair<Index, Index>> jacobian_entries;  // (output, input); all other entries are zero
};

// How the nets are combined with the coefficients.
enum class Mix {
  none,   // a single step that returns each net's increment
  field,  // a rollout that integrates the weighted sum of the nets' vector fields
  step,   // a rollout that adds the weighted sum of the nets' increments at each step
};

struct NeedsInputGrad {
  bool weight, x, controls, coefficients;

  bool includes_x_or_controls() const { return x || controls; }
};

// An array with one contiguous row per sample. With stride 0, all samples share one row.
struct Operand {
  uintptr_t address;  // 0 if the operand is absent
  Index stride;       // between samples, in scalars

  explicit operator bool() const { return address != 0; }
  template <class T> T* data() const { return reinterpret_cast<T*>(address); }
};

struct Problem {
  const Architecture& architecture;
  const Tableau& tableau;
  Mix mix;
  bool is_double;
  Index n_nets, batch_size, n_steps, state_dim, control_dim, coefficient_rows;
  uintptr_t weight;      // [n_nets][n_parameters]
  Operand x;             // [batch_size][state_dim]
  Operand dt;            // [batch_size][n_steps]; if absent, dt is 1
  Operand start_time;    // [batch_size][n_steps]; the time input at the start of each step, if any
  Operand controls;      // [batch_size][n_steps][control_dim]
  Operand coefficients;  // [batch_size][coefficient_rows][n_nets]
  StepControl step_control;
  const Physics* physics;  // may be null; only with Mix::field

  Index get_time_dim() const { return start_time ? 1 : 0; }
  Index get_input_dim() const { return get_time_dim() + state_dim + control_dim; }
};

}  // namespace fe
