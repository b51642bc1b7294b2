// One thread's part of the work on a tile: a range of the nets, evaluated as one mixed field or stepped separately.
#pragma once

#include "input_map.h"
#include "mlp.h"
#include "runge_kutta.h"

namespace fe {

template <class Layout> class alignas(CACHE_LINE_BYTES) Worker {
  using T = typename Layout::T;
  using Cell = typename Layout::Cell;

 public:
  const Range nets;
  Mlp<Layout> mlp;
  Buffer<Cell> partial_sum;  // this worker's term of a sum over all nets

  // `needs_input_grad` is null for a forward-only call.
  Worker(const Problem& problem, const Tile<Layout>& tile, const ActivationLayout<Layout>& activation_layout,
         Range nets, Index max_width, const NeedsInputGrad* needs_input_grad)
      : nets(nets),
        mlp(problem, activation_layout, nets, max_width, needs_input_grad),
        problem_(problem),
        architecture_(problem.architecture),
        tile_(tile),
        activation_layout_(activation_layout),
        runge_kutta_(problem, max_width) {
    const Index size =
        std::max({architecture_.get_feature_count(), architecture_.get_output_count(), problem.get_input_dim()}) *
        max_width;
    for (Buffer<Cell>* buffer : {&partial_sum, &features_, &grad_net_output_, &increment_}) {
      *buffer = Buffer<Cell>(size);
    }
    net_result_ = Buffer<Cell>(size * mlp.get_net_batch_size());
  }

  // partial_sum = sum over this worker's nets of coefficient[net] * net(input)
  void compute_mixed_field(const Cell* input, StepActivations<T> activations, Index stage) {
    const Cell* features = compute_features(input, activations.get_saved(nets.begin, stage));
    // The sum is first built in a private buffer, because a write to `partial_sum` waits for another core.
    Cell* sum = increment_;
    zero_cells(sum, get_output_size());
    for (Index begin = nets.begin; begin < nets.end; begin += mlp.get_net_batch_size()) {
      const Range batch{begin, std::min(begin + mlp.get_net_batch_size(), nets.end)};
      mlp.forward_nets(batch, features, tile_.width, activations.get_saved(begin, stage), activations.net_stride,
                       get_next_field_saved(activations, batch.end, stage, 1), net_result_);
      for (Index net = batch.begin; net < batch.end; ++net) {
        const Cell* output = net_result_ + (net - begin) * get_output_size();
        save_output(output, activations.get_saved(net, stage));
        add_weighted_rows(net, output, sum);
      }
    }
    copy_cells<Cell>(sum, get_output_size(), partial_sum);
  }

  // Overwrites `grad_input` and accumulates into `grad_coefficients`. Either may be null.
  void compute_mixed_field_backward(const Cell* grad_derivative, StepActivations<T> activations, Index stage,
                                    Cell* grad_input, Cell* grad_coefficients, bool with_grad_weight) {
    Cell* grad_features = has_input_map() ? features_ : grad_input;
    if (grad_input) zero_cells(grad_features, get_feature_size());
    for (Index net = nets.begin; net < nets.end; ++net) {
      const Vec<T>* saved = activations.get_saved(net, stage);
      if (grad_coefficients) {
        accumulate_grad_coefficients(net, grad_derivative, get_saved_output(saved), grad_coefficients);
      }
      zero_cells<Cell>(grad_net_output_, get_output_size());
      add_weighted_rows(net, grad_derivative, grad_net_output_);
      Cell* grad_net_features = grad_input ? net_result_.get() : nullptr;
      mlp.backward(net, grad_net_output_, tile_.width, saved, get_next_field_saved(activations, net + 1, stage, -1),
                   grad_net_features, with_grad_weight);
      if (grad_input) add_cells<Cell>(net_result_, get_feature_size(), grad_features);
    }
    if (grad_input && has_input_map()) compute_features_backward(activations.get_saved(nets.begin, stage), grad_input);
  }

  // Takes one Runge-Kutta step per net. Writes the increments to net_increments[output][net] or, if that is null,
  // their weighted sum to `partial_sum`.
  void compute_net_increments(StepActivations<T> activations, Cell* net_increments) {
    zero_cells<Cell>(partial_sum, get_output_size());
    for (Index net = nets.begin; net < nets.end; ++net) {
      compute_net_increment(net, activations);
      if (!net_increments) {
        add_weighted_rows(net, increment_, partial_sum);
      } else {
        for (Index output = 0; output < architecture_.get_output_count(); ++output) {
          Cell* target = net_increments + get_increment_offset(output, net);
          copy_cells<Cell>(increment_ + output * tile_.width, tile_.width, target);
        }
      }
    }
  }

  // If `needs_grad_input`, writes the gradient of [time, state, control] to `partial_sum`. Accumulates into
  // `grad_coefficients` unless it is null. If `recompute`, first repeats each net's step to fill `activations`.
  void compute_net_increments_backward(const Cell* grad_output, StepActivations<T> activations, bool recompute,
                                       bool needs_grad_input, Cell* grad_coefficients) {
    zero_cells<Cell>(partial_sum, problem_.get_input_dim() * tile_.width);
    for (Index net = nets.begin; net < nets.end; ++net) {
      if (recompute) compute_net_increment(net, activations);
      if (grad_coefficients) {
        // Rebuild the net's increment from its saved stage derivatives.
        for (Index stage = 0; stage < problem_.tableau.get_stage_count(); ++stage) {
          const Cell* stage_derivative = get_saved_output(activations.get_saved(net, stage));
          copy_cells(stage_derivative, get_output_size(), runge_kutta_.get_stage_buffer(stage));
        }
        runge_kutta_.combine_stages(tile_, problem_.tableau.b, increment_);
        accumulate_grad_coefficients(net, grad_output, increment_, grad_coefficients);
      }
      zero_cells<Cell>(grad_net_output_, get_output_size());
      if (problem_.mix == Mix::step) {
        add_weighted_rows(net, grad_output, grad_net_output_);
      } else {
        for (Index output = 0; output < architecture_.get_output_count(); ++output) {
          const Cell* source = grad_output + get_increment_offset(output, net);
          copy_cells<Cell>(source, tile_.width, grad_net_output_ + output * tile_.width);
        }
      }

      auto field_backward = [&](Index stage, const Cell* grad_stage_derivative, Cell* grad_stage_input) {
        const bool needs_map_backward = grad_stage_input && has_input_map();
        Cell* grad_features = needs_map_backward ? features_ : grad_stage_input;
        mlp.backward(net, grad_stage_derivative, tile_.width, activations.get_saved(net, stage),
                     activations.get_next_saved(net, stage), grad_features);
        if (needs_map_backward) compute_features_backward(activations.get_saved(net, stage), grad_stage_input);
      };
      runge_kutta_.backward(tile_, grad_net_output_, field_backward, needs_grad_input ? partial_sum.get() : nullptr);
    }
  }

  // Applies the input map, if there is one, and copies `input` to `saved` if the backward pass needs it.
  const Cell* compute_features(const Cell* input, Vec<T>* saved) {
    if (saved && activation_layout_.unmapped_input_offset >= 0) {
      Cell* saved_input = reinterpret_cast<Cell*>(saved + activation_layout_.unmapped_input_offset);
      copy_cells(input, problem_.get_input_dim() * tile_.width, saved_input);
    }
    if (!has_input_map()) return input;
    map_inputs(architecture_.input_map, reinterpret_cast<const T*>(input), tile_.get_lane_count(),
               reinterpret_cast<T*>(features_.get()));
    return features_;
  }

  // target += coefficient[net] * rows. A plain neural ODE has no coefficients, and uses a weight of 1.
  void add_weighted_rows(Index net, const Cell* rows, Cell* target) const {
    if (!problem_.coefficients) return add_cells(rows, get_output_size(), target);
    const Index width = tile_.width;
    const Index output_count = architecture_.get_output_count();
    const Cell* coefficients = tile_.coefficients + tile_.get_coefficient_offset(0, net);
    const Index stride = tile_.get_coefficient_offset(1, 0);
    if (width == 1) {
      return assign_cells(target, output_count,
                          [=](Index i) { return target[i] + coefficients[i * stride] * rows[i]; });
    }
    for (Index output = 0; output < output_count; ++output) {
      add_cell_products(coefficients + output * stride, rows + output * width, width, target + output * width);
    }
  }

 private:
  bool has_input_map() const { return !architecture_.input_map.empty(); }
  // Sizes and offsets count cells.
  Index get_output_size() const { return architecture_.get_output_count() * tile_.width; }
  Index get_feature_size() const { return architecture_.get_feature_count() * tile_.width; }
  Index get_increment_offset(Index output, Index net) const { return (output * problem_.n_nets + net) * tile_.width; }

  // Returns what the mixed field saves or reads next, for prefetching: the values of `next_net`, or else those of this
  // worker's first net in the next stage. `direction` is 1 in the forward pass and -1 in the backward pass.
  const Vec<T>* get_next_field_saved(StepActivations<T> activations, Index next_net, Index stage, int direction) const {
    if (next_net < nets.end) return activations.get_saved(next_net, stage);
    const Index stage_count = problem_.tableau.get_stage_count();
    const Index next_stage = stage + direction;
    if (next_stage >= 0 && next_stage < stage_count) return activations.get_saved(nets.begin, next_stage);
    // The adjacent step's record on the tape.
    return activations.get_saved(nets.begin + direction * problem_.n_nets, next_stage - direction * stage_count);
  }

  const Cell* get_saved_output(const Vec<T>* saved) const {
    return reinterpret_cast<const Cell*>(saved + activation_layout_.output_offset);
  }

  // Reads the gradient of the features from `features_`, and overwrites `grad_input`.
  void compute_features_backward(const Vec<T>* saved, Cell* grad_input) {
    zero_cells(grad_input, problem_.get_input_dim() * tile_.width);
    const T* saved_input = reinterpret_cast<const T*>(saved + activation_layout_.unmapped_input_offset);
    map_inputs_backward(architecture_.input_map, saved_input, tile_.get_lane_count(),
                        reinterpret_cast<T*>(features_.get()), reinterpret_cast<T*>(grad_input));
  }

  // Copies one net's `output` to `saved` if the backward pass needs it.
  void save_output(const Cell* output, Vec<T>* saved) const {
    if (!saved || activation_layout_.output_offset < 0) return;
    copy_cells(output, get_output_size(), reinterpret_cast<Cell*>(saved + activation_layout_.output_offset));
  }

  // Takes one Runge-Kutta step with `net` as the vector field, and writes `increment_`.
  void compute_net_increment(Index net, StepActivations<T> activations) {
    auto evaluate_field = [&](Index stage, const Cell* input, Cell* stage_derivative) {
      Vec<T>* saved = activations.get_saved(net, stage);
      const Cell* features = compute_features(input, saved);
      mlp.forward(net, features, tile_.width, saved, activations.get_next_saved(net, stage), stage_derivative);
      save_output(stage_derivative, saved);
    };
    runge_kutta_.forward(tile_, evaluate_field, increment_, {0, problem_.tableau.get_stage_count()});
  }

  // grad_coefficients[net] += grad_output * rows
  void accumulate_grad_coefficients(Index net, const Cell* grad_output, const Cell* rows,
                                    Cell* grad_coefficients) const {
    const Index width = tile_.width;
    for (Index output = 0; output < architecture_.get_output_count(); ++output) {
      Cell* target = grad_coefficients + tile_.get_coefficient_offset(output, net);
      add_cell_products(grad_output + output * width, rows + output * width, width, target);
    }
  }

  const Problem& problem_;
  const Architecture& architecture_;
  const Tile<Layout>& tile_;
  const ActivationLayout<Layout>& activation_layout_;
  RungeKutta<Layout> runge_kutta_;  // for the steps of single nets
  Buffer<Cell> features_;           // the output of the input map, or its gradient in the backward pass
  Buffer<Cell> net_result_;         // the outputs of a batch of nets, or the gradient of one net's features
  Buffer<Cell> grad_net_output_;    // the gradient of one net's output or increment
  Buffer<Cell> increment_;          // one net's increment
};

}  // namespace fe
