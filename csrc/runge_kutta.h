// One explicit Runge-Kutta step on a tile, and its backward pass, for any vector field.
#pragma once

#include "cell_ops.h"
#include "tile.h"

namespace fe {

template <class Layout> class RungeKutta {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;

 public:
  // For tangents, each row of the state is `row_multiplicity` rows. `forward` and `backward` need it to be 1.
  RungeKutta(const Problem& problem, Index max_width, Index row_multiplicity = 1)
      : problem_(problem),
        tableau_(problem.tableau),
        n_outputs_(problem.architecture.get_output_count() * row_multiplicity),
        state_rows_(problem.state_dim * row_multiplicity),
        stage_size_(std::max(n_outputs_, problem.get_input_dim() * row_multiplicity) * max_width),
        stage_buffers_(tableau_.b.size() * stage_size_),
        workspace_(stage_size_) {}

  // After `forward`, the buffer holds the stage derivative. During `backward`, it holds the stage input's gradient.
  Cell* get_stage_buffer(Index stage) const { return stage_buffers_ + stage * stage_size_; }

  // Evaluates the stages in `stages`, and writes the step's `increment`. Earlier stages must already be in their
  // buffers. evaluate_field(stage, input, stage_derivative) evaluates the field at input = [time, state, control].
  template <class Field> void forward(const Tile<Layout>& tile, Field evaluate_field, Cell* increment, Range stages) {
    const Index width = tile.width;
    const Index state_size = problem_.state_dim * width;
    Cell* state = workspace_ + problem_.get_time_dim() * width;
    copy_cells<Cell>(tile.controls, problem_.control_dim * width, state + state_size);
    for (Index stage = stages.begin; stage < stages.end; ++stage) {
      if (problem_.get_time_dim()) {
        auto get_stage_time = [&](Index i) { return tile.start_time[i] + T(tableau_.c[stage]) * tile.dt[i]; };
        assign_cells<Cell>(workspace_, width, get_stage_time);
      }
      compute_stage_state(tile, stage, tile.x, state);
      evaluate_field(stage, workspace_.get(), get_stage_buffer(stage));
    }
    combine_stages(tile, tableau_.b, increment);
  }

  // Writes the state at `stage` of the step from `x`. Earlier stages must already be in their buffers.
  FE_INLINE void compute_stage_state(const Tile<Layout>& tile, Index stage, const Cell* x, Cell* state) const {
    if (stage == 0) return copy_cells(x, state_rows_ * tile.width, state);
    combine_stages(tile, tableau_.a[stage], state);
    add_cells(x, state_rows_ * tile.width, state);
  }

  // target = dt * (sum over stages of weights[stage] * stage derivative)
  void combine_stages(const Tile<Layout>& tile, const std::vector<double>& weights, Cell* target) const {
    zero_cells(target, n_outputs_ * tile.width);
    for (size_t stage = 0; stage < weights.size(); ++stage) {
      add_scaled_rows(weights[stage], get_stage_buffer(stage), tile, target);
    }
    scale_by_dt(tile, target);
  }

  // Accumulates the gradient of [time, state, control] into `grad_input`, unless it is null.
  // field_backward(stage, grad_stage_derivative, grad_stage_input) overwrites its last argument, unless that is null.
  template <class FieldBackward>
  void backward(const Tile<Layout>& tile, const Cell* grad_increment, FieldBackward field_backward, Cell* grad_input) {
    const Index state_offset = problem_.get_time_dim() * tile.width;
    for (Index stage = tableau_.get_stage_count() - 1; stage >= 0; --stage) {
      zero_cells<Cell>(workspace_, n_outputs_ * tile.width);
      add_scaled_rows(tableau_.b[stage], grad_increment, tile, workspace_);
      for (Index later_stage = stage + 1; later_stage < tableau_.get_stage_count(); ++later_stage) {
        add_scaled_rows(tableau_.a[later_stage][stage], get_stage_buffer(later_stage) + state_offset, tile, workspace_);
      }
      scale_by_dt(tile, workspace_);
      const bool needs_grad_stage_input = stage > 0 || grad_input;
      field_backward(stage, workspace_.get(), needs_grad_stage_input ? get_stage_buffer(stage) : nullptr);
      if (grad_input) add_cells(get_stage_buffer(stage), problem_.get_input_dim() * tile.width, grad_input);
    }
  }

 private:
  // target += weight * source
  void add_scaled_rows(double weight, const Cell* source, const Tile<Layout>& tile, Cell* target) const {
    if (weight == 0) return;
    assign_cells(target, n_outputs_ * tile.width, [=](Index i) { return target[i] + T(weight) * source[i]; });
  }

  void scale_by_dt(const Tile<Layout>& tile, Cell* rows) const {
    const Cell* dt = tile.dt;
    for (Index row = 0; row < n_outputs_; ++row, rows += tile.width) {
      assign_cells(rows, tile.width, [=](Index i) { return rows[i] * dt[i]; });
    }
  }

  const Problem& problem_;
  const Tableau& tableau_;
  Index n_outputs_, state_rows_, stage_size_;
  Buffer<Cell> stage_buffers_;  // [stage][stage_size_]
  Buffer<Cell> workspace_;      // the stage input in `forward`; the stage derivative's gradient in `backward`
};

}  // namespace fe
