// The forward and backward kernels for increments and rollouts.
#pragma once

#include <optional>

#include "adaptive.h"
#include "tape.h"
#include "tile_queue.h"

namespace fe {

// Returns the number of output values per sample and step.
inline Index count_result_rows(const Problem& problem) {
  return problem.architecture.get_output_count() * (problem.mix == Mix::none ? problem.n_nets : 1);
}

// For Mix::none, writes the increments to output[sample][output][net]. For a rollout, writes the initial state and the
// state after every `save_every` steps. `tape` may be null.
template <class Layout> void integrate(const Problem& problem, const Schedule& schedule, Operand output,
                                       Index save_every, Tape* tape, InterruptPoller& interrupt) {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;
  const auto activation_layout =
      tape ? ActivationLayout<Layout>(problem, tape->needs_input_grad, schedule.max_width) : ActivationLayout<Layout>();
  const Index row_count = count_result_rows(problem);
  TileQueue queue(schedule, /*allows_stealing=*/true);

  auto process_tiles = [&](WorkerGroup<Layout>& group, Range tiles) {
    Tile<Layout>& tile = group.tile;
    Buffer<Cell> increment(row_count * schedule.max_width);
    std::optional<AdaptiveSolver<Layout>> adaptive_solver;
    if (problem.tableau.is_adaptive()) adaptive_solver.emplace(group, schedule.max_width, /*is_differentiated=*/false);
    while (const auto claimed_tile = queue.claim_tile(tiles)) {
      const Index tile_index = *claimed_tile;
      tile.load_samples(schedule.get_tile_cells(tile_index));
      if (problem.mix != Mix::none) tile.store_rows(tile.x, 0, row_count, output);
      for (Index step = 0; step < problem.n_steps; ++step) {
        if (interrupt.poll()) return;
        if (adaptive_solver) {
          adaptive_solver->integrate_interval(step, interrupt);
        } else {
          tile.load_step(step);
          const auto activations = get_step_activations<T>(tape, problem, activation_layout.size, tile_index, step);
          group.compute_step(activations, increment);
          if (problem.mix != Mix::none) add_cells<Cell>(increment, row_count * tile.width, tile.x);
        }
        if (problem.mix == Mix::none) {
          tile.store_rows(increment, 0, row_count, output);
        } else if ((step + 1) % save_every == 0) {
          tile.store_rows(tile.x, (step + 1) / save_every, row_count, output);
        }
      }
    }
  };
  run_worker_groups(problem, schedule, activation_layout, /*needs_input_grad=*/nullptr, interrupt, process_tiles);
}

// The outputs of the backward pass. Those that are not needed are absent. All except `weight` have one row per sample.
struct Gradients {
  Operand weight, x, controls, coefficients;

  NeedsInputGrad get_needs_input_grad() const { return {bool(weight), bool(x), bool(controls), bool(coefficients)}; }
};

// Overwrites `grad_weight` with the sum of all workers' accumulators.
template <class Layout>
void reduce_weight_gradients(const Problem& problem, const WorkerGroups<Layout>& groups, Operand grad_weight) {
  using T = typename Layout::T;
  const Index n_parameters = problem.architecture.n_parameters;
  const double cycles = problem.n_nets * n_parameters * groups.size();
  const Index worker_count = groups.size() * groups[0]->workers.size();
  parallel_for_each(problem.n_nets, select_thread_count(cycles, worker_count), [&](Index net) {
    T* grad_parameters = grad_weight.data<T>() + net * n_parameters;
    std::fill_n(grad_parameters, n_parameters, T(0));
    for (const auto& group : groups) {
      for (const auto& worker : group->workers) worker.mlp.add_gradient_to(net, grad_parameters);
    }
  });
}

// The activations of a step that is not on `tape`, which may be null, are recomputed from `states`, the output of the
// forward pass. An adaptive rollout is solved again, one tile at a time, and its accepted step sizes are then treated
// as constants.
template <class Layout> void integrate_backward(const Problem& problem, const Schedule& schedule, Operand states,
                                                Operand grad_output, Tape* tape, const Gradients& gradients,
                                                InterruptPoller& interrupt) {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;
  const NeedsInputGrad needs_input_grad = gradients.get_needs_input_grad();
  const ActivationLayout<Layout> activation_layout(problem, tape ? tape->needs_input_grad : needs_input_grad,
                                                   schedule.max_width);
  const bool is_rollout = problem.mix != Mix::none;
  const Index row_count = count_result_rows(problem);
  const Index coefficient_count = problem.coefficient_rows * problem.n_nets;
  const Index net_stride = problem.tableau.get_stage_count() * activation_layout.size;
  const Index max_width = schedule.max_width;
  TileQueue queue(schedule, /*allows_stealing=*/!needs_input_grad.weight);

  auto process_tiles = [&](WorkerGroup<Layout>& group, Range tiles) {
    Tile<Layout>& tile = group.tile;
    // The gradient of the current step's result: the next state in a rollout, and otherwise the increments.
    Buffer<Cell> grad_result(row_count * max_width);
    // The gradient of the current step's [time, state, control], through its increment only.
    Buffer<Cell> grad_input(problem.get_input_dim() * max_width);
    Buffer<Cell> grad_controls(problem.control_dim * max_width);
    Buffer<Cell> grad_coefficients(needs_input_grad.coefficients ? coefficient_count * max_width : 0);
    // The mixed field needs the activations of all nets at once. Otherwise each worker needs those of one net.
    const Index recomputed_net_count = problem.mix == Mix::field ? problem.n_nets : schedule.workers_per_group;
    Buffer<Vec<T>> recomputed_activations(tape && tape->is_complete(problem) ? 0 : recomputed_net_count * net_stride);
    std::optional<AdaptiveSolver<Layout>> adaptive_solver;
    if (problem.tableau.is_adaptive()) adaptive_solver.emplace(group, max_width, /*is_differentiated=*/true);

    while (const auto claimed_tile = queue.claim_tile(tiles)) {
      const Index tile_index = *claimed_tile;
      tile.load_samples(schedule.get_tile_cells(tile_index));
      Cell* grad_state = grad_input + problem.get_time_dim() * tile.width;
      auto backpropagate_step = [&](Index step) {
        auto activations = get_step_activations<T>(tape, problem, activation_layout.size, tile_index, step);
        const bool recompute = !activations.data;
        if (recompute) activations = {recomputed_activations, activation_layout.size, net_stride};
        if (recompute && is_rollout && !adaptive_solver) tile.load_rows(states, step, row_count, tile.x);
        const bool needs_grad_input = step > 0 || adaptive_solver || needs_input_grad.includes_x_or_controls();
        group.compute_step_backward(grad_result, activations, recompute, needs_grad_input ? grad_input.get() : nullptr,
                                    grad_coefficients);
        if (!needs_grad_input) return;
        const Cell* grad_step_controls = grad_state + problem.state_dim * tile.width;
        add_cells<Cell>(grad_step_controls, problem.control_dim * tile.width, grad_controls);
        if (is_rollout) add_cells<Cell>(grad_state, row_count * tile.width, grad_result);
      };

      if (adaptive_solver) {
        for (Index step = 0; step < problem.n_steps; ++step) adaptive_solver->integrate_interval(step, interrupt);
      }
      if (needs_input_grad.coefficients) zero_cells<Cell>(grad_coefficients, coefficient_count * tile.width);
      const Index last_output_index = is_rollout ? problem.n_steps : 0;
      tile.load_rows(grad_output, last_output_index, row_count, grad_result, /*zero_padding=*/true);
      for (Index step = problem.n_steps - 1; step >= 0; --step) {
        if (interrupt.poll()) return;
        tile.load_step(step);
        zero_cells<Cell>(grad_controls, problem.control_dim * tile.width);
        if (adaptive_solver) {
          while (adaptive_solver->restore_previous_step(step)) backpropagate_step(step);
        } else {
          backpropagate_step(step);
        }
        tile.store_rows(grad_controls, step, problem.control_dim, gradients.controls);
        if (is_rollout) {
          // The state at the start of this step is also an output. grad_state is free to serve as a temporary.
          tile.load_rows(grad_output, step, row_count, grad_state, /*zero_padding=*/true);
          add_cells<Cell>(grad_state, row_count * tile.width, grad_result);
        }
      }
      tile.store_rows(is_rollout ? grad_result : grad_state, 0, problem.state_dim, gradients.x);
      tile.store_rows(grad_coefficients, 0, coefficient_count, gradients.coefficients);
    }
  };
  const auto groups =
      run_worker_groups(problem, schedule, activation_layout, &needs_input_grad, interrupt, process_tiles);
  if (needs_input_grad.weight && !interrupt.is_interrupted())
    reduce_weight_gradients(problem, groups, gradients.weight);
}

}  // namespace fe
