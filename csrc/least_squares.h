// Batched ridge regression by Cholesky factorisation, and its implicit backward pass. Both compute in float64 for any
// input type. G is the feature matrix of one system, y its targets, W its diagonal weights and c its solution.
#pragma once

#include <cmath>
#include <vector>

#include "buffer.h"
#include "cholesky.h"
#include "gemm.h"
#include "parallel_for.h"
#include "schedule.h"

namespace fe {

// A system is one batch entry or, with per_dim, one dimension of a batch entry. A row is one equation of a system.
template <class T> struct Regression {
  Index batch_size, n_points, n_dims;
  Index k;  // unknowns per system
  bool per_dim;
  const T* features;  // [batch_size][n_points][n_dims][k]
  const T* targets;   // [batch_size][n_points][n_dims]
  const T* weights;   // [batch_size][n_points], or null

  Index get_system_count() const { return per_dim ? batch_size * n_dims : batch_size; }
  Index get_row_count() const { return per_dim ? n_points : n_points * n_dims; }

  // Row r of a system has the index get_first_index(system) + r * get_index_stride() in `targets`.
  Index get_first_index(Index system) const {
    if (!per_dim) return system * get_row_count();
    const Index batch_index = system / n_dims;
    const Index dim = system % n_dims;
    return batch_index * n_points * n_dims + dim;
  }
  Index get_index_stride() const { return per_dim ? n_dims : 1; }
  double get_weight(Index index) const { return weights ? weights[index / n_dims] : 1; }

  // The backward pass reads, for each system, the upper Cholesky factor [k][k] followed by the solution [k].
  Index get_factor_size() const { return (k + 1) * k; }
};

// Overwrites sums[k + 1][count_vectors(k)] with the lower triangle of G'WG and, in the last row, y'WG. Both are summed
// over `rows` only.
template <class T>
void compute_normal_equations(const Regression<T>& problem, Index system, Range rows, Vec<double>* sums) {
  constexpr Index CHUNK_ROWS = 64;
  const Index k = problem.k;
  const Index sums_stride = count_vectors<double>(k);
  const Index chunk_stride = count_vectors<double>(k + 1);
  const Index first_index = problem.get_first_index(system);
  const Index index_stride = problem.get_index_stride();
  // Each row of the chunk is sqrt(weight) * [features, target], zero-padded to whole vectors.
  Buffer<Vec<double>> chunk(CHUNK_ROWS * chunk_stride);
  double* chunk_scalars = reinterpret_cast<double*>(chunk.get());
  std::fill_n(sums, (k + 1) * sums_stride, Vec<double>{});
  for (Index row = rows.begin; row < rows.end;) {
    Index chunk_row_count = 0;
    for (; row < rows.end && chunk_row_count < CHUNK_ROWS; ++row) {
      const Index index = first_index + row * index_stride;
      const double weight = problem.get_weight(index);
      if (weight == 0) continue;  // the row is ignored even if it holds NaN or infinity
      const double sqrt_weight = problem.weights ? std::sqrt(weight) : 1;
      chunk[(chunk_row_count + 1) * chunk_stride - 1] = Vec<double>{};
      double* __restrict chunk_row = chunk_scalars + chunk_row_count * chunk_stride * LANES<double>;
      ++chunk_row_count;
      const T* features = problem.features + index * k;
      for (Index j = 0; j < k; ++j) chunk_row[j] = sqrt_weight * features[j];
      chunk_row[k] = sqrt_weight * problem.targets[index];
    }
    // sums += transpose(chunk) * chunk, in panels of columns that start at the diagonal.
    for (Index column = 0; column < sums_stride; column += BLOCK_VECTORS) {
      const Index first_row = column * LANES<double>;
      Vec<double>* panel_sums = sums + first_row * sums_stride + column;
      run_gemm<double>({
          .m = k + 1 - first_row,
          .k = chunk_row_count,
          .n = std::min<Index>(BLOCK_VECTORS, sums_stride - column),
          .a = chunk_scalars + first_row,
          .a_row_stride = 1,
          .a_column_stride = chunk_stride * LANES<double>,
          .b = chunk + column,
          .ldb = chunk_stride,
          .c = panel_sums,
          .ldc = sums_stride,
          .addend = panel_sums,
          .ld_addend = sums_stride,
      });
    }
  }
}

struct RegressionSchedule {
  Index thread_count;
  Index slice_count;  // ranges of rows per system; above 1 only if there are fewer systems than threads
};

template <class T>
RegressionSchedule select_regression_schedule(const Regression<T>& problem, double cycles_per_row, Index max_threads) {
  const double cycles = problem.get_system_count() * (problem.get_row_count() + problem.k) * cycles_per_row;
  const Index thread_count = select_thread_count(cycles, max_threads);
  return {thread_count, ceil_div(thread_count, problem.get_system_count())};
}

// Writes coefficients[system][k], which are NaN for a system whose factorisation fails. Also writes
// factors[system][get_factor_size()] and grams[system][k][k], each unless it is null.
template <class T> void solve_least_squares(const Regression<T>& problem, RidgePolicy policy, Index max_threads,
                                            T* coefficients, double* factors, T* grams) {
  const Index k = problem.k;
  const Index sums_stride = count_vectors<double>(k);
  const Index sums_size = (k + 1) * sums_stride;
  const double cycles_per_row = 10 + sums_size / 3.0;
  const RegressionSchedule schedule = select_regression_schedule(problem, cycles_per_row, max_threads);
  const Index slice_count = schedule.slice_count;
  // [system][slice][sums_size]
  Buffer<Vec<double>> slice_sums(slice_count > 1 ? problem.get_system_count() * slice_count * sums_size : 0);
  if (slice_count > 1) {
    parallel_for_each(problem.get_system_count() * slice_count, schedule.thread_count, [&](Index task) {
      const Range rows = Range::get_partition(problem.get_row_count(), task % slice_count, slice_count);
      compute_normal_equations(problem, task / slice_count, rows, slice_sums + task * sums_size);
    });
  }

  parallel_for_each(problem.get_system_count(), schedule.thread_count, [&](Index system) {
    Buffer<Vec<double>> unsliced_sums(slice_count > 1 ? 0 : sums_size);
    Vec<double>* sums = slice_count > 1 ? slice_sums + system * slice_count * sums_size : unsliced_sums;
    if (slice_count == 1) compute_normal_equations(problem, system, {0, problem.get_row_count()}, sums);
    for (Index slice = 1; slice < slice_count; ++slice) {
      for (Index i = 0; i < sums_size; ++i) sums[i] += sums[slice * sums_size + i];
    }

    // The Gram matrix, followed by space for the factor and the solution in case `factors` is null.
    Buffer<double> gram(k * k + problem.get_factor_size());
    double* factor = factors ? factors + system * problem.get_factor_size() : gram + k * k;
    double* solution = factor + k * k;
    auto get_sum = [&](Index i, Index j) { return reinterpret_cast<const double*>(sums + i * sums_stride)[j]; };
    for (Index i = 0; i < k; ++i) {
      for (Index j = 0; j <= i; ++j) gram[i * k + j] = gram[j * k + i] = get_sum(i, j);
      solution[i] = get_sum(k, i);
    }
    if (factor_cholesky_with_retries(gram, k, policy, factor)) {
      solve_cholesky(factor, k, solution);
    } else {
      std::fill_n(factor, problem.get_factor_size(), NAN);  // includes the solution
    }
    std::copy_n(solution, k, coefficients + system * k);
    if (grams) std::copy_n(gram.get(), k * k, grams + system * k * k);
  });
}

// With adjoint = (G'WG + ridge I)^-1 grad_output, a row with features g, target y and weight w has the gradients
//   grad_y = w dot(g, adjoint)
//   grad_g = w (y - dot(g, c)) adjoint - grad_y c
// `grad_features` and `grad_targets` may each be null.
template <class T> void solve_least_squares_backward(const Regression<T>& problem, const double* factors,
                                                     const T* grad_output, Index max_threads, T* grad_features,
                                                     T* grad_targets) {
  const Index k = problem.k;
  const double cycles_per_row = 20.0 + k;
  const RegressionSchedule schedule = select_regression_schedule(problem, cycles_per_row, max_threads);
  const Index slice_count = schedule.slice_count;
  parallel_for_each(problem.get_system_count() * slice_count, schedule.thread_count, [&](Index task) {
    const Index system = task / slice_count;
    const double* factor = factors + system * problem.get_factor_size();
    const double* solution = factor + k * k;
    std::vector<double> adjoint(grad_output + system * k, grad_output + (system + 1) * k);
    solve_cholesky(factor, k, adjoint.data());
    const Range rows = Range::get_partition(problem.get_row_count(), task % slice_count, slice_count);
    const Index first_index = problem.get_first_index(system);
    const Index index_stride = problem.get_index_stride();
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index index = first_index + row * index_stride;
      const T* features = problem.features + index * k;
      const double weight = problem.get_weight(index);
      double prediction = 0;
      double adjoint_dot = 0;
#pragma omp simd reduction(+ : prediction, adjoint_dot) simdlen(8)
      for (Index j = 0; j < k; ++j) {
        prediction += features[j] * solution[j];
        adjoint_dot += features[j] * adjoint[j];
      }
      const double grad_y = weight == 0 ? 0 : weight * adjoint_dot;
      const double weighted_residual = weight == 0 ? 0 : weight * (problem.targets[index] - prediction);
      if (grad_targets) grad_targets[index] = T(grad_y);
      if (!grad_features) continue;
#pragma omp simd simdlen(8)
      for (Index j = 0; j < k; ++j) {
        grad_features[index * k + j] = T(weighted_residual * adjoint[j] - grad_y * solution[j]);
      }
    }
  });
}

}  // namespace fe
