// The tape: the activations that a forward pass saves for its backward pass.
#pragma once

#include "saved_activations.h"
#include "schedule.h"

namespace fe {

// The header of the tape. The saved activations follow it in memory, as [group][record][net][stage]. A record holds one
// step of one tile. Each group's tiles are in order, and its steps beyond `records_per_group` are not saved.
struct alignas(CACHE_LINE_BYTES) Tape {
  Schedule schedule;
  NeedsInputGrad needs_input_grad;
  Index records_per_group;
  Index byte_count;  // including this header; 0 if no tape should be kept

  bool is_complete(const Problem& problem) const {
    return records_per_group * schedule.group_count == schedule.tile_count * problem.n_steps;
  }
};

// Returns the header of the largest tape of at most `max_bytes`.
template <class Layout>
Tape plan_tape(const Problem& problem, const Schedule& schedule, NeedsInputGrad needs_input_grad, Index max_bytes) {
  // A tape that holds less of the call than this saves too little time to be worth its memory.
  constexpr double MIN_SAVED_FRACTION = 0.25;
  const Index evaluation_size = ActivationLayout<Layout>(problem, needs_input_grad, schedule.max_width).size;
  // The size of one record in every group.
  const Index record_bytes =
      schedule.group_count * problem.n_nets * problem.tableau.get_stage_count() * evaluation_size * VECTOR_BYTES;
  const Index steps_per_group = schedule.tile_count / schedule.group_count * problem.n_steps;
  const Index capacity = (max_bytes - Index(sizeof(Tape))) / std::max<Index>(record_bytes, 1);
  const Index records_per_group = std::min(capacity, steps_per_group);
  if (records_per_group < MIN_SAVED_FRACTION * steps_per_group) return {schedule, needs_input_grad, 0, 0};
  return {schedule, needs_input_grad, records_per_group, Index(sizeof(Tape)) + records_per_group * record_bytes};
}

// Returns an empty view if `tape` is null or does not hold this step.
template <class T> StepActivations<T> get_step_activations(Tape* tape, const Problem& problem, Index evaluation_size,
                                                           Index tile_index, Index step) {
  if (!tape) return {};
  const Index tiles_per_group = tape->schedule.tile_count / tape->schedule.group_count;
  const Index index_in_group = tile_index % tiles_per_group * problem.n_steps + step;
  if (index_in_group >= tape->records_per_group) return {};
  const Index record_index = tile_index / tiles_per_group * tape->records_per_group + index_in_group;
  const Index net_stride = problem.tableau.get_stage_count() * evaluation_size;
  Vec<T>* data = reinterpret_cast<Vec<T>*>(tape + 1);
  return {data + record_index * problem.n_nets * net_stride, evaluation_size, net_stride};
}

}  // namespace fe
