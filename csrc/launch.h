// Runs a kernel on a Problem from a Python binding.
#pragma once

#include "bindings.h"
#include "interrupt_poller.h"
#include "schedule.h"

namespace fe {

template <class Function> auto dispatch_layout(const Problem& problem, const Schedule& schedule, Function function) {
  return dispatch_scalar_type(problem.is_double, [&](auto scalar_tag) {
    using T = typename decltype(scalar_tag)::type;
    return schedule.samples_in_lanes ? function(TypeTag<SamplesInLanes<T>>{}) : function(TypeTag<NeuronsInLanes<T>>{});
  });
}

inline Schedule make_schedule(const Problem& problem, Index max_threads, Index direction_count = 0) {
  if (problem.is_double) return select_schedule<double>(problem, max_threads, direction_count);
  return select_schedule<float>(problem, max_threads, direction_count);
}

// Calls kernel(layout_tag, interrupt) with the GIL released. If a Python signal handler raises an exception during
// the call, the kernel stops early and the exception is rethrown.
template <class Kernel> void launch_kernel(const Problem& problem, const Schedule& schedule, Kernel kernel) {
  InterruptPoller interrupt([] {
    nb::gil_scoped_acquire acquire_gil;
    return PyErr_CheckSignals() != 0;
  });
  {
    nb::gil_scoped_release release_gil;
    dispatch_layout(problem, schedule, [&](auto layout_tag) { kernel(layout_tag, interrupt); });
  }
  if (interrupt.is_interrupted()) throw nb::python_error();
}

}  // namespace fe
