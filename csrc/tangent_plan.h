// The seeds of a call with tangents, and the cheapest way to take them through the nets.
#pragma once

#include "problem.h"
#include "range.h"

namespace fe {

// The tangents of the operands of these names. An absent one is zero.
struct Seeds {
  Index tangent_count;
  Operand x;             // [batch_size][state_dim][tangent_count]
  Operand controls;      // [batch_size][n_steps or 1][control_dim][tangent_count]
  Operand coefficients;  // [batch_size][coefficient_rows][n_nets][tangent_count]
  bool has_controls_per_step;
};

// A pass of one direction through a net costs about as much as the net itself, so the mode with the fewest is selected.
enum class TangentMode {
  direct,            // one pass for each tangent
  forward_jacobian,  // one pass for each active feature, which gives a column of the net's Jacobian
  reverse_jacobian,  // one transposed pass for each active output, which gives a row of the net's Jacobian
};

struct TangentPlan {
  Range active_inputs;                 // the entries of [time, state, control] whose tangents can be nonzero
  std::vector<Index> active_features;  // the features that depend on those
  std::vector<Index> active_outputs;   // the outputs to which the nets contribute, for some sample
  TangentMode mode = TangentMode::direct;
  Index direction_count;  // passes through each net

  TangentPlan(const Problem& problem, const Seeds& seeds) : direction_count(seeds.tangent_count) {
    const Architecture& architecture = problem.architecture;
    const Index state_end = problem.get_time_dim() + problem.state_dim;
    active_inputs = {problem.get_time_dim(), seeds.controls ? problem.get_input_dim() : state_end};
    for (Index feature = 0; feature < architecture.get_feature_count(); ++feature) {
      const Index input = architecture.input_map.empty() ? feature : architecture.input_map[feature].input_index;
      if (active_inputs.contains(input)) active_features.push_back(feature);
    }
    for (Index output = 0; output < architecture.get_output_count(); ++output) {
      const bool is_zero = problem.is_double ? has_zero_coefficients<double>(problem, output)
                                             : has_zero_coefficients<float>(problem, output);
      if (!is_zero) active_outputs.push_back(output);
    }
    if (architecture.layers.size() == 1) return;  // the other modes start at the first activation
    if (Index(active_features.size()) < direction_count) {
      mode = TangentMode::forward_jacobian;
      direction_count = active_features.size();
    }
    if (Index(active_outputs.size()) < direction_count) {
      mode = TangentMode::reverse_jacobian;
      direction_count = active_outputs.size();
    }
  }

 private:
  // Returns true if the mixed field multiplies every net's `output` by 0, as for a state that only the physics moves.
  template <class T> static bool has_zero_coefficients(const Problem& problem, Index output) {
    if (problem.mix != Mix::field || problem.coefficient_rows <= 1) return false;
    for (Index sample = 0; sample < (problem.coefficients.stride ? problem.batch_size : 1); ++sample) {
      const T* row = problem.coefficients.data<T>() + sample * problem.coefficients.stride + output * problem.n_nets;
      if (std::any_of(row, row + problem.n_nets, [](T coefficient) { return coefficient != 0; })) return false;
    }
    return true;
  }
};

}  // namespace fe
