// Products of one net's Jacobian, or of its transpose, with several directions, in either layout.
#pragma once

#include "cell_ops.h"
#include "mlp.h"
#include "tangent_plan.h"

namespace fe {

// A narrow tile takes several directions through each layer at once, as if they were more samples.
template <class Layout> class MlpTangents {
  using T = typename Layout::T;
  using V = Vec<T>;
  using Cell = typename Layout::Cell;

 public:
  // `activation_layout` must have SaveMode::activations. In reverse mode, `mlp` must be packed for backward.
  MlpTangents(const Architecture& architecture, const Mlp<Layout>& mlp, Range nets,
              const ActivationLayout<Layout>& activation_layout, const TangentPlan& plan)
      : architecture_(architecture),
        mlp_(mlp),
        nets_(nets),
        activation_layout_(activation_layout),
        plan_(plan),
        is_transposed_(plan.mode == TangentMode::reverse_jacobian) {
    Index max_neurons = architecture.get_feature_count();
    for (const Layer& layer : architecture.layers) max_neurons = std::max(max_neurons, layer.n_outputs);
    for (Buffer<V>& workspace : workspaces_) {
      workspace = Buffer<V>(Layout::get_activation_size(max_neurons, Layout::MAX_WIDTH));
    }
    rows_ = Buffer<Cell>(std::max(get_source_rows(), get_result_rows()) * Layout::MAX_WIDTH);
    if (plan.mode != TangentMode::direct) gather_unit_products();
  }

  // `directions` and `result` are [row][direction_count][width]. Only TangentMode::direct reads `directions`; those of
  // the other modes are unit vectors. `saved` comes from Mlp::forward, and is overwritten.
  void multiply(Index net, V* saved, const Cell* directions, Index width, Cell* result) {
    for (Index index = 1; index < get_layer_count(); ++index) {
      const Index count = Layout::get_activation_size(architecture_.layers[index].n_inputs, width);
      convert_to_derivatives<T>(architecture_.activation, saved + activation_layout_.derivative_offsets[index], count);
    }
    const Index row_size = plan_.direction_count * width;
    const Index pass_count = ceil_div(plan_.direction_count, Layout::MAX_WIDTH / width);
    for (Index pass = 0; pass < pass_count; ++pass) {
      const Range range = Range::get_partition(plan_.direction_count, pass, pass_count);
      const Index pass_width = range.size() * width;
      if (plan_.mode == TangentMode::direct) {
        for (Index row = 0; row < get_source_rows(); ++row) {
          copy_cells<Cell>(directions + row * row_size + range.begin * width, pass_width, rows_ + row * pass_width);
        }
        Layout::copy_from_rows(rows_, get_source_rows(), pass_width, workspaces_[0]);
      } else {
        scale_unit_products(net, range, get_derivatives(saved, 1), width, workspaces_[0]);
      }
      const V* products = run_pass(net, saved, range.size(), width);
      Layout::copy_to_rows(products, get_result_rows(), pass_width, pass_count == 1 ? result : rows_);
      for (Index row = 0; pass_count > 1 && row < get_result_rows(); ++row) {
        copy_cells<Cell>(rows_ + row * pass_width, pass_width, result + row * row_size + range.begin * width);
      }
    }
  }

 private:
  Index get_source_rows() const {
    return is_transposed_ ? architecture_.get_output_count() : architecture_.get_feature_count();
  }
  Index get_result_rows() const {
    return is_transposed_ ? architecture_.get_feature_count() : architecture_.get_output_count();
  }
  Index get_layer_count() const { return architecture_.layers.size(); }

  // A position counts layers in the order of a pass.
  Index get_layer_index(Index position) const { return is_transposed_ ? get_layer_count() - 1 - position : position; }
  Index count_source_neurons(Index position) const {
    const Layer& layer = architecture_.layers[get_layer_index(position)];
    return is_transposed_ ? layer.n_outputs : layer.n_inputs;
  }

  // Returns those of the activation before the layer at `position`.
  const V* get_derivatives(const V* saved, Index position) const {
    return saved + activation_layout_.derivative_offsets[get_layer_index(position) + is_transposed_];
  }

  // The first layer's product with a unit vector is a column of its weight or, in reverse mode, a row.
  void gather_unit_products() {
    const Layer& layer = architecture_.layers[get_layer_index(0)];
    const Index neuron_count = count_source_neurons(1), stride = count_vectors<T>(neuron_count);
    const Index unit_stride = is_transposed_ ? layer.n_inputs : 1, neuron_stride = is_transposed_ ? 1 : layer.n_inputs;
    unit_products_ = Buffer<V>(nets_.size() * plan_.direction_count * stride);
    V* target = unit_products_;
    for (Index net = nets_.begin; net < nets_.end; ++net) {
      for (const Index unit : is_transposed_ ? plan_.active_outputs : plan_.active_features) {
        const T* source = mlp_.get_parameters(net) + layer.weight_offset + unit * unit_stride;
        target[stride - 1] = V{};
        for (Index i = 0; i < neuron_count; ++i) reinterpret_cast<T*>(target)[i] = source[i * neuron_stride];
        target += stride;
      }
    }
  }

  // Writes the second layer's input for the unit vectors in `directions`.
  void scale_unit_products(Index net, Range directions, const V* derivatives, Index width, V* values) const {
    const Index neuron_count = count_source_neurons(1), stride = count_vectors<T>(neuron_count);
    const Index direction_count = directions.size();
    const V* products = unit_products_ + ((net - nets_.begin) * plan_.direction_count + directions.begin) * stride;
    for (Index direction = 0; direction < direction_count; ++direction, products += stride) {
      if constexpr (Layout::SAMPLES_PER_CELL == 1) {
        for (Index sample = 0; sample < width; ++sample, values += stride) {
          for (Index i = 0; i < stride; ++i) values[i] = products[i] * derivatives[sample * stride + i];
        }
      } else {
        scale_rows(reinterpret_cast<const T*>(products), derivatives, neuron_count, width, values + direction * width,
                   direction_count * width);
      }
    }
  }

  // target[row * target_stride + cell] = factors[row] * rows[row][cell]
  template <int WIDTH = Layout::MAX_WIDTH> static void scale_rows(const T* factors, const V* rows, Index row_count,
                                                                  Index width, V* target, Index target_stride) {
    if constexpr (WIDTH > 1) {
      if (width < WIDTH) return scale_rows<WIDTH - 1>(factors, rows, row_count, width, target, target_stride);
    }
    for (Index row = 0; row < row_count; ++row, rows += WIDTH, target += target_stride) {
      const V factor = broadcast(factors[row]);
    FE_UNROLL for (int cell = 0; cell < WIDTH; ++cell) target[cell] = factor * rows[cell];
    }
  }

  // Takes the values in the first workspace through the remaining layers, and returns the workspace with the result.
  const V* run_pass(Index net, const V* saved, Index direction_count, Index width) {
    const Index pass_width = direction_count * width;
    const Index first_position = plan_.mode == TangentMode::direct ? 0 : 1;
    const T* parameters = mlp_.get_parameters(net);
    V* values = workspaces_[0];
    V* products = workspaces_[1];
    for (Index position = first_position; position < get_layer_count(); ++position) {
      const Index index = get_layer_index(position);
      Layer layer = architecture_.layers[index];
      layer.bias_offset = -1;
      if (position > first_position) {
        Layout::scale_directions(get_derivatives(saved, position), count_source_neurons(position), direction_count,
                                 width, values);
      }
      const V* packed = mlp_.get_packed_weights(net, index);
      if (is_transposed_) {
        Layout::backward(layer, parameters, packed, values, pass_width, products, /*prefetch=*/nullptr);
      } else {
        Layout::forward(layer, parameters, packed, values, pass_width, products, /*apply_relu=*/false,
                        /*prefetch=*/nullptr);
      }
      std::swap(values, products);
    }
    return values;
  }

  const Architecture& architecture_;
  const Mlp<Layout>& mlp_;
  Range nets_;
  const ActivationLayout<Layout>& activation_layout_;
  const TangentPlan& plan_;
  bool is_transposed_;
  Buffer<V> unit_products_;  // [net][direction][vector of neurons]
  Buffer<V> workspaces_[2];  // the layers alternate between them
  Buffer<Cell> rows_;        // [row][directions of one pass][width]
};

}  // namespace fe
