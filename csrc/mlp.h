// The forward and backward pass of one net on one tile, in either layout.
#pragma once

#include "buffer.h"
#include "layouts.h"
#include "saved_activations.h"

namespace fe {

// Evaluates the nets in one range, and owns their packed weights and gradient accumulators. Not thread-safe.
template <class Layout> class Mlp {
  using T = typename Layout::T;
  using V = Vec<T>;
  using Cell = typename Layout::Cell;

 public:
  // `needs_input_grad` is null for a forward-only call.
  Mlp(const Problem& problem, const ActivationLayout<Layout>& activation_layout, Range nets, Index max_width,
      const NeedsInputGrad* needs_input_grad)
      : architecture_(problem.architecture),
        activation_layout_(activation_layout),
        weight_(reinterpret_cast<const T*>(problem.weight)),
        nets_(nets),
        with_backward_(needs_input_grad != nullptr),
        needs_grad_weight_(needs_input_grad && needs_input_grad->weight) {
    Index max_neurons = architecture_.get_feature_count();
    layer_offsets_.reserve(architecture_.layers.size());
    for (const Layer& layer : architecture_.layers) {
      max_neurons = std::max(max_neurons, layer.n_outputs);
      layer_offsets_.push_back({packed_size_, gradient_size_});
      packed_size_ += Layout::get_packed_size(layer, with_backward_);
      if (needs_grad_weight_) gradient_size_ += LayerGradient<T>{layer, nullptr}.size();
    }
    const Index padded_neurons = count_vectors<T>(max_neurons) * LANES<T>;
    workspace_size_ = Layout::get_activation_size(padded_neurons, max_width);
    net_batch_size_ = std::clamp<Index>(NET_BATCH_VECTORS / workspace_size_, 1, nets.size());
    workspace_size_ *= net_batch_size_;
    workspace_ = Buffer<V>(workspace_size_ * (needs_grad_weight_ ? 3 : 2));
    const Index term_count = ceil_div(architecture_.n_parameters * max_width, BLOCK_ACCUMULATORS);
    // The factor 5 / 4 allows for the products that do not prefetch: those of thin layers and of partial blocks.
    const Index bytes_per_term = ceil_div(5 * activation_layout.size * VECTOR_BYTES, 4 * term_count);
    prefetch_bytes_per_term_ = std::min<Index>(bytes_per_term, CACHE_LINE_BYTES);
    packed_weights_ = Buffer<V>(packed_size_ * nets.size());
    gradient_sums_ = Buffer<V>(gradient_size_ * nets.size());
  }

  bool needs_initialization() const { return packed_size_ + gradient_size_ > 0; }

  // Zeroes the gradient accumulators and packs the weights. Call it on the thread that will evaluate the nets, so that
  // the data is in that thread's cache.
  void initialize_buffers() {
    std::fill_n(gradient_sums_.get(), gradient_size_ * nets_.size(), V{});
    for (Index net = nets_.begin; net < nets_.end; ++net) {
      for (Index index = 0; index < get_layer_count(); ++index) {
        Layout::pack_weights(get_layer(index), get_parameters(net), with_backward_, get_packed_weights(net, index));
      }
    }
  }

  // The most nets that one call of `forward` may evaluate.
  Index get_net_batch_size() const { return net_batch_size_; }

  // Writes the values for the backward pass to `saved`. Prefetches `next_saved`, because the tape does not fit in the
  // inner caches. Either may be null.
  void forward(Index net, const Cell* features, Index width, V* saved, const V* next_saved, Cell* output) {
    forward_nets</*IS_SINGLE=*/true>({net, net + 1}, features, width, saved, 0, next_saved, output);
  }

  // Evaluates several nets on the same features, and writes outputs[net][output][width]. `saved` and `next_saved` are
  // those of the first net, and each later net's values are `saved_stride` vectors further.
  //
  // On a narrow tile one net is a chain of short dependent steps. Evaluating each layer for all nets overlaps them.
  template <bool IS_SINGLE = false> void forward_nets(Range nets, const Cell* features, Index width, V* saved,
                                                      Index saved_stride, const V* next_saved, Cell* outputs) {
    const Index net_count = IS_SINGLE ? 1 : nets.size();
    const SaveMode save_mode = saved ? activation_layout_.save_mode : SaveMode::nothing;
    const bool saves_inputs = save_mode == SaveMode::activations;
    const bool fuses_relu = architecture_.activation == Activation::relu && save_mode != SaveMode::signs;
    // The current layer's input for the first net, and the stride between nets.
    V* input = saves_inputs ? saved + activation_layout_.layer_input_offsets[0] : get_workspace(0);
    Index input_stride = saves_inputs ? saved_stride : 0;
    for (Index i = 0; i < (saves_inputs ? net_count : 1); ++i) {
      Layout::copy_from_rows(features, architecture_.get_feature_count(), width, input + i * input_stride);
    }
    PrefetchStream prefetch = make_prefetch_stream(next_saved);
    // Each call starts with the nets whose weights the previous call left in the L1 cache.
    is_descending_ = !is_descending_;
    const Index layer_count = get_layer_count();
    for (Index index = 0; index < layer_count; ++index) {
      const Layer& layer = get_layer(index);
      const bool is_hidden = index + 1 < layer_count;
      const bool is_saved = is_hidden && saves_inputs;
      const Index size = Layout::get_activation_size(layer.n_outputs, width);
      V* output = is_saved ? saved + activation_layout_.layer_input_offsets[index + 1] : get_workspace(1 - index % 2);
      const Index output_stride = is_saved ? saved_stride : size;
      for (Index position = 0; position < net_count; ++position) {
        const Index i = is_descending_ ? net_count - 1 - position : position;
        const Index net = nets.begin + i;
        Layout::forward(layer, get_parameters(net), get_packed_weights(net, index), input + i * input_stride, width,
                        output + i * output_stride, is_hidden && fuses_relu, &prefetch);
      }
      input = output;
      input_stride = output_stride;
      if (!is_hidden || fuses_relu) continue;
      if (!saved) {
        apply_activation<T>(architecture_.activation, output, net_count * size, /*derivatives=*/nullptr);
        continue;
      }
      for (Index i = 0; i < net_count; ++i) {
        V* derivatives = saved + i * saved_stride + activation_layout_.derivative_offsets[index + 1];
        if (save_mode == SaveMode::signs) {
          apply_relu_saving_signs<T>(output + i * output_stride, size, derivatives);
        } else {
          apply_activation<T>(architecture_.activation, output + i * output_stride, size, derivatives);
        }
      }
    }
    const Index output_count = architecture_.get_output_count();
    for (Index i = 0; i < net_count; ++i) {
      Layout::copy_to_rows(input + i * input_stride, output_count, width, outputs + i * output_count * width);
    }
  }

  // Accumulates the net's weight gradient if it is needed and `with_grad_weight`, and overwrites `grad_features` unless
  // it is null.
  void backward(Index net, const Cell* grad_output, Index width, const V* saved, const V* next_saved,
                Cell* grad_features, bool with_grad_weight = true) {
    PrefetchStream prefetch = make_prefetch_stream(next_saved);
    V* grad = get_workspace(0);
    V* grad_layer_input = get_workspace(1);
    Layout::copy_from_rows(grad_output, architecture_.get_output_count(), width, grad);
    for (Index index = get_layer_count() - 1; index >= 0; --index) {
      if (needs_grad_weight_ && with_grad_weight) {
        const V* layer_input = saved + activation_layout_.layer_input_offsets[index];
        Layout::accumulate_gradient(get_layer_gradient(net, index), layer_input, grad, width, get_workspace(2));
      }
      if (index == 0 && !grad_features) return;
      Layout::backward(get_layer(index), get_parameters(net), get_packed_weights(net, index), grad, width,
                       grad_layer_input, &prefetch);
      std::swap(grad, grad_layer_input);
      if (index == 0) break;
      const Index count = Layout::get_activation_size(get_layer(index).n_inputs, width);
      const V* derivatives = saved + activation_layout_.derivative_offsets[index];
      if (activation_layout_.save_mode == SaveMode::signs) {
        apply_relu_backward_from_signs<T>(derivatives, count, grad);
      } else {
        apply_activation_backward<T>(architecture_.activation, derivatives, count, grad);
      }
    }
    Layout::copy_to_rows(grad, architecture_.get_feature_count(), width, grad_features);
  }

  // Adds the accumulated gradient of `net` to `grad_parameters`. Does nothing for a net outside this object's range.
  void add_gradient_to(Index net, T* grad_parameters) const {
    if (net < nets_.begin || net >= nets_.end) return;
    for (Index index = 0; index < get_layer_count(); ++index) get_layer_gradient(net, index).add_to(grad_parameters);
  }

  const T* get_parameters(Index net) const { return weight_ + net * architecture_.n_parameters; }

  V* get_packed_weights(Index net, Index layer_index) const {
    return packed_weights_ + (net - nets_.begin) * packed_size_ + layer_offsets_[layer_index].packed;
  }

 private:
  // The size of one layer's activations for a batch of nets, at most.
  static constexpr Index NET_BATCH_VECTORS = 4096 / VECTOR_BYTES;

  // A layer's offsets within one net's part of packed_weights_ and gradient_sums_.
  struct LayerOffsets {
    Index packed, gradient;
  };

  Index get_layer_count() const { return architecture_.layers.size(); }
  const Layer& get_layer(Index layer_index) const { return architecture_.layers[layer_index]; }
  V* get_workspace(Index workspace_index) const { return workspace_ + workspace_index * workspace_size_; }

  // Spreads the prefetches of one evaluation's saved values over one pass through a net. A burst would stall the pass.
  PrefetchStream make_prefetch_stream(const V* next_saved) const {
    if (!next_saved) return {};
    return {uintptr_t(next_saved), uintptr_t(next_saved + activation_layout_.size), prefetch_bytes_per_term_};
  }

  LayerGradient<T> get_layer_gradient(Index net, Index layer_index) const {
    V* net_sums = gradient_sums_ + (net - nets_.begin) * gradient_size_;
    return {get_layer(layer_index), net_sums + layer_offsets_[layer_index].gradient};
  }

  const Architecture& architecture_;
  const ActivationLayout<Layout>& activation_layout_;
  const T* weight_;
  Range nets_;
  bool with_backward_, needs_grad_weight_;
  Index packed_size_ = 0, gradient_size_ = 0, workspace_size_ = 0;  // in vectors
  Index net_batch_size_ = 1;
  Index prefetch_bytes_per_term_ = 0;
  bool is_descending_ = false;  // the order in which forward_nets last took the nets
  std::vector<LayerOffsets> layer_offsets_;
  // [2 or 3][workspace_size_]: the layers alternate between the first two, and accumulate_gradient uses the third.
  Buffer<V> workspace_;
  Buffer<V> packed_weights_;  // [net][packed_size_]
  Buffer<V> gradient_sums_;   // [net][gradient_size_]
};

}  // namespace fe
