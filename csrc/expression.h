// An interpreter for the scalar expression graphs of fe_fast/core/expression.py, vectorised over samples.
#pragma once

#include <vector>

#include "buffer.h"
#include "elementary.h"

namespace fe {

// In the order of OPERATIONS in fe_fast/core/expression.py.
enum class Operation {
  input,
  constant,
  add,
  sub,
  mul,
  div,
  pow,
  atan2,
  abs,
  floor,
  sqrt,
  exp,
  log,
  sin,
  cos,
  tanh,
  less,
  less_equal,
  equal,
  where,
};

struct Node {
  Operation operation;
  Index operands[3];  // indices of earlier nodes; 0 where unused
  double constant;
};

// Node i is input i for i < n_inputs.
struct Expression {
  Index n_inputs;
  std::vector<Node> nodes;
  std::vector<Index> outputs;
};

template <class T> class ExpressionEvaluator {
  using V = Vec<T>;
  using Math = Elementary<T>;

 public:
  ExpressionEvaluator(const Expression& expression, Index max_lane_count)
      : expression_(expression), stride_(count_vectors<T>(max_lane_count)), values_(expression.nodes.size() * stride_) {
    computed_nodes_.reserve(expression.nodes.size());
    for (size_t index = 0; index < expression.nodes.size(); ++index) {
      std::fill_n(get_row(index), stride_, broadcast(T(expression.nodes[index].constant)));
      if (expression.nodes[index].operation > Operation::constant) computed_nodes_.push_back(index);
    }
  }

  // Returns one scalar for each lane. The caller writes the inputs before `evaluate`.
  V* get_input(Index input) const { return get_row(input); }
  const V* get_output(Index output) const { return get_row(expression_.outputs[output]); }

  void evaluate(Index lane_count) {
    const Index vector_count = count_vectors<T>(lane_count);
    for (const Index index : computed_nodes_) {
      evaluate_node(expression_.nodes[index], lane_count, vector_count, get_row(index));
    }
  }

 private:
  V* get_row(Index node_index) const { return values_ + node_index * stride_; }

  FE_INLINE void evaluate_node(const Node& node, Index lane_count, Index vector_count, V* __restrict result) const {
    const V* a = get_row(node.operands[0]);
    const V* b = get_row(node.operands[1]);
    auto map_vectors = [&](auto function) __attribute__((always_inline)) {
      for (Index i = 0; i < vector_count; ++i) result[i] = function(a[i], b[i]);
    };
    auto map_lanes = [&](auto function) __attribute__((always_inline)) {
      for (Index i = 0; i < lane_count; ++i) {
        reinterpret_cast<T*>(result)[i] = function(reinterpret_cast<const T*>(a)[i], reinterpret_cast<const T*>(b)[i]);
      }
    };
    switch (node.operation) {
      case Operation::input:
      case Operation::constant: return;
      case Operation::add: return map_vectors([](V x, V y) { return x + y; });
      case Operation::sub: return map_vectors([](V x, V y) { return x - y; });
      case Operation::mul: return map_vectors([](V x, V y) { return x * y; });
      case Operation::div: return map_vectors([](V x, V y) { return x / y; });
      case Operation::pow: return map_lanes([](T x, T y) { return std::pow(x, y); });
      case Operation::atan2: return map_lanes([](T y, T x) { return std::atan2(y, x); });
      case Operation::abs: return map_vectors([](V x, V) { return Math::abs(x); });
      case Operation::floor: return map_lanes([](T x, T) { return std::floor(x); });
      case Operation::sqrt: return map_lanes([](T x, T) { return std::sqrt(x); });
      case Operation::exp: return map_lanes([](T x, T) { return std::exp(x); });
      case Operation::log: return map_lanes([](T x, T) { return std::log(x); });
      case Operation::sin: return map_vectors([](V x, V) { return Math::sin(x); });
      case Operation::cos: return map_vectors([](V x, V) { return Math::cos(x); });
      case Operation::tanh: return map_vectors([](V x, V) { return Math::tanh(x); });
      case Operation::less: return map_vectors([](V x, V y) { return x < y ? broadcast(T(1)) : V{}; });
      case Operation::less_equal: return map_vectors([](V x, V y) { return x <= y ? broadcast(T(1)) : V{}; });
      case Operation::equal: return map_vectors([](V x, V y) { return x == y ? broadcast(T(1)) : V{}; });
      case Operation::where:
        for (Index i = 0; i < vector_count; ++i) result[i] = a[i] != 0 ? b[i] : get_row(node.operands[2])[i];
    }
  }

  const Expression& expression_;
  Index stride_;                       // vectors per node
  Buffer<V> values_;                   // [node][stride_]
  std::vector<Index> computed_nodes_;  // all but the inputs and the constants
};

}  // namespace fe
