// The Python module, with the classes that describe a problem. Each kernel's bindings are in a unit of their own.
#include "bindings.h"
#include "parallel_for.h"

namespace fe {
namespace {

void init_architecture(Architecture* self, const std::vector<std::array<Index, 4>>& layers, Index n_parameters,
                       int activation, const std::vector<std::pair<Index, int>>& input_map) {
  new (self) Architecture{{}, n_parameters, Activation(activation), {}};
  for (const auto [n_inputs, n_outputs, weight_offset, bias_offset] : layers) {
    self->layers.push_back({n_inputs, n_outputs, weight_offset, bias_offset});
  }
  for (const auto& [input_index, power] : input_map) self->input_map.push_back({input_index, power});
}

// Each node is its operation, its operands and its constant.
void init_expression(Expression* self, Index n_inputs,
                     const std::vector<std::tuple<int, std::vector<Index>, double>>& nodes,
                     const std::vector<Index>& outputs) {
  new (self) Expression{n_inputs, {}, outputs};
  for (const auto& [operation, operands, constant] : nodes) {
    Node& node = self->nodes.emplace_back(Node{Operation(operation), {}, constant});
    std::copy(operands.begin(), operands.end(), node.operands);
  }
}

void init_problem(Problem* self, const Architecture& architecture, const Tableau& tableau,
                  const StepControl& step_control, const Physics* physics, int mix, bool is_double, Index n_nets,
                  Index batch_size, Index n_steps, Index state_dim, Index control_dim, Index coefficient_rows,
                  uintptr_t weight, OperandPair x, OperandPair dt, OperandPair start_time, OperandPair controls,
                  OperandPair coefficients) {
  new (self) Problem{
      .architecture = architecture,
      .tableau = tableau,
      .mix = Mix(mix),
      .is_double = is_double,
      .n_nets = n_nets,
      .batch_size = batch_size,
      .n_steps = n_steps,
      .state_dim = state_dim,
      .control_dim = control_dim,
      .coefficient_rows = coefficient_rows,
      .weight = weight,
      .x = to_operand(x),
      .dt = to_operand(dt),
      .start_time = to_operand(start_time),
      .controls = to_operand(controls),
      .coefficients = to_operand(coefficients),
      .step_control = step_control,
      .physics = physics,
  };
}

void define_bindings(nb::module_& module) {
  // Python caches some instances, and torch's op registry keeps those caches alive until the process exits.
  nb::set_leak_warnings(false);
  using Weights = std::vector<double>;
  module.def("use_thread_pool",
             [](uintptr_t address) { torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(address); });
  nb::class_<Architecture>(module, "Architecture").def("__init__", init_architecture);
  nb::class_<Tableau>(module, "Tableau").def(nb::init<std::vector<Weights>, Weights, Weights, Weights>());
  nb::class_<StepControl>(module, "StepControl")
      .def(nb::init<double, double, Index, double, double, double, double, double>());
  nb::class_<Expression>(module, "Expression").def("__init__", init_expression);
  nb::class_<Physics>(module, "Physics").def(nb::init<Expression, Expression, std::vector<std::pair<Index, Index>>>());
  // The names of operands and gradients are those of fe_fast/core/operands.py.
  nb::class_<NeedsInputGrad>(module, "NeedsInputGrad")
      .def(nb::init<bool, bool, bool, bool>(), "weight"_a, "x"_a, "controls"_a, "coefficients"_a);
  nb::class_<Problem> problem_class(module, "Problem");
  problem_class.def("__init__", init_problem, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 5>(),
                    "architecture"_a, "tableau"_a, "control"_a, "physics"_a.none(), nb::kw_only(), "mix"_a,
                    "is_double"_a, "n_nets"_a, "batch"_a, "steps"_a, "state_dim"_a, "control_dim"_a,
                    "coefficient_rows"_a, "weight"_a, "x"_a, "dt"_a, "start"_a, "controls"_a, "coefficients"_a);
  for (const auto define_unit : BindingRegistration::get_registered()) define_unit(module, problem_class);
}

}  // namespace
}  // namespace fe

// The macro indirection expands MODULE_NAME, which the build defines for each instruction set.
#define DEFINE_MODULE(name) \
  NB_MODULE(name, module) { fe::define_bindings(module); }
DEFINE_MODULE(MODULE_NAME)
