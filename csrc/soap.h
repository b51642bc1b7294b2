// One step of SOAP for one layer of one net. fe_fast/training/soap.py has the definition in torch.
#pragma once

#include <cmath>

#include "buffer.h"
#include "gemm.h"
#include "problem.h"

namespace fe {

struct SoapConstants {
  double momentum_decay, decay;  // the second is that of the variances and covariances
  double noise_floor, min_denominator, max_direction;
  double learning_rate, weight_factor, bias_correction;
};

// For a layer with m outputs and n - 1 inputs, whose bias is the last column of its matrix.
template <class T> struct SoapArrays {
  const T* weight;  // this and `gradient` are all parameters of the net
  const T* gradient;
  const T* bases;     // left[m][m] and right[n][n], with eigenvectors as columns
  const T* averages;  // left_covariance[m][m], right_covariance[n][n], momentum[m][n] and variance[m][n]
  T* updated_weight;
  T* updated_averages;
};

// A matrix whose rows are zero-padded to whole vectors, as the GEMM needs for B and C.
template <class T> class PaddedMatrix {
 public:
  PaddedMatrix(Index row_count, Index column_count)
      : row_count(row_count),
        column_count(column_count),
        row_vectors(count_vectors<T>(column_count)),
        vectors_(row_count * row_vectors) {
    for (Index row = 1; row <= row_count; ++row) vectors_.get()[row * row_vectors - 1] = Vec<T>{};
  }

  const Index row_count, column_count, row_vectors;

  Vec<T>* get_vectors() const { return vectors_; }
  T* get_row(Index row) const { return reinterpret_cast<T*>(get_vectors() + row * row_vectors); }
  Index get_row_stride() const { return row_vectors * LANES<T>; }

  void load(const T* dense) {
    for (Index row = 0; row < row_count; ++row) std::copy_n(dense + row * column_count, column_count, get_row(row));
  }

  // Sets this matrix to A B.
  void multiply(const T* a, Index a_row_stride, Index a_column_stride, const PaddedMatrix& b) {
    run_gemm_sliced(GemmParams<T>{.m = row_count,
                                  .k = b.row_count,
                                  .n = row_vectors,
                                  .a = a,
                                  .a_row_stride = a_row_stride,
                                  .a_column_stride = a_column_stride,
                                  .b = b.get_vectors(),
                                  .ldb = row_vectors,
                                  .c = get_vectors(),
                                  .ldc = row_vectors});
  }
  void multiply(const PaddedMatrix& a, const PaddedMatrix& b) { multiply(a.get_row(0), a.get_row_stride(), 1, b); }

  // Writes the moving average of this matrix to `average`, which is dense like `previous`.
  void update_average(const T* previous, T decay, T* average) const {
    for (Index row = 0; row < row_count; ++row) {
      const T* values = get_row(row);
      const Index offset = row * column_count;
#pragma omp simd
      for (Index j = 0; j < column_count; ++j) {
        average[offset + j] = previous[offset + j] + (1 - decay) * (values[j] - previous[offset + j]);
      }
    }
  }

 private:
  Buffer<Vec<T>> vectors_;
};

template <class T>
void take_soap_step(const Layer& layer, const SoapConstants& constants, const SoapArrays<T>& arrays) {
  const Index m = layer.n_outputs;
  const Index n = layer.n_inputs + 1;
  const T* gradient = arrays.gradient;
  const T* left = arrays.bases;
  const T* right = left + m * m;
  Index average_offset = 0;
  // Updates the next of the averages with `values`, and returns it.
  auto update_next_average = [&](const PaddedMatrix<T>& values, T decay) {
    T* average = arrays.updated_averages + average_offset;
    values.update_average(arrays.averages + average_offset, decay, average);
    average_offset += values.row_count * values.column_count;
    return average;
  };
  PaddedMatrix<T> matrix(m, n), half_rotated(m, n), denominator(m, n), basis(n, n);
  // Sets `result`, which may be `matrix`, to transpose(left) matrix right.
  auto rotate_matrix = [&](PaddedMatrix<T>& result) {
    half_rotated.multiply(left, 1, m, matrix);
    result.multiply(half_rotated, basis);
  };

  for (Index row = 0; row < m; ++row) {
    std::copy_n(gradient + layer.weight_offset + row * (n - 1), n - 1, matrix.get_row(row));
    matrix.get_row(row)[n - 1] = gradient[layer.bias_offset + row];
  }

  // The padding becomes rows of zeros, which add nothing to the product.
  PaddedMatrix<T> transposed(matrix.get_row_stride(), m), left_product(m, m);
  transpose_padded(matrix.get_row(0), m, matrix.get_row_stride(), transposed.get_vectors());
  left_product.multiply(matrix, transposed);
  update_next_average(left_product, constants.decay);
  PaddedMatrix<T> right_product(n, n);
  right_product.multiply(matrix.get_row(0), 1, matrix.get_row_stride(), matrix);
  update_next_average(right_product, constants.decay);
  const T* momentum = update_next_average(matrix, constants.momentum_decay);

  basis.load(right);
  rotate_matrix(denominator);
  const Index vector_count = m * matrix.row_vectors;
  Vec<T>* denominators = denominator.get_vectors();
  for (Index i = 0; i < vector_count; ++i) denominators[i] *= denominators[i];
  const T* variance = update_next_average(denominator, constants.decay);
  T max_variance = 0;
#pragma omp simd reduction(max : max_variance)
  for (Index i = 0; i < m * n; ++i) max_variance = variance[i] > max_variance ? variance[i] : max_variance;
  const T floor = T(constants.noise_floor) * std::sqrt(max_variance) + T(constants.min_denominator);
  denominator.load(variance);

  matrix.load(momentum);
  rotate_matrix(matrix);
  T* values = matrix.get_row(0);
  const T* variances = denominator.get_row(0);
  const T bias_correction = constants.bias_correction;
#pragma omp simd
  for (Index i = 0; i < vector_count * LANES<T>; ++i) values[i] *= bias_correction / (std::sqrt(variances[i]) + floor);
  const T limit = constants.max_direction;
  Vec<T>* vectors = matrix.get_vectors();
  for (Index i = 0; i < vector_count; ++i) {
    vectors[i] = Elementary<T>::clamp_max(Elementary<T>::clamp_min(vectors[i], -limit), limit);
  }

  half_rotated.multiply(left, m, 1, matrix);
  transpose_padded(right, n, n, basis.get_vectors());
  matrix.multiply(half_rotated, basis);
  const T learning_rate = constants.learning_rate;
  const T weight_factor = constants.weight_factor;
  auto update_weight = [&](Index index, T direction) {
    arrays.updated_weight[index] = (arrays.weight[index] - learning_rate * direction) * weight_factor;
  };
  for (Index row = 0; row < m; ++row) {
    const T* directions = matrix.get_row(row);
    const Index offset = layer.weight_offset + row * (n - 1);
#pragma omp simd
    for (Index j = 0; j < n - 1; ++j) update_weight(offset + j, directions[j]);
    update_weight(layer.bias_offset + row, directions[n - 1]);
  }
}

}  // namespace fe
