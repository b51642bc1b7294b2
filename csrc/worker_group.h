// The workers that integrate one tile together, and the parallel loop that assigns tiles to groups of workers.
#pragma once

#include "physics.h"
#include "schedule.h"
#include "thread_team.h"
#include "worker.h"

namespace fe {

template <class Layout> class WorkerGroup {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;

 public:
  Tile<Layout> tile;
  RungeKutta<Layout> runge_kutta;  // for the mixed field
  ThreadTeam team;
  std::vector<Worker<Layout>> workers;
  const ActivationLayout<Layout>& activation_layout;
  std::optional<PhysicsEvaluator<Layout>> physics;

  // `needs_input_grad` is null for a forward-only call.
  WorkerGroup(const Problem& problem, const Schedule& schedule, const ActivationLayout<Layout>& activation_layout,
              const NeedsInputGrad* needs_input_grad)
      : tile(problem, schedule.max_width),
        runge_kutta(problem, schedule.max_width),
        team(schedule.workers_per_group),
        activation_layout(activation_layout),
        problem_(problem) {
    const bool is_differentiated = activation_layout.save_mode != SaveMode::nothing;
    if (problem.physics) physics.emplace(tile, schedule.max_width, is_differentiated);
    workers.reserve(schedule.workers_per_group);
    for (Index index = 0; index < schedule.workers_per_group; ++index) {
      const Range nets = Range::get_partition(problem.n_nets, index, schedule.workers_per_group);
      workers.emplace_back(problem, tile, activation_layout, nets, schedule.max_width, needs_input_grad);
      team.set_result_address(index, workers.back().partial_sum);
    }
  }

  // Evaluates the mixed field at input = [time, state, control].
  FE_INLINE void compute_field(const Cell* input, StepActivations<T> activations, Index stage, Cell* derivative) {
    if (physics) physics->evaluate_values(input);
    for_each_worker([=](Worker<Layout>& worker) { worker.compute_mixed_field(input, activations, stage); }, input);
    reduce_partial_sums(problem_.state_dim, derivative);
    if (physics) physics->add_values(derivative);
  }

  // Overwrites `grad_input` and accumulates into `grad_coefficients`. Either may be null.
  void compute_field_backward(const Cell* grad_derivative, StepActivations<T> activations, Index stage,
                              Cell* grad_input, Cell* grad_coefficients, bool with_grad_weight) {
    if (physics && grad_input) {
      const Vec<T>* saved_input = activations.get_saved(0, stage) + activation_layout.unmapped_input_offset;
      physics->evaluate_jacobian(reinterpret_cast<const Cell*>(saved_input));
    }
    for_each_worker(
        [=](Worker<Layout>& worker) {
          worker.compute_mixed_field_backward(grad_derivative, activations, stage,
                                              grad_input ? worker.partial_sum.get() : nullptr, grad_coefficients,
                                              with_grad_weight);
        },
        grad_derivative);
    if (!grad_input) return;
    reduce_partial_sums(problem_.get_input_dim(), grad_input);
    if (physics) physics->add_backward(grad_derivative, grad_input);
  }

  // Takes one Runge-Kutta step of the mixed field, evaluating only the stages in `stages`.
  void compute_field_step(StepActivations<T> activations, Range stages, Cell* increment) {
    auto evaluate_field = [&](Index stage, const Cell* input, Cell* stage_derivative) {
      compute_field(input, activations, stage, stage_derivative);
    };
    runge_kutta.forward(tile, evaluate_field, increment, stages);
  }

  // Writes the increment of the state to `result` or, for Mix::none, the increment of every net.
  void compute_step(StepActivations<T> activations, Cell* result) {
    if (problem_.mix == Mix::field) {
      return compute_field_step(activations, {0, problem_.tableau.get_stage_count()}, result);
    }
    Cell* net_increments = problem_.mix == Mix::none ? result : nullptr;
    for_each_worker([=](Worker<Layout>& worker) { worker.compute_net_increments(activations, net_increments); },
                    tile.x);
    if (!net_increments) reduce_partial_sums(problem_.state_dim, result);
  }

  // Overwrites `grad_input` and accumulates into `grad_coefficients`. Either may be null.
  // If `recompute`, repeats the forward step to fill `activations`.
  void compute_step_backward(const Cell* grad_output, StepActivations<T> activations, bool recompute, Cell* grad_input,
                             Cell* grad_coefficients) {
    if (problem_.mix != Mix::field) {
      for_each_worker([=](Worker<Layout>& worker) {
        StepActivations<T> worker_activations = activations;
        if (recompute) {
          // A net's activations are consumed immediately, so all nets of a worker reuse the same memory.
          const Index worker_index = &worker - workers.data();
          worker_activations.data += worker_index * activations.net_stride;
          worker_activations.net_stride = 0;
        }
        worker.compute_net_increments_backward(grad_output, worker_activations, recompute, grad_input != nullptr,
                                               grad_coefficients);
      });
      if (grad_input) reduce_partial_sums(problem_.get_input_dim(), grad_input);
      return;
    }
    if (recompute) compute_step(activations, workers[0].partial_sum);  // the increment is discarded
    if (grad_input) zero_cells(grad_input, problem_.get_input_dim() * tile.width);
    auto field_backward = [&](Index stage, const Cell* grad_stage_derivative, Cell* grad_stage_input) {
      compute_field_backward(grad_stage_derivative, activations, stage, grad_stage_input, grad_coefficients,
                             /*with_grad_weight=*/true);
    };
    runge_kutta.backward(tile, grad_output, field_backward, grad_input);
  }

  // Calls function(worker) for each worker on the team's threads, and returns when all calls have finished.
  // `input_address` is as for ThreadTeam::run_task.
  template <class Function> void for_each_worker(Function function, const void* input_address = nullptr) {
    team.run_task([function, all_workers = workers.data()](Index index) { function(all_workers[index]); },
                  input_address);
  }

 private:
  // Sums in worker order, so that the result does not depend on which thread ran which worker.
  void reduce_partial_sums(Index row_count, Cell* total) const {
    copy_cells<Cell>(workers[0].partial_sum, row_count * tile.width, total);
    for (size_t index = 1; index < workers.size(); ++index) {
      add_cells<Cell>(workers[index].partial_sum, row_count * tile.width, total);
    }
  }

  const Problem& problem_;
};

template <class Layout> using WorkerGroups = std::vector<std::unique_ptr<WorkerGroup<Layout>>>;

// Calls process_tiles(group, tile_range) for each group in parallel. Returns the groups, which hold the accumulated
// weight gradients.
template <class Layout, class Function>
WorkerGroups<Layout> run_worker_groups(const Problem& problem, const Schedule& schedule,
                                       const ActivationLayout<Layout>& activation_layout,
                                       const NeedsInputGrad* needs_input_grad, InterruptPoller& interrupt,
                                       Function process_tiles) {
  WorkerGroups<Layout> groups(schedule.group_count);
  for (auto& group : groups) {
    group = std::make_unique<WorkerGroup<Layout>>(problem, schedule, activation_layout, needs_input_grad);
  }
  parallel_for_each(schedule.group_count, schedule.group_count, [&](Index group_index) {
    WorkerGroup<Layout>& group = *groups[group_index];
    group.team.run_leader(interrupt, [&] {
      if (group.workers[0].mlp.needs_initialization()) {
        group.for_each_worker([](Worker<Layout>& worker) { worker.mlp.initialize_buffers(); });
      }
      process_tiles(group, Range::get_partition(schedule.tile_count, group_index, schedule.group_count));
    });
  });
  return groups;
}

}  // namespace fe
