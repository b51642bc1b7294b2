// The accumulator for one linear layer's weight and bias gradients.
#pragma once

#include "gemm.h"
#include "problem.h"
#include "range.h"

namespace fe {

// A view of `sums`, which holds the weight gradient followed by the bias gradient. Rows are padded to whole vectors.
// The weight gradient is [n_outputs][n_inputs], or its transpose if that needs less padding.
template <class T> struct LayerGradient {
  const Layer& layer;
  Vec<T>* sums;

  bool is_transposed() const {
    return layer.n_inputs * count_vectors<T>(layer.n_outputs) < layer.n_outputs * count_vectors<T>(layer.n_inputs);
  }
  Index get_row_count() const { return is_transposed() ? layer.n_inputs : layer.n_outputs; }
  Index get_column_count() const { return is_transposed() ? layer.n_outputs : layer.n_inputs; }
  // The stride and the size count vectors.
  Index get_stride() const { return count_vectors<T>(get_column_count()); }
  Index size() const { return get_row_count() * get_stride() + count_vectors<T>(layer.n_outputs); }
  Vec<T>* get_bias_sums() const { return sums + get_row_count() * get_stride(); }

  // Adds one outer product per sample to the column vectors in `panel`.
  // `left` has one scalar per row and sample, and `right` is [sample_count][panel.size()].
  void add_outer_products(Index sample_count, const T* left, Index left_row_stride, Index left_sample_stride,
                          const Vec<T>* right, Range panel) const {
    Vec<T>* panel_sums = sums + panel.begin;
    run_gemm<T>({
        .m = get_row_count(),
        .k = sample_count,
        .n = panel.size(),
        .a = left,
        .a_row_stride = left_row_stride,
        .a_column_stride = left_sample_stride,
        .b = right,
        .ldb = panel.size(),
        .c = panel_sums,
        .ldc = get_stride(),
        .addend = panel_sums,
        .ld_addend = get_stride(),
    });
  }

  // Adds the sums to `grad_parameters`, which has the unpadded layout of one net's parameters.
  void add_to(T* grad_parameters) const {
    const T* scalars = reinterpret_cast<const T*>(sums);
    const Index scalar_stride = get_stride() * LANES<T>;
    const Index n_inputs = layer.n_inputs;
    for (Index output = 0; output < layer.n_outputs; ++output) {
      T* grad_row = grad_parameters + layer.weight_offset + output * n_inputs;
      if (is_transposed()) {
        for (Index input = 0; input < n_inputs; ++input) grad_row[input] += scalars[input * scalar_stride + output];
      } else {
        for (Index input = 0; input < n_inputs; ++input) grad_row[input] += scalars[output * scalar_stride + input];
      }
      if (layer.has_bias()) {
        grad_parameters[layer.bias_offset + output] += scalars[get_row_count() * scalar_stride + output];
      }
    }
  }
};

}  // namespace fe
