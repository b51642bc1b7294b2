// The tangents of a tile, and one Runge-Kutta step with them. Tangents are [row][tangent_count][width].
#pragma once

#include "runge_kutta.h"
#include "tangent_plan.h"

namespace fe {

template <class Layout> struct TangentTile {
  using Cell = typename Layout::Cell;

  const Tile<Layout>& tile;
  const Seeds& seeds;
  Buffer<Cell> x, controls, coefficients;  // the last two are null without their seeds

  TangentTile(const Tile<Layout>& tile, const Seeds& seeds, Index max_width)
      : tile(tile),
        seeds(seeds),
        x(count_state_rows() * max_width),
        controls(count_control_rows() * max_width),
        coefficients(count_coefficient_rows() * max_width) {}

  // Returns the number of cells in the tangents of one row.
  Index get_row_size() const { return seeds.tangent_count * tile.width; }
  Index count_state_rows() const { return tile.problem.state_dim * seeds.tangent_count; }
  Index count_control_rows() const { return seeds.controls ? tile.problem.control_dim * seeds.tangent_count : 0; }
  Index count_coefficient_rows() const {
    return seeds.coefficients ? tile.problem.coefficient_rows * tile.problem.n_nets * seeds.tangent_count : 0;
  }

  // Call it after Tile::load_samples.
  void load_samples() {
    if (seeds.x) {
      tile.load_rows(seeds.x, 0, count_state_rows(), x);
    } else {
      zero_cells<Cell>(x, count_state_rows() * tile.width);
    }
    tile.load_rows(seeds.coefficients, 0, count_coefficient_rows(), coefficients);
  }

  void load_step(Index step) {
    if (step == 0 || seeds.has_controls_per_step) tile.load_rows(seeds.controls, step, count_control_rows(), controls);
  }
};

template <class Layout> class TangentStep {
  using Cell = typename Layout::Cell;

 public:
  TangentStep(const TangentTile<Layout>& tangent_tile, Index max_width)
      : tangent_tile_(tangent_tile),
        problem_(tangent_tile.tile.problem),
        values_(problem_, max_width),
        tangents_(problem_, max_width, tangent_tile.seeds.tangent_count),
        input_tangents_(problem_.get_input_dim() * tangent_tile.seeds.tangent_count * max_width) {}

  // evaluate_field(input, input_tangents, derivative, derivative_tangents) overwrites its last two arguments.
  template <class Field> void forward(Field evaluate_field, Cell* increment, Cell* increment_tangents) {
    const Tile<Layout>& tile = tangent_tile_.tile;
    const Index row_size = tangent_tile_.get_row_size();
    Cell* state_tangents = input_tangents_ + problem_.get_time_dim() * row_size;
    zero_cells<Cell>(input_tangents_, problem_.get_input_dim() * row_size);
    copy_cells<Cell>(tangent_tile_.controls, tangent_tile_.count_control_rows() * tile.width,
                     state_tangents + problem_.state_dim * row_size);
    auto evaluate_stage = [&](Index stage, const Cell* input, Cell* stage_derivative) {
      tangents_.compute_stage_state(tile, stage, tangent_tile_.x, state_tangents);
      evaluate_field(input, input_tangents_.get(), stage_derivative, tangents_.get_stage_buffer(stage));
    };
    values_.forward(tile, evaluate_stage, increment, {0, problem_.tableau.get_stage_count()});
    tangents_.combine_stages(tile, problem_.tableau.b, increment_tangents);
  }

 private:
  const TangentTile<Layout>& tangent_tile_;
  const Problem& problem_;
  RungeKutta<Layout> values_, tangents_;
  Buffer<Cell> input_tangents_;  // of [time, state, control]
};

}  // namespace fe
