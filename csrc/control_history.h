// Delayed copies of held controls, as fe_fast/data/history.py defines them.
#pragma once

#include "simd.h"

namespace fe {

// Each row of `values` is held from its time to the next. The first row also counts as held before its time.
template <class T> struct HeldControls {
  const double* times;  // [row_count + 1]
  const T* values;      // [row_count][control_dim]
  Index row_count, control_dim;

  // Writes the mean control from `lower` to `upper`, or the control at `lower` if they are equal.
  void compute_mean(double lower, double upper, T* mean) const {
    const Index first_row = std::upper_bound(times + 1, times + row_count, lower) - (times + 1);
    for (Index i = 0; i < control_dim; ++i) {
      // The first control, plus each later change times the fraction of the interval that follows it.
      double sum = values[first_row * control_dim + i];
      for (Index row = first_row + 1; row < row_count && times[row] < upper; ++row) {
        const double change = double(values[row * control_dim + i]) - values[(row - 1) * control_dim + i];
        sum += change * (upper - times[row]) / (upper - lower);
      }
      mean[i] = T(sum);
    }
  }

  // Writes [delay_count + 1][control_dim]: the control of `row`, then its mean over that row for each delay.
  void append_history(Index row, Index delay_count, double interval, T* target) const {
    std::copy_n(values + row * control_dim, control_dim, target);
    for (Index index = 1; index <= delay_count; ++index) {
      compute_mean(times[row] - index * interval, times[row + 1] - index * interval, target + index * control_dim);
    }
  }
};

}  // namespace fe
