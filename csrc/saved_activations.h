// The values that the forward pass saves for the backward pass, and their offsets in memory.
#pragma once

#include "problem.h"

namespace fe {

// ReLU nets with frozen weights need only the signs of their activations.
enum class SaveMode { nothing, signs, activations };

// Describes the values saved by one evaluation of one net on one tile. Offsets and `size` count vectors.
template <class Layout> struct ActivationLayout {
  using T = typename Layout::T;
  static constexpr Index NOT_SAVED = -1;

  SaveMode save_mode = SaveMode::nothing;
  Index unmapped_input_offset = NOT_SAVED;  // [time, state, control], for the input map and the physics
  Index output_offset = NOT_SAVED;          // the net's output, for the gradient of the coefficients
  Index size = 0;
  std::vector<Index> layer_input_offsets;  // per layer
  // Per layer, the data for the backward pass of the activation that precedes it: sign bits, derivatives, or the
  // layer's input itself.
  std::vector<Index> derivative_offsets;

  ActivationLayout() = default;
  ActivationLayout(const Problem& problem, NeedsInputGrad needs_input_grad, Index width) {
    const Architecture& architecture = problem.architecture;
    const bool is_frozen_relu = architecture.activation == Activation::relu && !needs_input_grad.weight;
    save_mode = is_frozen_relu ? SaveMode::signs : SaveMode::activations;
    // Both return the offset of the reserved region.
    auto reserve_vectors = [&](Index vector_count) { return std::exchange(size, size + vector_count); };
    auto reserve_rows = [&](Index row_count) {
      return reserve_vectors(count_vectors<T>(row_count * width * Layout::SAMPLES_PER_CELL));
    };
    if (!architecture.input_map.empty() || problem.physics)
      unmapped_input_offset = reserve_rows(problem.get_input_dim());
    if (needs_input_grad.coefficients) output_offset = reserve_rows(architecture.get_output_count());
    for (const Layer& layer : architecture.layers) {
      const Index input_size = Layout::get_activation_size(layer.n_inputs, width);
      const bool follows_activation = !derivative_offsets.empty();
      layer_input_offsets.push_back(save_mode == SaveMode::activations ? reserve_vectors(input_size) : NOT_SAVED);
      if (follows_activation && save_mode == SaveMode::signs) {
        derivative_offsets.push_back(reserve_vectors(ceil_div(input_size, SIGNS_PER_LANE<T>)));
      } else if (follows_activation && saves_derivative(architecture.activation)) {
        derivative_offsets.push_back(reserve_vectors(input_size));
      } else {
        derivative_offsets.push_back(layer_input_offsets.back());
      }
    }
  }
};

// A view of the values saved by one step, as [net][stage][evaluation_size]. `data` is null if nothing is saved.
template <class T> struct StepActivations {
  Vec<T>* data = nullptr;
  Index evaluation_size = 0;  // ActivationLayout::size
  Index net_stride = 0;       // 0 if all nets reuse the same memory

  Vec<T>* get_saved(Index net, Index stage) const {
    return data ? data + net * net_stride + stage * evaluation_size : nullptr;
  }
  // Returns the next net's values at the same stage, for prefetching, or null.
  Vec<T>* get_next_saved(Index net, Index stage) const { return net_stride ? get_saved(net + 1, stage) : nullptr; }
};

}  // namespace fe
