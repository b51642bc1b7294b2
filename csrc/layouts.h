// The two mappings of a tile of samples onto vector lanes, each with its implementation of a linear layer.
//
// Outside the nets, a tile's data is stored as rows of `width` cells, with one row per state dimension, control or
// coefficient. A cell is a vector of samples or a single sample, depending on the layout. Inside a net, a layer's
// activations are a flat array of vectors in the layout's own order.
//
// Both layouts have the same static interface:
//   get_activation_size   the number of vectors in the activations of `neuron_count` neurons
//   copy_from_rows        rows of cells -> activations
//   copy_to_rows          activations -> rows of cells
//   get_packed_size       the number of vectors that pack_weights writes
//   pack_weights          copies a layer's parameters into the format that forward and backward read
//   forward               output = weight * input + bias, then ReLU if `apply_relu`
//   backward              grad_input = transpose(weight) * grad_output
//   scale_directions      multiplies activations of width direction_count * width by factors of width `width`
//   accumulate_gradient   adds the weight and bias gradients to a LayerGradient
#pragma once

#include "gemm.h"
#include "layer_gradient.h"
#include "problem.h"
#include "range.h"

namespace fe {

// The layout for large batches. Activations are [neuron][vector of samples]. Weights are read in place, unpadded.
template <class Scalar> struct SamplesInLanes {
  using T = Scalar;
  using V = Vec<T>;
  using Cell = V;
  static constexpr Index SAMPLES_PER_CELL = LANES<T>;
  static constexpr Index MAX_WIDTH = REGISTER_COUNT == 32 ? 4 : 6;

  static Index get_activation_size(Index neuron_count, Index width) { return neuron_count * width; }

  static void copy_from_rows(const Cell* rows, Index neuron_count, Index width, V* values) {
    for (Index i = 0; i < neuron_count * width; ++i) values[i] = rows[i];
  }

  static void copy_to_rows(const V* values, Index neuron_count, Index width, Cell* rows) {
    copy_from_rows(values, neuron_count, width, rows);
  }

  static Index get_packed_size(const Layer&, bool /*with_backward*/) { return 0; }
  static void pack_weights(const Layer&, const T* /*parameters*/, bool /*with_backward*/, V* /*packed*/) {}

  static void forward(const Layer& layer, const T* parameters, const V* /*packed*/, const V* input, Index width,
                      V* output, bool apply_relu, PrefetchStream* prefetch) {
    const T* weight = parameters + layer.weight_offset;
    const T* bias = layer.has_bias() ? parameters + layer.bias_offset : nullptr;
    run_gemm_sliced<T>({
        .m = layer.n_outputs,
        .k = layer.n_inputs,
        .n = width,
        .a = weight,
        .a_row_stride = layer.n_inputs,
        .a_column_stride = 1,
        .b = input,
        .ldb = width,
        .c = output,
        .ldc = width,
        .row_bias = bias,
        .apply_relu = apply_relu,
        .prefetch = prefetch,
    });
  }

  static void backward(const Layer& layer, const T* parameters, const V* /*packed*/, const V* grad_output, Index width,
                       V* grad_input, PrefetchStream* prefetch) {
    const T* weight = parameters + layer.weight_offset;
    run_gemm_sliced<T>({
        .m = layer.n_inputs,
        .k = layer.n_outputs,
        .n = width,
        .a = weight,
        .a_row_stride = 1,
        .a_column_stride = layer.n_inputs,
        .b = grad_output,
        .ldb = width,
        .c = grad_input,
        .ldc = width,
        .prefetch = prefetch,
    });
  }

  template <int WIDTH = MAX_WIDTH>
  static void scale_directions(const V* factors, Index neuron_count, Index direction_count, Index width, V* values) {
    if constexpr (WIDTH > 1) {
      if (width < WIDTH) return scale_directions<WIDTH - 1>(factors, neuron_count, direction_count, width, values);
    }
    for (Index direction = 0; direction < direction_count; ++direction) {
      for (Index neuron = 0; neuron < neuron_count; ++neuron) {
        V* row = values + (neuron * direction_count + direction) * WIDTH;
    FE_UNROLL for (int cell = 0; cell < WIDTH; ++cell) row[cell] *= factors[neuron * WIDTH + cell];
      }
    }
  }

  static void accumulate_gradient(LayerGradient<T> gradient, const V* input, const V* grad_output, Index width,
                                  V* workspace) {
    const Index sample_count = width * LANES<T>;
    const V* left = gradient.is_transposed() ? input : grad_output;
    const V* right = gradient.is_transposed() ? grad_output : input;
    auto get_ones = [](Index) { return broadcast(T(1)); };
    add_dot_products(get_ones, grad_output, gradient.layer.n_outputs, width, gradient.get_bias_sums());
    // With so few rows, transposing `right` for a GEMM costs more than it saves.
    if (gradient.get_row_count() <= MAX_SMALL_K) {
      for (Index row = 0; row < gradient.get_row_count(); ++row) {
        auto get_left = [=](Index cell) { return left[row * width + cell]; };
        V* row_sums = gradient.sums + row * gradient.get_stride();
        add_dot_products(get_left, right, gradient.get_column_count(), width, row_sums);
      }
      return;
    }
    // Transpose one panel of `right` at a time, so that the transposed copy stays in the L1 cache.
    const Index panel_count = ceil_div(gradient.get_stride(), BLOCK_VECTORS);
    for (Index panel_index = 0; panel_index < panel_count; ++panel_index) {
      const Range panel = Range::get_partition(gradient.get_stride(), panel_index, panel_count);
      const Index first_column = panel.begin * LANES<T>;
      const Index column_count = std::min(panel.size() * LANES<T>, gradient.get_column_count() - first_column);
      transpose_padded(reinterpret_cast<const T*>(right + first_column * width), column_count, sample_count, workspace);
      gradient.add_outer_products(sample_count, reinterpret_cast<const T*>(left), sample_count, 1, workspace, panel);
    }
  }

 private:
  // For each neuron, adds the dot product over all samples of values[neuron][cell] and get_factor(cell) to that
  // neuron's lane of `sums`.
  template <int WIDTH = MAX_WIDTH, class GetFactor>
  static void add_dot_products(GetFactor get_factor, const V* values, Index neuron_count, Index width, V* sums) {
    if constexpr (WIDTH > 1) {
      if (width < WIDTH) return add_dot_products<WIDTH - 1>(get_factor, values, neuron_count, width, sums);
    }
    for (; neuron_count > 0; neuron_count -= LANES<T>, values += LANES<T> * WIDTH) {
      V products[LANES<T>];
    FE_UNROLL for (int i = 0; i < LANES<T>; ++i) {
        products[i] = V{};
        if (i >= neuron_count) continue;
        FE_UNROLL for (int cell = 0; cell < WIDTH; ++cell) products[i] += get_factor(cell) * values[i * WIDTH + cell];
      }
      *sums++ += sum_lanes_per_row<T>(products);
    }
  }
};

// The layout for small batches. Activations are [sample][vector of neurons]. Each kernel call first packs the weights
// into padded rows.
template <class Scalar> struct NeuronsInLanes {
  using T = Scalar;
  using V = Vec<T>;
  using Cell = T;
  static constexpr Index SAMPLES_PER_CELL = 1;
  static constexpr Index MAX_WIDTH = 12;

  static Index get_activation_size(Index neuron_count, Index width) { return width * count_vectors<T>(neuron_count); }

  static void copy_from_rows(const Cell* rows, Index neuron_count, Index width, V* values) {
    const Index stride = count_vectors<T>(neuron_count);
    for (Index sample = 0; sample < width; ++sample) {
      values[(sample + 1) * stride - 1] = V{};  // zero the padding
      for (Index i = 0; i < neuron_count; ++i) {
        reinterpret_cast<T*>(values + sample * stride)[i] = rows[i * width + sample];
      }
    }
  }

  static void copy_to_rows(const V* values, Index neuron_count, Index width, Cell* rows) {
    const Index stride = count_vectors<T>(neuron_count);
    for (Index sample = 0; sample < width; ++sample) {
      for (Index i = 0; i < neuron_count; ++i) {
        rows[i * width + sample] = reinterpret_cast<const T*>(values + sample * stride)[i];
      }
    }
  }

  // A packed layer holds the bias, then the forward matrix, then the backward matrix if `with_backward`.
  static Index get_packed_size(const Layer& layer, bool with_backward) {
    const Index bias_size = count_vectors<T>(layer.n_outputs);
    const Index forward_size = PackedMatrix{layer.n_inputs, layer.n_outputs}.size();
    const Index backward_size = with_backward ? PackedMatrix{layer.n_outputs, layer.n_inputs}.size() : 0;
    return bias_size + forward_size + backward_size;
  }

  static void pack_weights(const Layer& layer, const T* parameters, bool with_backward, V* packed) {
    auto pack_matrix = [&](bool is_transposed, V* target) {
      const auto copy_matrix = is_transposed ? transpose_padded<T> : copy_padded;
      copy_matrix(parameters + layer.weight_offset, layer.n_outputs, layer.n_inputs, target);
    };
    const PackedMatrix forward_matrix{layer.n_inputs, layer.n_outputs};
    const PackedMatrix backward_matrix{layer.n_outputs, layer.n_inputs};
    const Index bias_size = count_vectors<T>(layer.n_outputs);
    if (layer.has_bias()) copy_padded(parameters + layer.bias_offset, 1, layer.n_outputs, packed);
    pack_matrix(!forward_matrix.uses_dot_products(), packed + bias_size);
    if (with_backward) pack_matrix(backward_matrix.uses_dot_products(), packed + bias_size + forward_matrix.size());
  }

  static void forward(const Layer& layer, const T* /*parameters*/, const V* packed, const V* input, Index width,
                      V* output, bool apply_relu, PrefetchStream* /*prefetch*/) {
    const V* bias = layer.has_bias() ? packed : nullptr;
    const V* matrix = packed + count_vectors<T>(layer.n_outputs);
    PackedMatrix{layer.n_inputs, layer.n_outputs}.multiply(matrix, bias, input, width, output, apply_relu);
  }

  static void backward(const Layer& layer, const T* /*parameters*/, const V* packed, const V* grad_output, Index width,
                       V* grad_input, PrefetchStream* /*prefetch*/) {
    const V* matrix = packed + get_packed_size(layer, /*with_backward=*/false);
    PackedMatrix{layer.n_outputs, layer.n_inputs}.multiply(matrix, /*bias=*/nullptr, grad_output, width, grad_input,
                                                           /*apply_relu=*/false);
  }

  static void scale_directions(const V* factors, Index neuron_count, Index direction_count, Index width, V* values) {
    const Index size = get_activation_size(neuron_count, width);
    for (Index direction = 0; direction < direction_count; ++direction, values += size) {
      for (Index i = 0; i < size; ++i) values[i] *= factors[i];
    }
  }

  static void accumulate_gradient(LayerGradient<T> gradient, const V* input, const V* grad_output, Index width,
                                  V* /*workspace*/) {
    const V* left = gradient.is_transposed() ? input : grad_output;
    const V* right = gradient.is_transposed() ? grad_output : input;
    const Index left_sample_stride = count_vectors<T>(gradient.get_row_count()) * LANES<T>;
    const Range all_columns{0, gradient.get_stride()};
    gradient.add_outer_products(width, reinterpret_cast<const T*>(left), 1, left_sample_stride, right, all_columns);
    const Index stride = count_vectors<T>(gradient.layer.n_outputs);
    V* bias_sums = gradient.get_bias_sums();
    for (Index sample = 0; sample < width; ++sample) {
      for (Index i = 0; i < stride; ++i) bias_sums[i] += grad_output[sample * stride + i];
    }
  }

 private:
  // Copies source[row_count][column_count], and zero-pads each row to a whole number of vectors.
  static void copy_padded(const T* source, Index row_count, Index column_count, V* target) {
    const Index stride = count_vectors<T>(column_count);
    for (Index row = 0; row < row_count; ++row) {
      target[(row + 1) * stride - 1] = V{};
      std::memcpy(target + row * stride, source + row * column_count, column_count * sizeof(T));
    }
  }

  // The shape of a packed matrix. It is stored as [input][vector of outputs] for a GEMM or, if it has too few outputs
  // to fill a vector, as [output][vector of inputs] for dot products.
  struct PackedMatrix {
    Index n_inputs, n_outputs;

    bool uses_dot_products() const { return 4 * n_outputs <= LANES<T> && n_inputs >= LANES<T>; }
    Index size() const {
      return uses_dot_products() ? n_outputs * count_vectors<T>(n_inputs) : n_inputs * count_vectors<T>(n_outputs);
    }

    // `bias` may be null.
    FE_INLINE void multiply(const V* matrix, const V* bias, const V* input, Index width, V* output,
                            bool apply_relu) const {
      const Index input_stride = count_vectors<T>(n_inputs);
      const Index output_stride = count_vectors<T>(n_outputs);
      if (!uses_dot_products()) {
        return run_gemm<T>({
            .m = width,
            .k = n_inputs,
            .n = output_stride,
            .a = reinterpret_cast<const T*>(input),
            .a_row_stride = input_stride * LANES<T>,
            .a_column_stride = 1,
            .b = matrix,
            .ldb = output_stride,
            .c = output,
            .ldc = output_stride,
            .addend = bias,
            .ld_addend = 0,
            .apply_relu = apply_relu,
        });
      }
      multiply_by_dot_products(matrix, bias, input, width, output, apply_relu);
    }

    template <int OUTPUTS = std::max(LANES<T> / 4, 1)>
    FE_INLINE void multiply_by_dot_products(const V* matrix, const V* bias, const V* input, Index width, V* output,
                                            bool apply_relu) const {
      if constexpr (OUTPUTS > 1) {
        if (n_outputs < OUTPUTS) {
          return multiply_by_dot_products<OUTPUTS - 1>(matrix, bias, input, width, output, apply_relu);
        }
      }
      const Index stride = count_vectors<T>(n_inputs);
      const Index last = stride - 1;
      // Selects the lanes of the last input vector that are not padding.
      const auto tail_mask = make_lane_indices<T>() < T(n_inputs - last * LANES<T>);
      for (Index sample = 0; sample < width; ++sample, input += stride) {
        V sums[LANES<T>] = {};
        const V tail = tail_mask ? input[last] : V{};
        FE_UNROLL for (int neuron = 0; neuron < OUTPUTS; ++neuron) sums[neuron] = matrix[neuron * stride + last] * tail;
        for (Index i = 0; i < last; ++i) {
          FE_UNROLL for (int neuron = 0; neuron < OUTPUTS; ++neuron) sums[neuron] += matrix[neuron * stride + i] * input[i];
        }
        const V result = sum_lanes_per_row<T>(sums) + (bias ? *bias : V{});
        output[sample] = apply_relu ? Elementary<T>::clamp_min(result, 0) : result;
      }
    }
  };
};

}  // namespace fe
