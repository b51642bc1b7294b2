// A worker's nets with tangents, evaluated as one mixed field or stepped separately.
#pragma once

#include "mlp_tangents.h"
#include "tangent_step.h"
#include "worker.h"

namespace fe {

// The nets' `response` is [output][column][width]. In TangentMode::direct its columns are the outputs' tangents.
// Otherwise they are the Jacobian's columns for the active features.
template <class Layout> class alignas(CACHE_LINE_BYTES) TangentWorker {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;

 public:
  Buffer<Cell> partial_sum, partial_tangents;  // this worker's terms of sums over all nets

  TangentWorker(Worker<Layout>& worker, const TangentTile<Layout>& tangent_tile, const TangentPlan& plan,
                const ActivationLayout<Layout>& activation_layout, Index max_width)
      : worker_(worker),
        tangent_tile_(tangent_tile),
        tile_(tangent_tile.tile),
        problem_(tile_.problem),
        plan_(plan),
        tangent_count_(tangent_tile.seeds.tangent_count),
        output_count_(problem_.architecture.get_output_count()),
        column_count_(plan.mode == TangentMode::direct ? tangent_count_ : plan.active_features.size()),
        mlp_tangents_(problem_.architecture, worker.mlp, worker.nets, activation_layout, plan),
        step_(tangent_tile, max_width),
        saved_(activation_layout.size) {
    const Index feature_count = problem_.architecture.get_feature_count();
    const Index row_count = std::max(feature_count, output_count_);
    for (Buffer<Cell>* buffer : {&partial_sum, &net_output_, &increment_, &feature_derivatives_}) {
      *buffer = Buffer<Cell>(row_count * max_width);
    }
    for (Buffer<Cell>* buffer : {&partial_tangents, &increment_tangents_, &feature_tangents_, &products_}) {
      *buffer = Buffer<Cell>(row_count * tangent_count_ * max_width);
    }
    response_ = Buffer<Cell>(output_count_ * column_count_ * max_width);
  }

  // Writes the sum over this worker's nets of coefficient[net] * net(input), and its tangents, to the partial sums.
  void compute_mixed_field(const Cell* input, const Cell* input_tangents) {
    const Cell* features = worker_.compute_features(input, /*saved=*/nullptr);
    const Cell* feature_tangents = compute_feature_tangents(input, input_tangents);
    zero_partial_sums();
    zero_response();
    for (Index net = worker_.nets.begin; net < worker_.nets.end; ++net) {
      evaluate_net(net, features, feature_tangents, net_output_);
      add_to_response(net, /*is_weighted=*/bool(problem_.coefficients));
      add_weighted_values(net, net_output_);
    }
    add_response_tangents(feature_tangents, partial_tangents);
  }

  // Takes one Runge-Kutta step per net. Writes the increments to net_increments[output][net] and their tangents to
  // net_tangents[output][net] or, if those are null, their weighted sums to the partial sums.
  void compute_net_increments(Cell* net_increments, Cell* net_tangents) {
    const Index width = tile_.width;
    const Index row_size = tangent_tile_.get_row_size();
    zero_partial_sums();
    for (Index net = worker_.nets.begin; net < worker_.nets.end; ++net) {
      compute_net_increment(net);
      if (!net_increments) add_weighted_values(net, increment_);
      for (Index output = 0; output < output_count_; ++output) {
        const Cell* tangents = increment_tangents_ + output * row_size;
        if (net_increments) {
          const Index row = output * problem_.n_nets + net;
          copy_cells<Cell>(increment_ + output * width, width, net_increments + row * width);
          copy_cells(tangents, row_size, net_tangents + row * row_size);
        } else if (problem_.coefficients) {
          add_row_products(get_coefficient(output, net), tangents, tangent_count_, width,
                           partial_tangents + output * row_size);
        } else {
          add_cells(tangents, row_size, partial_tangents + output * row_size);
        }
      }
    }
  }

 private:
  const Cell* get_coefficient(Index output, Index net) const {
    return tile_.coefficients + tile_.get_coefficient_offset(output, net);
  }

  void zero_partial_sums() {
    zero_cells<Cell>(partial_sum, output_count_ * tile_.width);
    zero_cells<Cell>(partial_tangents, output_count_ * tangent_tile_.get_row_size());
  }

  void zero_response() { zero_cells<Cell>(response_, output_count_ * column_count_ * tile_.width); }

  const Cell* compute_feature_tangents(const Cell* input, const Cell* input_tangents) {
    const std::vector<Feature>& input_map = problem_.architecture.input_map;
    if (input_map.empty()) return input_tangents;
    differentiate_input_map(input_map, reinterpret_cast<const T*>(input), tile_.get_lane_count(),
                            reinterpret_cast<T*>(feature_derivatives_.get()));
    const Index row_size = tangent_tile_.get_row_size();
    zero_cells<Cell>(feature_tangents_, input_map.size() * row_size);
    for (const Index feature : plan_.active_features) {
      add_row_products<Cell>(feature_derivatives_ + feature * tile_.width,
                             input_tangents + input_map[feature].input_index * row_size, tangent_count_, tile_.width,
                             feature_tangents_ + feature * row_size);
    }
    return feature_tangents_;
  }

  // Writes the net's `output`, and its products with the plan's directions to `products_`.
  void evaluate_net(Index net, const Cell* features, const Cell* feature_tangents, Cell* output) {
    worker_.mlp.forward(net, features, tile_.width, saved_, /*next_saved=*/nullptr, output);
    mlp_tangents_.multiply(net, saved_, feature_tangents, tile_.width, products_);
  }

  // response += products_, times the net's coefficient if `is_weighted`
  void add_to_response(Index net, bool is_weighted) {
    const Index width = tile_.width;
    for (size_t index = 0; index < plan_.active_outputs.size(); ++index) {
      const Index output = plan_.active_outputs[index];
      auto add_columns = [&](const Cell* source, Index first_column, Index count) {
        Cell* target = response_ + (output * column_count_ + first_column) * width;
        if (!is_weighted) return add_cells(source, count * width, target);
        add_row_products(get_coefficient(output, net), source, count, width, target);
      };
      if (plan_.mode != TangentMode::reverse_jacobian) {
        add_columns(products_ + output * column_count_ * width, 0, column_count_);
        continue;
      }
      for (Index column = 0; column < column_count_; ++column) {
        add_columns(products_ + (plan_.active_features[column] * plan_.direction_count + index) * width, column, 1);
      }
    }
  }

  // Adds the outputs' tangents that follow from the response to `target`.
  void add_response_tangents(const Cell* feature_tangents, Cell* target) const {
    const Index row_size = tangent_tile_.get_row_size();
    if (plan_.mode == TangentMode::direct) return add_cells<Cell>(response_, output_count_ * row_size, target);
    for (const Index output : plan_.active_outputs) {
      for (Index column = 0; column < column_count_; ++column) {
        add_row_products<Cell>(response_ + (output * column_count_ + column) * tile_.width,
                               feature_tangents + plan_.active_features[column] * row_size, tangent_count_, tile_.width,
                               target + output * row_size);
      }
    }
  }

  // Adds coefficient[net] * rows to `partial_sum`, and the coefficient's tangents times rows to `partial_tangents`.
  void add_weighted_values(Index net, const Cell* rows) {
    worker_.add_weighted_rows(net, rows, partial_sum);
    if (!tangent_tile_.coefficients) return;
    for (Index output = 0; output < output_count_; ++output) {
      const Cell* tangents = tangent_tile_.coefficients + tile_.get_coefficient_offset(output, net) * tangent_count_;
      add_row_products(rows + output * tile_.width, tangents, tangent_count_, tile_.width,
                       partial_tangents + output * tangent_tile_.get_row_size());
    }
  }

  // Takes one Runge-Kutta step with `net` as the vector field, and writes `increment_` and `increment_tangents_`.
  void compute_net_increment(Index net) {
    auto evaluate_field = [&](const Cell* input, const Cell* input_tangents, Cell* derivative, Cell* tangents) {
      const Cell* feature_tangents = compute_feature_tangents(input, input_tangents);
      evaluate_net(net, worker_.compute_features(input, /*saved=*/nullptr), feature_tangents, derivative);
      zero_response();
      add_to_response(net, /*is_weighted=*/false);
      zero_cells(tangents, output_count_ * tangent_tile_.get_row_size());
      add_response_tangents(feature_tangents, tangents);
    };
    step_.forward(evaluate_field, increment_, increment_tangents_);
  }

  Worker<Layout>& worker_;
  const TangentTile<Layout>& tangent_tile_;
  const Tile<Layout>& tile_;
  const Problem& problem_;
  const TangentPlan& plan_;
  Index tangent_count_, output_count_, column_count_;
  MlpTangents<Layout> mlp_tangents_;
  TangentStep<Layout> step_;  // for the steps of single nets
  Buffer<Vec<T>> saved_;      // the activations of one net
  Buffer<Cell> net_output_, increment_, increment_tangents_;
  Buffer<Cell> feature_derivatives_, feature_tangents_;
  Buffer<Cell> products_;  // [row][direction][width]
  Buffer<Cell> response_;
};

}  // namespace fe
