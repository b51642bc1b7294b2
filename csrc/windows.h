// Covers one system's recording with windows, as fe_fast/data/windows.py does.
#pragma once

#include <cmath>
#include <vector>

#include "range.h"

namespace fe {

struct WindowSize {
  double duration;
  Index overlap;    // the number of windows that start within one duration
  Index min_steps;  // unless the segment ends before
};

struct Window {
  Index first_row, last_row;
  Index segment_start;  // the first row after the last gap
  Index first_point;    // the index, among all windows' predicted points, of the one after first_row

  Index get_step_count() const { return last_row - first_row; }
  Range get_points() const { return {first_point, first_point + get_step_count()}; }
};

// `dt` is indexed by row, and is 0 at the end of each segment, and so at the last of `rows`.
template <class T> std::vector<Window> cover_with_windows(const T* dt, Range rows, WindowSize size, double tolerance) {
  std::vector<double> elapsed_times(rows.size() + 1);
  for (Index index = 0; index < rows.size(); ++index) {
    elapsed_times[index + 1] = elapsed_times[index] + dt[rows.begin + index];
  }
  auto get_time = [&](Index row) { return elapsed_times[row - rows.begin]; };

  std::vector<Window> windows;
  Index segment_start = rows.begin, point_count = 0;
  auto get_slot = [&](Index row) {
    return std::floor((get_time(row) - get_time(segment_start)) * size.overlap / size.duration + tolerance);
  };
  for (Index row = rows.begin; row < rows.end; ++row) {
    if (dt[row] == 0) {
      segment_start = row + 1;
      continue;
    }
    if (row > segment_start && get_slot(row) == get_slot(row - 1)) continue;
    // A window reaches at least to the start of the next one.
    const double end_time = get_time(row) + size.duration * (1 + tolerance), slot = get_slot(row);
    Index last_row = row + 1;
    while (dt[last_row] > 0 &&
           (get_time(last_row + 1) < end_time || last_row - row < size.min_steps || get_slot(last_row) == slot)) {
      ++last_row;
    }
    windows.push_back({row, last_row, segment_start, point_count});
    point_count += last_row - row;
  }
  return windows;
}

// Returns the weight of each predicted point. A window counts as at most `points_per_window` independent points, and
// the windows that hold a step share its weight.
inline std::vector<double> weigh_points(const std::vector<Window>& windows, Range rows, Index points_per_window) {
  std::vector<Index> coverage(rows.size());
  for (const Window& window : windows) {
    for (Index row = window.first_row; row < window.last_row; ++row) ++coverage[row - rows.begin];
  }
  std::vector<double> weights;
  for (const Window& window : windows) {
    const bool is_long = window.get_step_count() > points_per_window;
    const double scale = is_long ? double(points_per_window) / window.get_step_count() : 1;
    auto get_weight = [&](Index row) { return row < window.last_row ? scale / coverage[row - rows.begin] : 0; };
    for (Index row = window.first_row; row < window.last_row; ++row) {
      weights.push_back(is_long ? (get_weight(row) + get_weight(row + 1)) / 2 : get_weight(row));  // trapezoidal rule
    }
  }
  return weights;
}

}  // namespace fe
