// Cholesky factorisation and solve for a k x k Gram matrix with a ridge term, in float64.
#pragma once

#include <cmath>
#include <limits>

#include "simd.h"

namespace fe {

// If the factorisation fails with a nonzero `ridge`, it is retried up to `max_retries` times. The ridge starts at the
// rounding error of the Gram matrix and is multiplied by `growth_factor` each time, but is never below `ridge`.
//
// With a zero `ridge`, a Gram matrix G is singular unless G - singular_tolerance * k * epsilon * diag(G) has a factor.
struct RidgePolicy {
  double ridge, growth_factor;
  Index max_retries;
  double singular_tolerance;
};

// Factors gram + ridge I - relative_shift diag(gram) as U'U, and writes U to the upper triangle of `factor`.
// Returns false if a pivot is NaN, negative or within rounding error of zero.
inline bool factor_cholesky(const double* gram, Index k, double ridge, double* factor, double relative_shift = 0) {
  const double relative_tolerance = k * std::numeric_limits<double>::epsilon();
  std::copy_n(gram, k * k, factor);
  for (Index j = 0; j < k; ++j) {
    double* __restrict row = factor + j * k;
    row[j] += ridge - relative_shift * row[j];
    for (Index p = 0; p < j; ++p) {
      const double* previous_row = factor + p * k;
      for (Index i = j; i < k; ++i) row[i] -= previous_row[j] * previous_row[i];
    }
    const double min_pivot = relative_tolerance * (gram[j * k + j] + ridge);
    if (!(row[j] > min_pivot)) return false;
    const double inverse_sqrt_pivot = 1 / std::sqrt(row[j]);
    for (Index i = j; i < k; ++i) row[i] *= inverse_sqrt_pivot;
  }
  return true;
}

// Solves U'U x = b in place: `x` holds b on entry.
inline void solve_cholesky(const double* factor, Index k, double* __restrict x) {
  for (Index j = 0; j < k; ++j) {
    x[j] /= factor[j * k + j];
    for (Index i = j + 1; i < k; ++i) x[i] -= factor[j * k + i] * x[j];
  }
  for (Index j = k - 1; j >= 0; --j) {
    for (Index i = j + 1; i < k; ++i) x[j] -= factor[j * k + i] * x[i];
    x[j] /= factor[j * k + j];
  }
}

// Returns false if every attempt that `policy` allows fails.
inline bool factor_cholesky_with_retries(const double* gram, Index k, RidgePolicy policy, double* factor) {
  if (policy.ridge == 0) {
    const double relative_shift = policy.singular_tolerance * k * std::numeric_limits<double>::epsilon();
    return factor_cholesky(gram, k, 0, factor, relative_shift) && factor_cholesky(gram, k, 0, factor);
  }
  if (factor_cholesky(gram, k, policy.ridge, factor)) return true;
  double retry_ridge = 0;
  for (Index j = 0; j < k; ++j) {
    const double rounding_error = k * std::numeric_limits<double>::epsilon() * gram[j * k + j];
    retry_ridge = std::max(retry_ridge, rounding_error);
  }
  for (Index retry = 0; retry < policy.max_retries; ++retry) {
    if (factor_cholesky(gram, k, std::max(retry_ridge, policy.ridge), factor)) return true;
    retry_ridge *= policy.growth_factor;
  }
  return false;
}

}  // namespace fe
