// The known part of the mixed field on a tile, with its backward pass and its tangents.
#pragma once

#include <optional>

#include "cell_ops.h"
#include "tile.h"

namespace fe {

// `input` is [time, state, control], as rows of the tile's width.
template <class Layout> class PhysicsEvaluator {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;

 public:
  PhysicsEvaluator(const Tile<Layout>& tile, Index max_width, bool is_differentiated)
      : tile_(tile), physics_(*tile.problem.physics), values_(physics_.values, max_width * Layout::SAMPLES_PER_CELL) {
    if (is_differentiated) jacobian_.emplace(physics_.values_and_jacobian, max_width * Layout::SAMPLES_PER_CELL);
  }

  // Each add_ method reads the results of one of these two. Call them before the nets: for a single sample they are a
  // chain of dependent instructions, whose latency then overlaps with the nets' work.
  void evaluate_values(const Cell* input) { evaluate(values_, input); }
  void evaluate_jacobian(const Cell* input) { evaluate(*jacobian_, input); }

  // Follows evaluate_values.
  void add_values(Cell* derivative) const { add_outputs(values_, derivative); }

  // Follows evaluate_jacobian.
  void add_backward(const Cell* grad_derivative, Cell* grad_input) const {
    const Index width = tile_.width;
    for_each_entry([&](Index row, Index column, const Cell* entry) {
      add_cell_products(entry, grad_derivative + row * width, width, grad_input + column * width);
    });
  }

  // Follows evaluate_jacobian. Tangents are [row][tangent_count][width], and zero for inputs outside `active_inputs`.
  void add_values_and_tangents(const Cell* input_tangents, Index tangent_count, Range active_inputs, Cell* derivative,
                               Cell* derivative_tangents) const {
    add_outputs(*jacobian_, derivative);
    const Index row_size = tangent_count * tile_.width;
    for_each_entry([&](Index row, Index column, const Cell* entry) {
      if (!active_inputs.contains(column)) return;
      add_row_products(entry, input_tangents + column * row_size, tangent_count, tile_.width,
                       derivative_tangents + row * row_size);
    });
  }

 private:
  static const Cell* get_output(const ExpressionEvaluator<T>& evaluator, Index output) {
    return reinterpret_cast<const Cell*>(evaluator.get_output(output));
  }

  void evaluate(ExpressionEvaluator<T>& evaluator, const Cell* input) const {
    for (Index row = 0; row < tile_.problem.get_input_dim(); ++row) {
      copy_cells(input + row * tile_.width, tile_.width, reinterpret_cast<Cell*>(evaluator.get_input(row)));
    }
    evaluator.evaluate(tile_.get_lane_count());
  }

  void add_outputs(const ExpressionEvaluator<T>& evaluator, Cell* derivative) const {
    for (Index row = 0; row < tile_.problem.state_dim; ++row) {
      add_cells(get_output(evaluator, row), tile_.width, derivative + row * tile_.width);
    }
  }

  // Calls function(row, column, entry) for each entry of the Jacobian that is not always zero.
  template <class Function> void for_each_entry(Function function) const {
    Index output = tile_.problem.state_dim;
    for (const auto& [row, column] : physics_.jacobian_entries) function(row, column, get_output(*jacobian_, output++));
  }

  const Tile<Layout>& tile_;
  const Physics& physics_;
  ExpressionEvaluator<T> values_;
  std::optional<ExpressionEvaluator<T>> jacobian_;
};

}  // namespace fe
