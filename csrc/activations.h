// Activation functions and their derivatives on flat arrays of vectors, independent of the layout.
#pragma once

#include "elementary.h"

namespace fe {

enum class Activation { tanh, relu, sigmoid, silu, gelu, softplus };

// Returns true if the forward pass saves the derivative. Otherwise the backward pass computes it from the output.
constexpr bool saves_derivative(Activation activation) { return activation >= Activation::silu; }

// Overwrites `values` with their activations. Fills `derivatives` if it is non-null and saves_derivative(activation).
template <class T> void apply_activation(Activation activation, Vec<T>* values, Index count, Vec<T>* derivatives) {
  using V = Vec<T>;
  using Math = Elementary<T>;
  auto map_values = [&](auto function) {
    for (Index i = 0; i < count; ++i) values[i] = function(values[i]);
  };
  auto map_values_with_derivative = [&](auto function) {
    for (Index i = 0; i < count; ++i) {
      V derivative;
      values[i] = function(values[i], derivative);
      if (derivatives) derivatives[i] = derivative;
    }
  };
  // Calls function(i, sigmoid(values[i])). Two short loops overlap more iterations than one long dependency chain.
  auto for_each_sigmoid = [&](auto function) {
    constexpr Index CHUNK_SIZE = 64;
    for (Index begin = 0; begin < count; begin += CHUNK_SIZE) {
      const Index size = std::min(CHUNK_SIZE, count - begin);
      V denominators[CHUNK_SIZE];
      for (Index i = 0; i < size; ++i) denominators[i] = Math::compute_sigmoid_denominator(values[begin + i]);
      for (Index i = 0; i < size; ++i) function(begin + i, 1 / denominators[i]);
    }
  };
  switch (activation) {
    case Activation::tanh: return map_values([](V x) { return Math::tanh(x); });
    case Activation::relu: return;  // fused into the GEMM, or applied by apply_relu_saving_signs
    case Activation::sigmoid: return for_each_sigmoid([=](Index i, V sigmoid) { values[i] = sigmoid; });
    case Activation::silu:
      return for_each_sigmoid([=](Index i, V gate) {
        const V output = values[i] * gate;
        values[i] = output;
        if (derivatives) derivatives[i] = gate + output * (1 - gate);
      });
    case Activation::gelu:
      return map_values_with_derivative([&mills_ratio = Math::MillsRatio::get_instance()](V x, V& derivative) {
        constexpr T INVERSE_SQRT_2PI = T(0.398942280401432677940L);
        const V pdf = Math::exp_nonpositive(T(-0.5) * x * x) * INVERSE_SQRT_2PI;
        const V tail_probability = pdf * mills_ratio(Math::abs(x));
        const V cdf = x > 0 ? 1 - tail_probability : tail_probability;
        derivative = cdf + x * pdf;
        return x * cdf;
      });
    case Activation::softplus:
      return map_values_with_derivative([](V x, V& derivative) {
        const auto is_linear = x > 20;  // the default threshold of torch.nn.Softplus
        derivative = is_linear ? broadcast(T(1)) : Math::sigmoid(x);
        return is_linear ? x : Math::clamp_min(x, 0) + Math::log1p(Math::exp_nonpositive(-Math::abs(x)));
      });
  }
}

// Multiplies `grads` in place by the activation's derivative.
// `saved` holds the derivatives if saves_derivative(activation), and the activation's outputs otherwise.
template <class T>
void apply_activation_backward(Activation activation, const Vec<T>* saved, Index count, Vec<T>* grads) {
  using V = Vec<T>;
  auto map_grads = [&](auto function) {
    for (Index i = 0; i < count; ++i) grads[i] = function(saved[i], grads[i]);
  };
  switch (activation) {
    case Activation::tanh: return map_grads([](V y, V grad) { return grad * (1 - y * y); });
    case Activation::relu: return map_grads([](V y, V grad) { return y <= 0 ? V{} : grad; });
    case Activation::sigmoid: return map_grads([](V y, V grad) { return grad * (1 - y) * y; });
    default: return map_grads([](V derivative, V grad) { return grad * derivative; });
  }
}

// Replaces `saved`, which is as for apply_activation_backward, with the activation's derivatives.
template <class T> void convert_to_derivatives(Activation activation, Vec<T>* saved, Index count) {
  using V = Vec<T>;
  auto map_saved = [&](auto function) {
    for (Index i = 0; i < count; ++i) saved[i] = function(saved[i]);
  };
  switch (activation) {
    case Activation::tanh: return map_saved([](V y) { return 1 - y * y; });
    case Activation::relu: return map_saved([](V y) { return y <= 0 ? V{} : broadcast(T(1)); });
    case Activation::sigmoid: return map_saved([](V y) { return (1 - y) * y; });
    default: return;
  }
}

// One vector of sign bits covers this many vectors of ReLU inputs. Bit i of a lane is set if that lane of input
// vector i is <= 0.
template <class T> constexpr Index SIGNS_PER_LANE = 8 * sizeof(T);

template <class T> void apply_relu_saving_signs(Vec<T>* values, Index count, Vec<T>* signs) {
  for (Index begin = 0; begin < count; begin += SIGNS_PER_LANE<T>) {
    Bits<T> inactive_mask{};
    Bits<T> bit = Bits<T>{} + 1;
    for (Index i = begin; i < std::min(count, begin + SIGNS_PER_LANE<T>); ++i, bit += bit) {
      const auto is_inactive = values[i] <= 0;
      inactive_mask = is_inactive ? inactive_mask | bit : inactive_mask;
      values[i] = is_inactive ? Vec<T>{} : values[i];
    }
    *signs++ = Vec<T>(inactive_mask);
  }
}

template <class T> void apply_relu_backward_from_signs(const Vec<T>* signs, Index count, Vec<T>* grads) {
  for (Index begin = 0; begin < count; begin += SIGNS_PER_LANE<T>) {
    const Bits<T> inactive_mask = Bits<T>(*signs++);
    Bits<T> bit = Bits<T>{} + 1;
    for (Index i = begin; i < std::min(count, begin + SIGNS_PER_LANE<T>); ++i, bit += bit) {
      grads[i] = (inactive_mask & bit) == 0 ? grads[i] : Vec<T>{};
    }
  }
}

}  // namespace fe
