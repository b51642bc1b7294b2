// The kernel for increments and rollouts with forward tangents.
#pragma once

#include "integrate.h"
#include "tangent_worker.h"

namespace fe {

// Takes steps with tangents on the tile and the threads of a WorkerGroup.
template <class Layout> class TangentGroup {
  using Cell = typename Layout::Cell;

 public:
  TangentTile<Layout> tangent_tile;

  TangentGroup(WorkerGroup<Layout>& group, const Seeds& seeds, const TangentPlan& plan, Index max_width)
      : tangent_tile(group.tile, seeds, max_width), group_(group), plan_(plan), step_(tangent_tile, max_width) {
    workers_.reserve(group.workers.size());
    for (Worker<Layout>& worker : group.workers) {
      workers_.emplace_back(worker, tangent_tile, plan, group.activation_layout, max_width);
    }
  }

  // Like WorkerGroup::compute_step.
  void compute_step(Cell* result, Cell* result_tangents) {
    const Mix mix = group_.tile.problem.mix;
    if (mix == Mix::none) {
      for_each_worker([=](TangentWorker<Layout>& worker) { worker.compute_net_increments(result, result_tangents); });
    } else if (mix == Mix::step) {
      for_each_worker([](TangentWorker<Layout>& worker) { worker.compute_net_increments(nullptr, nullptr); });
      reduce_partial_sums(result, result_tangents);
    } else {
      step_.forward([this](auto... arguments) { this->compute_field(arguments...); }, result, result_tangents);
    }
  }

 private:
  void compute_field(const Cell* input, const Cell* input_tangents, Cell* derivative, Cell* derivative_tangents) {
    if (group_.physics) group_.physics->evaluate_jacobian(input);
    for_each_worker([=](TangentWorker<Layout>& worker) { worker.compute_mixed_field(input, input_tangents); });
    reduce_partial_sums(derivative, derivative_tangents);
    if (!group_.physics) return;
    group_.physics->add_values_and_tangents(input_tangents, tangent_tile.seeds.tangent_count, plan_.active_inputs,
                                            derivative, derivative_tangents);
  }

  template <class Function> void for_each_worker(Function function) {
    group_.team.run_task([function, all_workers = workers_.data()](Index index) { function(all_workers[index]); });
  }

  // Sums in worker order, so that the result does not depend on which thread ran which worker.
  void reduce_partial_sums(Cell* total, Cell* total_tangents) const {
    const Index size = group_.tile.problem.state_dim * group_.tile.width;
    const Index tangent_size = size * tangent_tile.seeds.tangent_count;
    copy_cells<Cell>(workers_[0].partial_sum, size, total);
    copy_cells<Cell>(workers_[0].partial_tangents, tangent_size, total_tangents);
    for (size_t index = 1; index < workers_.size(); ++index) {
      add_cells<Cell>(workers_[index].partial_sum, size, total);
      add_cells<Cell>(workers_[index].partial_tangents, tangent_size, total_tangents);
    }
  }

  WorkerGroup<Layout>& group_;
  const TangentPlan& plan_;
  TangentStep<Layout> step_;  // for the mixed field
  std::vector<TangentWorker<Layout>> workers_;
};

// Writes `output` like `integrate`, and its tangents, which have one more axis, to `output_tangents`. An adaptive
// tableau solves each interval first, and then repeats the accepted steps with tangents.
template <class Layout> void integrate_tangents(const Problem& problem, const Schedule& schedule, const Seeds& seeds,
                                                const TangentPlan& plan, Operand output, Operand output_tangents,
                                                Index save_every, InterruptPoller& interrupt) {
  using Cell = typename Layout::Cell;
  const Index max_width = schedule.max_width;
  // As for a weight gradient, so that ReLU nets too save their activations and not only the signs.
  const ActivationLayout<Layout> activation_layout(problem, {true, true, false, false}, max_width);
  const NeedsInputGrad needs_input_grad{false, true, false, false};
  const bool is_adaptive = problem.tableau.is_adaptive();
  const bool runs_backward = is_adaptive || plan.mode == TangentMode::reverse_jacobian;
  const Index row_count = count_result_rows(problem);
  const Index tangent_row_count = row_count * seeds.tangent_count;
  TileQueue queue(schedule, /*allows_stealing=*/true);

  auto process_tiles = [&](WorkerGroup<Layout>& group, Range tiles) {
    Tile<Layout>& tile = group.tile;
    TangentGroup<Layout> tangent_group(group, seeds, plan, max_width);
    TangentTile<Layout>& tangent_tile = tangent_group.tangent_tile;
    Buffer<Cell> increment(row_count * max_width);
    Buffer<Cell> increment_tangents(tangent_row_count * max_width);
    std::optional<AdaptiveSolver<Layout>> adaptive_solver;
    if (is_adaptive) adaptive_solver.emplace(group, max_width, /*is_differentiated=*/true);

    auto store_results = [&](const Cell* values, const Cell* tangents, Index index) {
      tile.store_rows(values, index, row_count, output);
      tile.store_rows(tangents, index, tangent_row_count, output_tangents);
    };
    auto take_step = [&] {
      tangent_group.compute_step(increment, increment_tangents);
      if (problem.mix == Mix::none) return;
      add_cells<Cell>(increment, row_count * tile.width, tile.x);
      add_cells<Cell>(increment_tangents, tangent_row_count * tile.width, tangent_tile.x);
    };
    while (const auto tile_index = queue.claim_tile(tiles)) {
      tile.load_samples(schedule.get_tile_cells(*tile_index));
      tangent_tile.load_samples();
      if (problem.mix != Mix::none) store_results(tile.x, tangent_tile.x, 0);
      for (Index step = 0; step < problem.n_steps; ++step) {
        if (interrupt.poll()) return;
        tangent_tile.load_step(step);
        if (adaptive_solver) {
          adaptive_solver->integrate_interval(step, interrupt);
          adaptive_solver->replay_steps(take_step);
        } else {
          tile.load_step(step);
          take_step();
        }
        if (problem.mix == Mix::none) {
          store_results(increment, increment_tangents, 0);
        } else if ((step + 1) % save_every == 0) {
          store_results(tile.x, tangent_tile.x, (step + 1) / save_every);
        }
      }
    }
  };
  run_worker_groups(problem, schedule, activation_layout, runs_backward ? &needs_input_grad : nullptr, interrupt,
                    process_tiles);
}

}  // namespace fe
