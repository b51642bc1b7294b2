// A tile of samples, stored as rows of cells, with loads from and stores to the caller's arrays.
#pragma once

#include "buffer.h"
#include "problem.h"
#include "range.h"

namespace fe {

template <class Layout> struct Tile {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;

  const Problem& problem;
  Range samples{};            // indices into the batch
  Index width = 0;            // cells per row
  Buffer<Cell> x;             // [state_dim][width]
  Buffer<Cell> dt;            // [width]
  Buffer<Cell> start_time;    // [time_dim][width]
  Buffer<Cell> controls;      // [control_dim][width]
  Buffer<Cell> coefficients;  // [coefficient_rows][n_nets][width]

  Tile(const Problem& problem, Index max_width)
      : problem(problem),
        x(problem.state_dim * max_width),
        dt(max_width),
        start_time(problem.get_time_dim() * max_width),
        controls(problem.control_dim * max_width),
        coefficients(problem.coefficient_rows * problem.n_nets * max_width) {}

  // Returns the number of scalars per row, including padding.
  Index get_lane_count() const { return width * Layout::SAMPLES_PER_CELL; }

  T& get_element(Cell* rows, Index row, Index lane) const {
    return reinterpret_cast<T*>(rows)[row * get_lane_count() + lane];
  }

  // Selects the samples in `cells`, and loads their initial states and coefficients.
  void load_samples(Range cells) {
    width = cells.size();
    samples.begin = cells.begin * Layout::SAMPLES_PER_CELL;
    samples.end = std::min(cells.end * Layout::SAMPLES_PER_CELL, problem.batch_size);
    load_rows(problem.x, 0, problem.state_dim, x);
    load_rows(problem.coefficients, 0, problem.coefficient_rows * problem.n_nets, coefficients);
  }

  void load_step(Index step) {
    if (problem.dt) {
      load_rows(problem.dt, step, 1, dt);
    } else {
      std::fill_n(dt.get(), width, Cell{} + 1);
    }
    load_rows(problem.start_time, step, problem.get_time_dim(), start_time);
    load_rows(problem.controls, step, problem.control_dim, controls);
  }

  // Returns the offset of the row for (output, net) in `coefficients`, or in any array of the same shape.
  Index get_coefficient_offset(Index output, Index net) const {
    const Index coefficient_row = problem.coefficient_rows > 1 ? output : 0;
    return (coefficient_row * problem.n_nets + net) * width;
  }

  // Copies source[sample][step][row] to target[row][sample]. Padding lanes repeat the last sample, so they are finite
  // whenever it is. Gradients set `zero_padding`, so that padding lanes add nothing to the weight gradient.
  void load_rows(Operand source, Index step, Index row_count, Cell* target, bool zero_padding = false) const {
    const Index sample_count = samples.size();
    const Index lane_count = get_lane_count();
    for (Index row = 0; row < row_count; ++row) {
      const T* source_values = source.data<T>() + samples.begin * source.stride + step * row_count + row;
      T* lanes = reinterpret_cast<T*>(target) + row * lane_count;
      const Index distinct_count = source.stride ? sample_count : 1;
      for (Index lane = 0; lane < distinct_count; ++lane) lanes[lane] = source_values[lane * source.stride];
      const T padding = zero_padding ? T(0) : lanes[distinct_count - 1];
      for (Index lane = distinct_count; lane < lane_count; ++lane) lanes[lane] = padding;
    }
  }

  // Copies source[row][sample] to target[sample][step][row]. Does nothing if `target` is absent.
  void store_rows(const Cell* source, Index step, Index row_count, Operand target) const {
    if (!target) return;
    const Index lane_count = get_lane_count();
    for (Index lane = 0; lane < samples.size(); ++lane) {
      T* target_values = target.data<T>() + (samples.begin + lane) * target.stride + step * row_count;
      for (Index row = 0; row < row_count; ++row) {
        target_values[row] = reinterpret_cast<const T*>(source)[row * lane_count + lane];
      }
    }
  }
};

}  // namespace fe
