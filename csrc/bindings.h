// What every translation unit with Python bindings needs. Arrays are passed as addresses, so the build does not depend
// on torch or on its version.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "problem.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace fe {

// Adds a translation unit's functions to the module, and its methods to the class Problem. The build compiles every
// .cpp file in this directory, and a unit registers itself with one line at namespace scope:
//   const BindingRegistration registration(define_bindings);
struct BindingRegistration {
  using DefineBindings = void (*)(nb::module_& module, nb::class_<Problem>& problem_class);

  explicit BindingRegistration(DefineBindings define_bindings) { get_registered().push_back(define_bindings); }

  static std::vector<DefineBindings>& get_registered() {
    static std::vector<DefineBindings> registered;
    return registered;
  }
};

using OperandPair = std::pair<uintptr_t, Index>;  // the address, and the stride between samples

inline Operand to_operand(OperandPair pair) { return {pair.first, pair.second}; }
template <class T> T* to_pointer(uintptr_t address) { return reinterpret_cast<T*>(address); }

// Passes a type to a generic lambda.
template <class Type> struct TypeTag {
  using type = Type;
};

template <class Function> auto dispatch_scalar_type(bool is_double, Function function) {
  return is_double ? function(TypeTag<double>{}) : function(TypeTag<float>{});
}

}  // namespace fe
