// Selects the layout and the division of work among threads, from an approximate cost model in CPU cycles.
#pragma once

#include "layouts.h"

namespace fe {

// The approximate amount of work that amortises the cost of waking one thread.
constexpr double MIN_CYCLES_PER_THREAD = 20e3;

inline Index select_thread_count(double cycles, Index max_threads) {
  return Index(std::clamp(cycles / MIN_CYCLES_PER_THREAD, 1.0, double(max_threads)));
}

// At least one of group_count and workers_per_group is 1.
struct Schedule {
  bool samples_in_lanes;    // selects SamplesInLanes or NeuronsInLanes
  Index group_count;        // threads that process separate tiles
  Index workers_per_group;  // threads that process the same tile, each with a range of the nets
  Index cell_count;         // in the whole batch
  Index tile_count;         // a multiple of group_count
  Index max_width;          // cells in the widest tile

  // Each tile has base_width cells or one more. The wide tiles are distributed evenly over the groups to balance the
  // load, and come first within each group.
  Range get_tile_cells(Index tile_index) const {
    const Index base_width = cell_count / tile_count;
    const Index wide_tile_count = cell_count % tile_count;
    const Index tiles_per_group = tile_count / group_count;
    const Index group_index = tile_index / tiles_per_group;
    const Index index_in_group = tile_index % tiles_per_group;
    const Range wide_tiles = Range::get_partition(wide_tile_count, group_index, group_count);
    const Index begin = tile_index * base_width + wide_tiles.begin + std::min(index_in_group, wide_tiles.size());
    const bool is_wide = index_in_group < wide_tiles.size();
    return {begin, begin + base_width + is_wide};
  }
};

// Returns the schedule with the lowest estimated cost, among two layouts and two ways to divide the work.
// `direction_count` is the number of tangent passes that follow each evaluation of a net.
template <class T> Schedule select_schedule(const Problem& problem, Index max_threads, Index direction_count) {
  constexpr double CYCLES_PER_SYNC = 1500;
  constexpr double CYCLES_PER_RESULT_BYTE = 1;
  constexpr double CYCLES_PER_LAYER = 50;
  constexpr double CYCLES_PER_PACKED_WEIGHT = 0.4;
  // Threads in lockstep all wait for the slowest, so require a clear gain before splitting by nets.
  constexpr double LOCKSTEP_PENALTY = 1.05;
  constexpr size_t MAX_PACKED_NET_BYTES = 1 << 20;
  const Architecture& architecture = problem.architecture;
  const double activation_cycles = architecture.activation == Activation::relu ? 1 : 8;
  const double evaluation_count = double(problem.n_steps) * problem.tableau.get_stage_count();
  const double sync_count = problem.mix == Mix::field ? evaluation_count : problem.n_steps;

  Schedule best_schedule{};
  double best_cycles = std::numeric_limits<double>::infinity();
  for (bool samples_in_lanes : {true, false}) {
    const Index cell_count = samples_in_lanes ? count_vectors<T>(problem.batch_size) : problem.batch_size;
    const Index max_width = samples_in_lanes ? SamplesInLanes<T>::MAX_WIDTH : NeuronsInLanes<T>::MAX_WIDTH;
    if (!samples_in_lanes && cell_count > 2 * max_width * max_threads) continue;
    // Packed matrices are read by column, which is slow if a net does not fit in the cache.
    if (!samples_in_lanes && architecture.n_parameters * sizeof(T) > MAX_PACKED_NET_BYTES) continue;

    // The cost of one evaluation of one net.
    double cycles_per_cell = 0;
    double cycles_per_tile = 0;
    for (const Layer& layer : architecture.layers) {
      const double output_vectors = samples_in_lanes ? layer.n_outputs : count_vectors<T>(layer.n_outputs);
      cycles_per_cell += output_vectors * (layer.n_inputs / 2.0 + activation_cycles);
      cycles_per_cell += direction_count * output_vectors * (layer.n_inputs / 2.0 + 1);
      const double weight_load_cycles = output_vectors * layer.n_inputs * (samples_in_lanes ? 0.15 : 0.6);
      cycles_per_tile += CYCLES_PER_LAYER + weight_load_cycles;
    }
    const double packing_cycles = samples_in_lanes ? 0 : CYCLES_PER_PACKED_WEIGHT * architecture.n_parameters;
    const double batch_cycles = cell_count * cycles_per_cell + cycles_per_tile;
    const double serial_cycles = problem.n_nets * (evaluation_count * batch_cycles + packing_cycles);
    const Index thread_count = select_thread_count(serial_cycles, max_threads);

    for (bool split_by_nets : {false, true}) {
      const Index group_count = split_by_nets ? 1 : std::min(thread_count, cell_count);
      const Index workers_per_group = split_by_nets ? std::min(thread_count, problem.n_nets) : 1;
      const Index cells_per_group = ceil_div(cell_count, group_count);
      const Index tiles_per_group = ceil_div(cells_per_group, max_width);
      const double cycles_per_evaluation = cells_per_group * cycles_per_cell + tiles_per_group * cycles_per_tile;
      const double cycles_per_net = evaluation_count * cycles_per_evaluation + packing_cycles;
      // The leader reads the other workers' results: every net's increment for Mix::none, and else one sum each.
      const Index result_count = problem.mix == Mix::none ? problem.n_nets : workers_per_group;
      const double result_bytes =
          double(problem.batch_size) * architecture.get_output_count() * result_count * sizeof(T);
      const double cycles_per_round = tiles_per_group * CYCLES_PER_SYNC + result_bytes * CYCLES_PER_RESULT_BYTE;
      const double sync_cycles = workers_per_group > 1 ? sync_count * cycles_per_round : 0;
      const Index nets_per_worker = ceil_div(problem.n_nets, workers_per_group);
      const double cycles =
          nets_per_worker * cycles_per_net * (workers_per_group > 1 ? LOCKSTEP_PENALTY : 1) + sync_cycles;
      if (cycles >= best_cycles) continue;
      best_cycles = cycles;
      const Index tile_count = tiles_per_group * group_count;
      best_schedule = {
          .samples_in_lanes = samples_in_lanes,
          .group_count = group_count,
          .workers_per_group = workers_per_group,
          .cell_count = cell_count,
          .tile_count = tile_count,
          .max_width = ceil_div(cell_count, tile_count),
      };
    }
  }
  return best_schedule;
}

}  // namespace fe
