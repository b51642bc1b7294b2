// Integrates spans of a recording's rows with tangents. Spans with similar numbers of steps share a kernel call.
// The caller must hold the GIL.
#pragma once

#include <numeric>

#include "kernels.h"
#include "parallel_for.h"
#include "schedule.h"
#include "tangent_plan.h"

namespace fe {

// Consecutive rows of a recording, and what the prediction over them starts from.
template <class T> struct Span {
  Index first_row, last_row;
  const T* x0;              // [state_dim]
  const T* coefficients;    // [coefficient_rows][n_nets]
  const T* control_shifts;  // [control_dim], which are added to the recording's controls
};

template <class T> class SpanIntegrator {
 public:
  // Each sample of `recording` is one row, with the step after it. A step is split as by the ops' `max_step`.
  SpanIntegrator(const Problem& recording, double max_step, double step_tolerance, Index max_threads)
      : recording_(recording), max_threads_(max_threads), step_offsets_(recording.batch_size + 1) {
    for (Index row = 0; row < recording.batch_size; ++row) {
      const double substep_count = std::ceil(recording.dt.data<T>()[row] / max_step - step_tolerance);
      step_offsets_[row + 1] = step_offsets_[row] + Index(std::max(1.0, substep_count));
    }
  }

  // Calls consume(span_index, row, state, tangents) for each row after a span's first, possibly from several threads.
  // All samples share `seeds`, and `tangents` is [state_dim][seeds.tangent_count].
  template <class Consume>
  void integrate_spans(const std::vector<Span<T>>& spans, const Tableau& tableau, const Seeds& seeds, Consume consume) {
    std::vector<Index> order(spans.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](Index a, Index b) { return count_steps(spans[a]) > count_steps(spans[b]); });
    for (Index begin = 0, end = 0; begin < Index(order.size()); begin = end) {
      const Index step_count = count_steps(spans[order[begin]]);
      const Index max_batch_size = std::max(MAX_BATCH_STEPS / step_count, MIN_SPANS_PER_THREAD * max_threads_);
      for (Index padding = 0; end < Index(order.size()) && end - begin < max_batch_size; ++end) {
        padding += step_count - count_steps(spans[order[end]]);
        if (padding > step_count * (MAX_PADDING_SPANS + (end - begin) / SPANS_PER_PADDING_SPAN)) break;
      }
      const Problem batch = allocate_batch(tableau, end - begin, step_count);
      const Index state_count = (step_count + 1) * batch.state_dim, tangent_count = seeds.tangent_count;
      const Operand states = allocate_operand(states_, batch.batch_size, state_count);
      const Operand tangents = allocate_operand(tangents_, batch.batch_size, state_count * tangent_count);
      for (Index sample = 0; sample < batch.batch_size; ++sample)
        load_span(spans[order[begin + sample]], batch, sample);
      run_kernel(batch, seeds, states, tangents);

      const double cycles = CYCLES_PER_RESULT * batch.batch_size * state_count * (tangent_count + 1);
      parallel_for_each(batch.batch_size, select_thread_count(cycles, max_threads_), [&](Index sample) {
        const Index span_index = order[begin + sample];
        const Span<T>& span = spans[span_index];
        for (Index row = span.first_row + 1; row <= span.last_row; ++row) {
          const Index step = step_offsets_[row] - step_offsets_[span.first_row];
          const Index offset = sample * state_count + step * batch.state_dim;
          consume(span_index, row, states_.data() + offset, tangents_.data() + offset * tangent_count);
        }
      });
    }
  }

 private:
  static constexpr Index MAX_BATCH_STEPS = 1 << 15, MIN_SPANS_PER_THREAD = 48;
  // A batch's padding may cost as much as this many spans, plus a fraction of the batch.
  static constexpr Index MAX_PADDING_SPANS = 3, SPANS_PER_PADDING_SPAN = 64;
  static constexpr double CYCLES_PER_RESULT = 4;

  static Operand allocate_operand(std::vector<T>& storage, Index batch_size, Index stride) {
    storage.resize(std::max<size_t>(storage.size(), batch_size * stride));
    return {stride ? uintptr_t(storage.data()) : 0, stride};
  }

  Index count_steps(const Span<T>& span) const { return step_offsets_[span.last_row] - step_offsets_[span.first_row]; }

  Problem allocate_batch(const Tableau& tableau, Index batch_size, Index step_count) {
    return {
        .architecture = recording_.architecture,
        .tableau = tableau,
        .mix = recording_.mix,
        .is_double = recording_.is_double,
        .n_nets = recording_.n_nets,
        .batch_size = batch_size,
        .n_steps = step_count,
        .state_dim = recording_.state_dim,
        .control_dim = recording_.control_dim,
        .coefficient_rows = recording_.coefficient_rows,
        .weight = recording_.weight,
        .x = allocate_operand(x_, batch_size, recording_.state_dim),
        .dt = allocate_operand(dt_, batch_size, step_count),
        .start_time = {},
        .controls = allocate_operand(controls_, batch_size, step_count * recording_.control_dim),
        .coefficients = allocate_operand(coefficients_, batch_size, recording_.coefficient_rows * recording_.n_nets),
        .step_control = recording_.step_control,
        .physics = recording_.physics,
    };
  }

  // A span with fewer steps than the batch ends with steps of length 0, whose results are not read.
  void load_span(const Span<T>& span, const Problem& batch, Index sample) {
    const Index control_dim = batch.control_dim;
    std::copy_n(span.x0, batch.state_dim, x_.data() + sample * batch.x.stride);
    std::copy_n(span.coefficients, batch.coefficients.stride,
                coefficients_.data() + sample * batch.coefficients.stride);
    T* dt = dt_.data() + sample * batch.dt.stride;
    T* controls = controls_.data() + sample * batch.controls.stride;
    for (Index row = span.first_row; row < span.last_row; ++row) {
      const Index substep_count = step_offsets_[row + 1] - step_offsets_[row];
      const T* row_controls = recording_.controls.data<T>() + row * recording_.controls.stride;
      for (Index substep = 0; substep < substep_count; ++substep) {
        *dt++ = recording_.dt.data<T>()[row] / T(substep_count);
        for (Index index = 0; index < control_dim; ++index)
          *controls++ = row_controls[index] + span.control_shifts[index];
      }
    }
    const Index padding = batch.n_steps - count_steps(span);
    std::fill_n(dt, padding, T(0));
    std::fill_n(controls, padding * control_dim, T(0));
  }

  void run_kernel(const Problem& batch, const Seeds& seeds, Operand states, Operand tangents) const {
    // A short kernel does not check for signals itself.
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    auto to_pair = [](Operand operand) { return OperandPair{operand.address, operand.stride}; };
    if (seeds.tangent_count == 0) {
      return run_forward(batch, max_threads_, to_pair(states), /*save_every=*/1, /*tape_address=*/0, {});
    }
    run_tangents(batch, max_threads_, to_pair(states), to_pair(tangents), /*save_every=*/1, seeds.tangent_count,
                 to_pair(seeds.x), to_pair(seeds.controls), to_pair(seeds.coefficients), seeds.has_controls_per_step);
  }

  const Problem& recording_;
  Index max_threads_;
  std::vector<Index> step_offsets_;  // [row], the number of Runge-Kutta steps before it
  std::vector<T> x_, dt_, controls_, coefficients_, states_, tangents_;
};

}  // namespace fe
