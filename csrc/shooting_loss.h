// The default multiple-shooting loss and its gradient, in one pass.
#pragma once

#include <cmath>
#include <limits>

#include "simd.h"

namespace fe {

// Returns the sum of fit_weight * error^2 + gap_scale * gap_weight * |error|, where error = prediction - target, or
// infinity if that sum is NaN. `predictions`, `targets` and `grad_predictions` are [row_count][state_dim], and the two
// weight arrays are [row_count].
template <class T> T compute_shooting_loss(Index row_count, Index state_dim, const T* predictions, const T* targets,
                                           const T* fit_weights, const T* gap_weights, T gap_scale,
                                           T* grad_predictions) {
  double loss = 0;
  for (Index row = 0, i = 0; row < row_count; ++row) {
    for (Index dim = 0; dim < state_dim; ++dim, ++i) {
      const T error = predictions[i] - targets[i];
      const T weighted_error = fit_weights[row] * error;
      const T gap_weight = gap_scale * gap_weights[row];
      const T sign = T((error > 0) - (error < 0));
      const T loss_per_error = weighted_error + gap_weight * sign;
      loss += loss_per_error * error;
      grad_predictions[i] = loss_per_error + weighted_error;
    }
  }
  return std::isnan(loss) ? std::numeric_limits<T>::infinity() : T(loss);
}

}  // namespace fe
