// The fixed map from [time, state, control] to the first layer's features, and its backward pass.
#pragma once

#include <cmath>

#include "problem.h"

namespace fe {

// `input` is [input_dim][lane_count] and `features` is [input_map.size()][lane_count].
template <class T>
void map_inputs(const std::vector<Feature>& input_map, const T* input, Index lane_count, T* __restrict features) {
  for (const auto [input_index, power] : input_map) {
    const T* x = input + input_index * lane_count;
    if (power == Feature::SINE) {
      for (Index i = 0; i < lane_count; ++i) features[i] = std::sin(x[i]);
    } else if (power == Feature::COSINE) {
      for (Index i = 0; i < lane_count; ++i) features[i] = std::cos(x[i]);
    } else {
      std::copy_n(x, lane_count, features);
      for (int p = 1; p < power; ++p) {
        for (Index i = 0; i < lane_count; ++i) features[i] *= x[i];
      }
    }
    features += lane_count;
  }
}

// Writes each feature's derivative with respect to its input. The shapes are those of map_inputs.
template <class T> void differentiate_input_map(const std::vector<Feature>& input_map, const T* input, Index lane_count,
                                                T* __restrict derivatives) {
  for (const auto [input_index, power] : input_map) {
    const T* x = input + input_index * lane_count;
    if (power == Feature::SINE) {
      for (Index i = 0; i < lane_count; ++i) derivatives[i] = std::cos(x[i]);
    } else if (power == Feature::COSINE) {
      for (Index i = 0; i < lane_count; ++i) derivatives[i] = -std::sin(x[i]);
    } else {
      std::fill_n(derivatives, lane_count, T(power));
      for (int p = 1; p < power; ++p) {
        for (Index i = 0; i < lane_count; ++i) derivatives[i] *= x[i];
      }
    }
    derivatives += lane_count;
  }
}

// Accumulates into `grad_input`. Overwrites `grad_features` with intermediate values.
template <class T> void map_inputs_backward(const std::vector<Feature>& input_map, const T* input, Index lane_count,
                                            T* __restrict grad_features, T* grad_input) {
  for (const auto [input_index, power] : input_map) {
    const T* x = input + input_index * lane_count;
    T* grad_x = grad_input + input_index * lane_count;
    if (power == Feature::SINE) {
      for (Index i = 0; i < lane_count; ++i) grad_x[i] += grad_features[i] * std::cos(x[i]);
    } else if (power == Feature::COSINE) {
      for (Index i = 0; i < lane_count; ++i) grad_x[i] -= grad_features[i] * std::sin(x[i]);
    } else {
      for (int p = 1; p < power; ++p) {
        for (Index i = 0; i < lane_count; ++i) grad_features[i] *= x[i];
      }
      for (Index i = 0; i < lane_count; ++i) grad_x[i] += T(power) * grad_features[i];
    }
    grad_features += lane_count;
  }
}

}  // namespace fe
